import { CAPTURED, type Call, collectiveNamed, DATA_CALL_NAMES, type DataCallName } from "../../core/call";
import type { Operation } from "../../core/operation";
import { formatBytes } from "../../core/size";
import type { Transport } from "../../transport/transport";

export const TUNABLE = ["shm", "nccl", "ipc", "staged", "mpi"] as const;
export type TunableName = (typeof TUNABLE)[number];

/** The transports' times at one size, which is that of a rank's longer buffer, and the one that was chosen. */
export interface Timed {
  readonly bytes: number;
  readonly transport: TunableName;
  readonly microseconds: { readonly [C in TunableName]?: number | undefined };
}

export type Timings = { readonly [C in DataCallName]?: readonly Timed[] | undefined };

const POWERS = 54;
const COLLECTIVES = Math.max(...DATA_CALL_NAMES.map(collectiveNamed)) + 1;
/** From 16 MiB on, bandwidth decides, so a winner there keeps all larger sizes. One below says nothing about them. */
const STEADY_POWER = 24;

const powerOf = (bytes: number): number => Math.round(Math.log2(Math.max(1, bytes)));

/** The transports that win at some size. */
export function winnersOf(timings: Timings | undefined): Set<TunableName> {
  return new Set(Object.values(timings ?? {}).flatMap((sizes) => sizes?.map(({ transport }) => transport) ?? []));
}

/**
 * Gives each call to the transport that was timed to be fastest at the nearest size. That depends only on what the
 * ranks compare, and every transport starts by comparing it, so ranks that disagree still get a `mismatch`.
 */
export class Choice<B> implements Transport<B> {
  readonly name: string;
  /** Stands for the choice, in the key of what is timed against it. */
  readonly digest: string;
  readonly #usual: Transport<B>;
  /** By collective and power of two. */
  readonly #rows: ({ readonly timed: Timed; readonly transport: Transport<B> } | undefined)[];
  /** By collective, the size below which `usual` takes all. A logarithm would show in the shortest calls. */
  readonly #usualBelow = new Float64Array(COLLECTIVES).fill(Number.POSITIVE_INFINITY);

  /** `usual` takes graphs, what was not timed, and what a winner that is not among `others` would have. */
  constructor(usual: Transport<B>, others: ReadonlyMap<string, Transport<B>>, timings: Timings) {
    this.name = usual.name;
    this.#usual = usual;
    this.#rows = Array(POWERS * COLLECTIVES).fill(undefined);
    for (const name of DATA_CALL_NAMES) {
      const [collective, sizes] = [collectiveNamed(name), timings[name] ?? []];
      const largest = Math.max(...sizes.map(({ bytes }) => powerOf(bytes)));
      for (let power = 0; power < (largest < STEADY_POWER ? largest + 1 : POWERS); power++) {
        const distance = ({ bytes }: Timed): number => Math.abs(Math.log2(bytes) - power);
        const timed = sizes.reduce((best, next) => (distance(next) < distance(best) ? next : best));
        const transport = others.get(timed.transport);
        this.#rows[collective * POWERS + power] = transport && { timed, transport };
        if (transport && transport !== usual)
          this.#usualBelow[collective] = Math.min(this.#usualBelow[collective]!, power && 2 ** (power - 1));
      }
    }
    this.digest = Bun.hash.crc32(this.#rows.map((row) => (row?.transport ?? usual).name).join()).toString(16);
  }

  start(call: Call, buffers: B): Operation {
    if (call.bytes * call.size < this.#usualBelow[call.collective]!) return this.#usual.start(call, buffers);
    return this.transportOf(call).start(call, buffers);
  }

  transportOf(call: Call): Transport<B> {
    return (
      (call.flags & CAPTURED ? undefined : this.#rowOf(call.collective, call.wholeBytes))?.transport ?? this.#usual
    );
  }

  /** There is nothing to say of a call that was not timed. */
  explain(collective: number, bytes: number): { transport: string; reason: string } | undefined {
    const row = this.#rowOf(collective, bytes);
    if (!row) return undefined;
    const { transport, microseconds } = row.timed;
    const others = Object.entries(microseconds).flatMap(([name, time]) =>
      name === transport ? [] : `, ${name} ${time} µs`,
    );
    const reason = `Tuned on this machine at ${formatBytes(row.timed.bytes)}, ${transport} took ${microseconds[transport]} µs${others.join("")}.`;
    return { transport: row.transport.name, reason };
  }

  /** Its transports have other owners. */
  close(): void {}

  #rowOf(collective: number, bytes: number): { readonly timed: Timed; readonly transport: Transport<B> } | undefined {
    return this.#rows[collective * POWERS + powerOf(bytes)];
  }
}
