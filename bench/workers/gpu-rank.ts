// One rank of bunccl on a GPU, through its public API. Usage: gpu-rank.ts SOCKET MAX_BYTES TRANSPORT|thin
// `thin` is bunccl/nccl alone, with one rank, and out of place so that the GPU has work to do.
import { type DeviceArray, type InitOptions, init } from "bunccl";
import { NcclCommunicator } from "bunccl/nccl";
import { countWrong, serve } from "./worker";

const [path, maxBytes, mode] = process.argv.slice(2);
using comm = await init({ transport: mode === "thin" ? "auto" : (mode as InitOptions["transport"]) });
const [thin] = mode === "thin" ? await NcclCommunicator.openAll([comm.gpu]) : [];
const memory = comm.gpu.alloc("float32", Number(maxBytes) / 4);
const results = thin ? comm.gpu.alloc("float32", memory.length) : memory;
const host = comm.gpu.allocPinned("float32", memory.length).array;

function time(pattern: string, x: DeviceArray, iterations: number): number {
  const options = { out: results.subarray(0, x.length) };
  comm.barrier();
  const start = Bun.nanoseconds();
  if (thin) for (let i = 0; i < iterations; i++) thin.allReduce(x, options);
  else if (pattern === "broadcast") for (let i = 0; i < iterations; i++) comm.broadcast(x);
  else for (let i = 0; i < iterations; i++) comm.allReduce(x);
  comm.gpu.synchronize();
  return (Bun.nanoseconds() - start) / 1e3 / iterations;
}

// The JIT compiles every path before anything is measured.
for (let round = 0; round < 10; round++) time("all_reduce", memory.subarray(0, 256), comm.size > 1 ? 100 : 3000);

let verified = "";
await serve(path!, (pattern, count, iterations) => {
  const [x, staging] = [memory.subarray(0, count), host.subarray(0, count)];
  let wrong = 0;
  // Each case is verified once, before its first timing.
  if (verified !== `${pattern} ${count}`) {
    verified = `${pattern} ${count}`;
    time(pattern, x.write(staging.fill(comm.rank + 1)), 1);
    wrong = countWrong(results.subarray(0, count).read(staging), pattern, comm.size);
  }
  time(pattern, x, 2);
  return [time(pattern, x, iterations), wrong];
});
