// Times bunccl and NCCL in turns, on the same buffers and streams. It runs for a DeviceGroup, or on each rank of a job.
import { Communicator, type Device, type DeviceArray, type DeviceGroup, fromBfloat16 } from "bunccl";
import { elementType } from "../../src/core/element";
import { MiB, roundDown } from "../../src/core/size";
import { MemoryOps } from "../../src/cuda/memory-ops";
import { viewOf } from "../../src/host/memory";
import { NcclHandle } from "../../src/nccl/handle";
import { nccl, ncclType } from "../../src/nccl/status";
import { median } from "../support";
import { PATTERNS, type Pattern, type RawCall } from "./patterns";

export const DTYPES = ["float32", "bfloat16"] as const;
export const CLOCKS = ["host", "device", "enqueue"] as const;

export interface Course {
  readonly patterns: readonly string[];
  readonly dtypes: readonly (typeof DTYPES)[number][];
  /** Of a rank's longer buffer. */
  readonly sizes: readonly number[];
  readonly clocks: readonly (typeof CLOCKS)[number][];
  readonly rounds: number;
  /** For each of NCCL's communicators, the thread blocks of a rank. Null leaves that to NCCL. */
  readonly blocks: readonly (number | null)[];
  /** Elements by which each rank's views start later than the rank before's. */
  readonly skew: number;
}

/** Microseconds for a call. NCCL's are at its best setting, and `copy` is that of each rank copying its input once. */
export interface Point {
  readonly pattern: string;
  readonly dtype: string;
  readonly bytes: number;
  readonly clock: string;
  readonly ours: number;
  readonly nccl: number;
  readonly copy: number | undefined;
}

/** Each call has views of its own, which start this many bytes after the last's. */
const SHIFT = 256;
/** From here on a turn has fewer calls, and an all-reduce is also held against a copy. */
const LONG_BYTES = 16 * MiB;
const [CALLS, LONG_CALLS] = [40, 10];

/** One call's buffers, on each of the ranks that this thread drives. */
interface Views {
  readonly xs: DeviceArray[];
  readonly outs: DeviceArray[];
  readonly raw: RawCall[];
}

type Contender = (views: Views) => void;

export function measure(ranks: DeviceGroup | Communicator, course: Course): Point[] {
  const comm = ranks instanceof Communicator ? ranks : undefined;
  const devices = comm ? [comm.gpu] : (ranks as DeviceGroup).devices;
  const [first, { size }] = [comm?.rank ?? 0, ranks];
  using owned = new DisposableStack();
  const peers = course.blocks.map((blocks) => {
    const id = comm ? comm.broadcastValue(first === 0 ? NcclHandle.uniqueId() : undefined) : NcclHandle.uniqueId();
    const handles = NcclHandle.openAll(devices, 60_000, { id, first, size, blocks: blocks ?? undefined });
    return handles.map((handle) => owned.use(handle).comm);
  });
  const streams = devices.map(({ stream }) => stream.unsafeHandle);
  const stopwatch = new Stopwatch(devices, comm);
  const points: Point[] = [];

  for (const dtype of course.dtypes) {
    const type = elementType(dtype);
    const room = Math.max(...course.sizes) + SHIFT * (CALLS * course.clocks.length * (course.rounds + 1) + size);
    const [inputs, outputs] = [0, 1].map(() => devices.map((device) => device.alloc(dtype, room / type.bytes)));
    // Every element of a rank's input is the same, and no sum of them is rounded twice.
    for (const [i, input] of inputs!.entries()) fill(input, first + i + 1);

    for (const name of course.patterns) {
      const pattern = PATTERNS[name]!;
      const ours: Contender = comm
        ? ({ xs, outs }) => pattern.rank(comm, xs[0]!, outs[0]!)
        : ({ xs, outs }) => pattern.group(ranks as DeviceGroup, xs, outs);
      const theirs = peers.map((comms): Contender => {
        if (comm && !pattern.isGrouped) return ({ raw }) => pattern.nccl(raw[0]!, comms[0]!, streams[0]!);
        return ({ raw }) => {
          nccl.ncclGroupStart();
          for (let i = 0; i < raw.length; i++) pattern.nccl(raw[i]!, comms[i]!, streams[i]!);
          nccl.ncclGroupEnd();
        };
      });
      const copy: Contender = ({ xs, outs }) => {
        for (const [i, x] of xs.entries()) x.copyTo(outs[i]!);
      };

      for (const bytes of course.sizes) {
        const blocks = pattern.scatters || pattern.gathers ? size : 1;
        const count = Math.max(1, roundDown(bytes / blocks, 16) / type.bytes);
        let shifts = 0;
        const newViews = (): Views => {
          const start = (shifts++ * SHIFT) / type.bytes;
          const views = (wholes: DeviceArray[], hasBlocks?: true): DeviceArray[] =>
            wholes.map((whole, i) => {
              const from = start + (first + i) * course.skew;
              return whole.subarray(from, from + count * (hasBlocks ? size : 1));
            });
          const [xs, outs] = [views(inputs!, pattern.scatters), views(outputs!, pattern.gathers)];
          const common = { count, bytes: count * type.bytes, type: ncclType(type), size };
          const raw = xs.map(({ address }, i) => ({ ...common, from: address, to: outs[i]!.address, rank: first + i }));
          return { xs, outs, raw };
        };
        const hasCopy = name === "all_reduce" && bytes >= LONG_BYTES;
        const contenders = [ours, ...theirs, ...(hasCopy ? [copy] : [])];
        // This first call also loads kernels, and makes NCCL's connections.
        const checked = newViews();
        for (const contender of [ours, ...theirs]) {
          for (const out of checked.outs) out.fillBytes(255);
          stopwatch.time("host", contender, [checked]);
          verify(name, pattern, checked);
        }
        for (const clock of course.clocks) {
          const times = contenders.map((): number[] => []);
          for (let round = 0; round < course.rounds; round++) {
            const calls = Array.from({ length: bytes < LONG_BYTES ? CALLS : LONG_CALLS }, newViews);
            // Whoever goes first finds the caches cold, so that changes.
            for (let turn = round; turn < round + contenders.length; turn++) {
              const i = turn % contenders.length;
              times[i]!.push(stopwatch.time(clock, contenders[i]!, calls));
            }
          }
          const [own, ...others] = times.map(median);
          const copied = hasCopy ? others.pop() : undefined;
          points.push({ pattern: name, dtype, bytes, clock, ours: own!, nccl: Math.min(...others), copy: copied });
        }
      }
    }
    for (const array of [...inputs!, ...outputs!]) array.close();
    comm?.barrier();
  }
  return points;
}

function fill(array: DeviceArray, value: number): void {
  const floats = Float32Array.of(value);
  const element = array.dtype === "float32" ? floats : new Uint16Array(floats.buffer, 2);
  array.subarray(0, 1).write(element);
  for (let done = 1; done < array.length; done *= 2) {
    const rest = array.subarray(done, 2 * done);
    rest.copyFrom(array.subarray(0, rest.length));
  }
}

/** Looks at both ends of each block. The tests look at the rest. */
function verify(name: string, pattern: Pattern, { outs, raw }: Views): void {
  for (const [i, { rank, size, count }] of raw.entries()) {
    for (let block = 0; block * count < outs[i]!.length; block++) {
      const expected = pattern.sources(rank, block, size).reduce((sum, source) => sum + source + 1, 0);
      for (const at of expected === 0 ? [] : [block * count, (block + 1) * count - 1]) {
        const element = outs[i]!.subarray(at, at + 1).read();
        const got = element instanceof Uint16Array ? fromBfloat16(element[0]!) : element[0];
        if (Math.abs(Number(got) / expected - 1) < 0.02) continue;
        throw new Error(`After ${name}, element ${at} on rank ${rank} is ${got}, and not ${expected}.`);
      }
    }
  }
}

class Stopwatch {
  readonly #devices: readonly Device[];
  readonly #comm: Communicator | undefined;
  readonly #gates: { readonly address: number; readonly wait: MemoryOps }[];
  readonly #flags: Uint32Array[];
  readonly #events: ReturnType<Device["createEvent"]>[][];

  constructor(devices: readonly Device[], comm: Communicator | undefined) {
    this.#devices = devices;
    this.#comm = comm;
    this.#gates = devices.map((device) => {
      const memory = device.allocPinned("uint32", 2);
      return { address: memory.address, wait: new MemoryOps([], [memory.addressOn(device)]) };
    });
    // One thread opens the gates of all that are in its process, so that they start together.
    const own = this.#gates.map(({ address }) => ({ pid: process.pid, address }));
    const all = (comm?.allGatherValues(own).flat() ?? own).filter(({ pid }) => pid === process.pid);
    this.#flags =
      all[0]!.address === own[0]!.address ? all.map(({ address }) => new Uint32Array(viewOf(address, 4))) : [];
    this.#events = devices.map((device) => [device.createEvent(), device.createEvent()]);
  }

  /**
   * Microseconds for a call, on the slowest rank. Host time lasts from the first enqueue until the GPU has finished, and
   * enqueue time until the last call returns. For device time, each stream is held until all the calls are on it.
   */
  time(clock: Course["clocks"][number], contender: Contender, calls: readonly Views[]): number {
    const devices = this.#devices;
    for (const device of devices) device.stream.synchronize();
    for (const [i, device] of clock === "device" ? devices.entries() : []) {
      this.#gates[i]!.wait.enqueue(device.stream);
      this.#events[i]![0]!.record();
    }
    this.#comm?.barrier();
    const start = Bun.nanoseconds();
    for (let i = 0; i < calls.length; i++) contender(calls[i]!);
    const enqueued = Bun.nanoseconds();
    if (clock === "device") {
      for (const [, end] of this.#events) end!.record();
      this.#comm?.barrier();
      for (const flag of this.#flags) Atomics.store(flag, 0, 1);
    }
    for (const device of devices) device.stream.synchronize();
    const own =
      clock === "device"
        ? 1e3 * Math.max(...this.#events.map(([begin, end]) => end!.since(begin!)))
        : ((clock === "host" ? Bun.nanoseconds() : enqueued) - start) / 1e3;
    return Math.max(...(this.#comm?.allGatherValues(own) ?? [own])) / calls.length;
  }
}

export default measure;
