// A user's script, which package.test.ts type-checks and runs in a project that has installed bunccl. Each expected
// error shows that an entry point's types are real: were they `any`, there would be none.
import { BuncclError, init } from "bunccl";
import { Device, type DeviceArray } from "bunccl/cuda";
import { libc } from "bunccl/ffi";
import { communicatorSubject, measure } from "bunccl/measure";
import { MpiCommunicator } from "bunccl/mpi";
import { NcclCommunicator } from "bunccl/nccl";
import { Planner } from "bunccl/plan";

using comm = await init();
const x: Float32Array = comm.alloc("float32", 4).fill(3);
await comm.async.allReduce(x, { op: "avg" });

const planner = await Planner.open("dgx1-v100");
const plan = planner.plan("broadcast", { members: [0, 1], helpers: [2, 3] });
const testCase = { pattern: "all_reduce", dtype: "float32", count: 16, op: "sum" } as const;
const row = measure(communicatorSubject(comm, "host"), testCase, { iterations: 2 });

console.log(JSON.stringify({ average: x[0], rate: plan.rate, count: row.count }));

/** Needs libraries that a machine may lack, so it is only type-checked. */
export async function useLibraries(): Promise<Float32Array> {
  using gpu = new Device(0);
  const g: DeviceArray<"float32"> = gpu.alloc("float32", 4).write(x);
  using nccl = await NcclCommunicator.open(gpu, { id: NcclCommunicator.uniqueId(), rank: 0, size: 1 });
  nccl.allReduce(g, { op: "max" });
  MpiCommunicator.world().allReduce(x, { op: "max" });
  return g.read();
}

export function misuse(gpu: Device, nccl: NcclCommunicator, mpi: MpiCommunicator, error: unknown): void {
  // @ts-expect-error: no such operator
  comm.allReduce(x, { op: "mean" });
  // @ts-expect-error: no such code
  if (error instanceof BuncclError && error.code === "lost") return;
  // @ts-expect-error: no such type
  gpu.alloc("float", 4);
  // @ts-expect-error: NCCL takes no host arrays
  nccl.allReduce(x);
  // @ts-expect-error: MPI takes no plain arrays
  mpi.allReduce([1, 2]);
  // @ts-expect-error: no such collective
  planner.plan("allReduce", { members: [0, 1] });
  // @ts-expect-error: no such kind of memory
  communicatorSubject(comm, "cpu");
  // @ts-expect-error: a file descriptor is a number
  libc.raw.close("3");
}
