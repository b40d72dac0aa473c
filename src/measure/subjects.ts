import type { Communicator } from "../comm/communicator";
import type { CompileOptions } from "../comm/composed/composition";
import type { DeviceGroup } from "../comm/device-group";
import type { AnyBuffer } from "../comm/types";
import { bytesOf } from "../core/element";
import { newArray } from "../core/size";
import { DeviceArray } from "../cuda/array";
import type { StandardOptions } from "../plan/compose/standard";
import { PERIOD, POISON, type TestData } from "./data";
import type { Case, Subject } from "./sweep";

/** Where a rank's buffers live. `"shared"` is for `comm.alloc`. */
type MemoryKind = "ordinary" | "shared" | "gpu";

/** Readies one call on these buffers. */
type Preparation = (testCase: Case, x: AnyBuffer, out: AnyBuffer, owned: DisposableStack) => () => void;

/** Host arrays on this rank of a job: ordinary ones, or with `shared`, ones from `comm.alloc`. */
export function hostSubject(comm: Communicator, shared = false): Subject {
  return rankSubject(comm, shared ? "shared" : "ordinary", ({ pattern, dtype, op, root }, x, out) => {
    const [reducing, rooted] = [
      { op, out, dtype },
      { root, out, dtype },
    ] as const;
    return pattern === "broadcast" ? () => comm.broadcast(x, rooted) : () => comm.allReduce(x, reducing);
  });
}

export interface ComposedOptions extends CompileOptions, Pick<StandardOptions, "form"> {
  readonly memory?: MemoryKind | undefined;
}

/** The standard compositions on this rank of a job, compiled for each case. */
export function composedSubject(
  comm: Communicator,
  { form, memory = "ordinary", ...shape }: ComposedOptions = {},
): Subject {
  return rankSubject(comm, memory, ({ pattern, dtype, op, root }, x, out, owned) => {
    const program = owned.use(
      comm
        .compose()
        .add(pattern, x, out, { op, root, form })
        .compileNow({ ...shape, dtype }),
    );
    return () => program.run();
  });
}

function rankSubject(comm: Communicator, memory: MemoryKind, preparation: Preparation): Subject {
  const overRanks = (value: number): number[] => comm.allGatherValues(value);
  const finish = (): void => (memory === "gpu" ? comm.gpu.synchronize() : undefined);
  return {
    size: comm.size,
    prepare(testCase, inPlace) {
      const { dtype, count } = testCase;
      using stack = new DisposableStack();
      const allocate = (): AnyBuffer =>
        memory === "gpu"
          ? stack.use(comm.gpu.alloc(dtype, count))
          : memory === "shared"
            ? comm.alloc(dtype, count)
            : newArray(dtype, count);
      const x = allocate();
      const out = inPlace ? x : allocate();
      const call = preparation(testCase, x, out, stack);
      const owned = stack.move();
      return {
        reset: (data) => reset(data, comm.rank, x, out),
        time(iterations) {
          finish();
          comm.barrier();
          const start = Bun.nanoseconds();
          for (let i = 0; i < iterations; i++) call();
          finish();
          return Math.max(...overRanks((Bun.nanoseconds() - start) / 1e3 / iterations));
        },
        countWrong: (data) => overRanks(countWrong(data, out)).reduce((a, b) => a + b),
        [Symbol.dispose]: () => owned.dispose(),
      };
    },
  };
}

/** The host handles this many elements of a GPU array at a time. */
const PART = 2048 * PERIOD;

function partsOf(array: DeviceArray): DeviceArray[] {
  return Array.from({ length: Math.ceil(array.length / PART) }, (_, i) => array.subarray(i * PART, (i + 1) * PART));
}

/** Poisons one rank's output, and gives it its input. */
function reset(data: TestData, rank: number, x: AnyBuffer, out: AnyBuffer): void {
  if (out instanceof DeviceArray) out.fillBytes(POISON);
  else bytesOf(out).fill(POISON);
  const host = x instanceof DeviceArray ? newArray(x.dtype, Math.min(x.length, PART)) : x;
  data.fill(host, rank);
  for (const part of x instanceof DeviceArray ? partsOf(x) : []) part.write(host.subarray(0, part.length) as never);
}

function countWrong(data: TestData, out: AnyBuffer): number {
  return out instanceof DeviceArray
    ? partsOf(out).reduce((sum, part) => sum + data.countWrong(part.read()), 0)
    : data.countWrong(out);
}

/** GPU arrays on every member of a group. */
export function groupSubject(gpus: DeviceGroup): Subject {
  return {
    size: gpus.size,
    prepare({ pattern, dtype, count, op, root }, inPlace) {
      using arrays = new DisposableStack();
      const xs = gpus.devices.map((device) => arrays.use(device.alloc(dtype, count)));
      const out = inPlace ? xs : gpus.devices.map((device) => arrays.use(device.alloc(dtype, count)));
      const [reducing, rooted] = [
        { op, out },
        { root, out },
      ] as const;
      const owned = arrays.move();
      return {
        reset(data) {
          for (const [rank, x] of xs.entries()) reset(data, rank, x, out[rank]!);
        },
        time(iterations) {
          gpus.synchronize();
          const start = Bun.nanoseconds();
          if (pattern === "broadcast") for (let i = 0; i < iterations; i++) gpus.broadcast(xs, rooted);
          else for (let i = 0; i < iterations; i++) gpus.allReduce(xs, reducing);
          gpus.synchronize();
          return (Bun.nanoseconds() - start) / 1e3 / iterations;
        },
        countWrong: (data) => out.reduce((sum, result) => sum + countWrong(data, result), 0),
        [Symbol.dispose]: () => owned.dispose(),
      };
    },
  };
}
