// What the benchmarks on the scale model share.
import { join } from "node:path";
import { libmpi, mpiConstants } from "../../ffi/mpi";
import type { Communicator } from "../../src";
import { bytesOf } from "../../src/core/element";
import type { Case, Pattern } from "../../src/measure";
import { POISON, TestData } from "../../src/measure/timing/data";

/** Starts this script again as every rank of a scale model, and exits with it. In those ranks it returns. */
export function enterModel(topology: string, scale: number): void {
  if (process.env.OMPI_COMM_WORLD_SIZE) return;
  const model = [process.execPath, join(import.meta.dir, "scale-model.ts"), "--scale", String(scale), topology];
  process.exit(Bun.spawnSync({ cmd: [...model, ...process.argv], stdio: ["ignore", "inherit", "inherit"] }).exitCode);
}

export const caseOf = (pattern: Pattern, bytes: number): Case => ({
  pattern,
  dtype: "float32",
  count: bytes / 4,
  op: "sum",
  root: 0,
});

const blocksOf = (x: Float32Array, count: number): Float32Array[] =>
  Array.from({ length: count }, (_, i) => x.subarray((i * x.length) / count, ((i + 1) * x.length) / count));

/** Returns a function that times one call in place on the slowest rank, in µs, and throws if its result is wrong. */
export function checkedCall(comm: Communicator, testCase: Case, call: (x: Float32Array) => void): () => number {
  const x = new Float32Array(testCase.count);
  const { pattern } = testCase;
  const parts = pattern === "all_gather" ? blocksOf(x, comm.size) : [x];
  return () => {
    const data = TestData.of(testCase, comm.size);
    bytesOf(x).fill(POISON);
    if (pattern !== "broadcast" || comm.rank === 0) data.fill(parts[comm.rank % parts.length]!, comm.rank);
    comm.barrier();
    const start = Bun.nanoseconds();
    call(x);
    const microseconds = (Bun.nanoseconds() - start) / 1e3;
    // A rank that checked at once would take a core from those that are still being timed.
    const slowest = Math.max(...comm.allGatherValues(microseconds));
    if (parts.some((part, source) => data.countWrong(part, pattern === "all_reduce" ? undefined : source) > 0))
      throw new Error(`Rank ${comm.rank} has a wrong result.`);
    return slowest;
  };
}

export function ourCall(comm: Communicator, testCase: Case): () => number {
  return checkedCall(comm, testCase, (x) => {
    if (testCase.pattern === "broadcast") comm.broadcast(x);
    else if (testCase.pattern === "all_gather") comm.allGather(blocksOf(x, comm.size)[comm.rank]!, x);
    else comm.allReduce(x);
  });
}

/** MPI's own blocking collective, over the whole job. */
export function mpiCall(comm: Communicator, testCase: Case): () => number {
  const { MPI_COMM_WORLD: world, MPI_FLOAT, MPI_IN_PLACE, MPI_SUM } = mpiConstants();
  return checkedCall(comm, testCase, (x) => {
    if (testCase.pattern === "broadcast") libmpi.raw.MPI_Bcast(x, x.length, MPI_FLOAT, 0, world);
    else libmpi.raw.MPI_Allreduce(MPI_IN_PLACE, x, x.length, MPI_FLOAT, MPI_SUM, world);
  });
}
