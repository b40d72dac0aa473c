// One rank of bunccl, through its public API. Usage: host.ts SOCKET MAX_BYTES ordinary|shared
import { init } from "bunccl";
import { fn, Library } from "bunccl/ffi";
import { countWrong, serve } from "./worker";

const [path, maxBytes, arrays] = process.argv.slice(2);
using comm = await init();
const memory =
  arrays === "shared" ? comm.alloc("float32", Number(maxBytes) / 4) : new Float32Array(Number(maxBytes) / 4);

// The clock that the peers read from C. Bun's own adds 10 ns, which shows at small sizes.
const { clock_gettime } = new Library({ name: "libc", functions: { clock_gettime: fn("int", "int", "void*") } }).raw;
const CLOCK_MONOTONIC = 1;
const [start, end] = [new Int32Array(4), new Int32Array(4)];

function timeOne(x: Float32Array, isBroadcast: boolean, shift: number): number {
  x.fill(comm.rank + 1 + shift);
  comm.barrier();
  clock_gettime(CLOCK_MONOTONIC, start);
  if (isBroadcast) comm.broadcast(x);
  else comm.allReduce(x);
  clock_gettime(CLOCK_MONOTONIC, end);
  return (end[0]! - start[0]!) * 1e9 + (end[2]! - start[2]!);
}

function time(x: Float32Array, isBroadcast: boolean, iterations: number): number {
  let total = 0;
  // The first call is not timed.
  timeOne(x, isBroadcast, iterations);
  for (let shift = iterations - 1; shift >= 0; shift--) total += timeOne(x, isBroadcast, shift);
  return total / 1e3 / iterations;
}

// The JIT compiles every path before anything is measured.
for (let round = 0; round < 200; round++) {
  for (const count of [2, 256, 4096, 65536]) {
    for (const isBroadcast of [false, true]) time(memory.subarray(0, count), isBroadcast, count > 4096 ? 5 : 50);
  }
}

await serve(path!, (pattern, count, iterations) => {
  const x = memory.subarray(0, count);
  return [time(x, pattern === "broadcast", iterations), countWrong(x, pattern, comm.size)];
});
