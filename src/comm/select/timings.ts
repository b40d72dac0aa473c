// What `bunccl tune` and a first use store: the transports' times, and the winner at each size.
import { collectiveNamed, DATA_CALL_NAMES, type DataCallName } from "../../core/call";
import { formatBytes } from "../../core/size";
import type { TransportName } from "../../core/transports";

/** The transports' times at one size, which is that of a rank's longer buffer, and the one that was chosen. */
export interface Timed {
  readonly bytes: number;
  readonly transport: TransportName;
  readonly microseconds: { readonly [N in TransportName]?: number | undefined };
}

export type Timings = { readonly [C in DataCallName]?: readonly Timed[] | undefined };

const POWERS = 54;
const COLLECTIVES = Math.max(...DATA_CALL_NAMES.map(collectiveNamed)) + 1;
/** From 16 MiB on, bandwidth decides, so a winner there keeps all larger sizes. One below says nothing about them. */
const STEADY_POWER = 24;

const powerOf = (bytes: number): number => Math.round(Math.log2(Math.max(1, bytes)));

/** A call's position in `rowsOf`. */
export const rowOf = (collective: number, bytes: number): number => collective * POWERS + powerOf(bytes);

/** For each collective and power of two, what was timed at the nearest size. */
export function rowsOf(timings: Timings): (Timed | undefined)[] {
  const rows = Array<Timed | undefined>(POWERS * COLLECTIVES).fill(undefined);
  for (const name of DATA_CALL_NAMES) {
    const sizes = timings[name] ?? [];
    const largest = Math.max(...sizes.map(({ bytes }) => powerOf(bytes)));
    for (let power = 0; power < (largest < STEADY_POWER ? largest + 1 : POWERS); power++) {
      const distance = ({ bytes }: Timed): number => Math.abs(Math.log2(bytes) - power);
      rows[rowOf(collectiveNamed(name), 2 ** power)] = sizes.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    }
  }
  return rows;
}

/** For each collective, a size below which no row matches. */
export function sizesBelow(rows: readonly (Timed | undefined)[], matches: (row: Timed) => boolean): Float64Array {
  return Float64Array.from({ length: COLLECTIVES }, (_, collective) => {
    const power = rows.slice(collective * POWERS, (collective + 1) * POWERS).findIndex((row) => row && matches(row));
    return power < 0 ? Number.POSITIVE_INFINITY : power && 2 ** (power - 1);
  });
}

export function describeTimed({ bytes, transport, microseconds }: Timed): string {
  const others = Object.entries(microseconds).flatMap(([name, time]) =>
    name === transport ? [] : `, ${name} ${time} µs`,
  );
  return `Tuned on this machine at ${formatBytes(bytes)}, ${transport} took ${microseconds[transport]} µs${others.join("")}.`;
}
