// One rank of bunccl, through its public API. Usage: host.ts SOCKET MAX_BYTES ordinary|shared PATTERNS
import { init } from "bunccl";
import { fn, Library } from "bunccl/ffi";
import { countWrong, serve } from "./worker";

const [path, maxBytes, arrays, patterns] = process.argv.slice(2);
using comm = await init();
const [inputs, outputs] = [0, 1].map(() =>
  arrays === "shared" ? comm.alloc("float32", Number(maxBytes) / 4) : new Float32Array(Number(maxBytes) / 4),
) as [Float32Array, Float32Array];

const PATTERNS = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "alltoall", "pingpong"];
const [ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL] = PATTERNS.keys();

// The clock that the peers read from C. Bun's own adds 10 ns, which shows at small sizes.
const { clock_gettime } = new Library({ name: "libc", functions: { clock_gettime: fn("int", "int", "void*") } }).raw;
const CLOCK_MONOTONIC = 1;
const [start, end] = [new Int32Array(4), new Int32Array(4)];

function timeOne(pattern: number, x: Float32Array, out: Float32Array, shift: number): number {
  x.fill(comm.rank + 1 + shift);
  comm.barrier();
  clock_gettime(CLOCK_MONOTONIC, start);
  if (pattern === ALL_REDUCE) comm.allReduce(x);
  else if (pattern === BROADCAST) comm.broadcast(x);
  else if (pattern === ALL_GATHER) comm.allGather(x, out);
  else if (pattern === REDUCE_SCATTER) comm.reduceScatter(x, out);
  else if (pattern === ALL_TO_ALL) comm.allToAll(x, out);
  else pingPong(x, out);
  clock_gettime(CLOCK_MONOTONIC, end);
  return (end[0]! - start[0]!) * 1e9 + (end[2]! - start[2]!);
}

function pingPong(x: Float32Array, out: Float32Array): void {
  if (comm.rank === 0) comm.send(x, 1);
  if (comm.rank <= 1) comm.recv(out, 1 - comm.rank);
  if (comm.rank === 1) comm.send(x, 0);
}

function time(name: string, count: number, iterations: number): [number, number] {
  const pattern = PATTERNS.indexOf(name);
  const x = inputs.subarray(0, pattern === REDUCE_SCATTER || pattern === ALL_TO_ALL ? count * comm.size : count);
  const out =
    pattern <= BROADCAST!
      ? x
      : outputs.subarray(0, pattern === ALL_GATHER || pattern === ALL_TO_ALL ? count * comm.size : count);
  let total = 0;
  // The first call is not timed.
  timeOne(pattern, x, out, iterations);
  for (let shift = iterations - 1; shift >= 0; shift--) total += timeOne(pattern, x, out, shift);
  return [total / 1e3 / iterations, countWrong(out, name, comm.rank, comm.size)];
}

// The JIT compiles every path before anything is measured.
for (let round = 0; round < 200; round++) {
  for (const count of [2, 256, 512, 4096, Math.min(65536, Math.floor(inputs.length / comm.size))]) {
    for (const name of patterns!.split(",")) time(name, count, count > 4096 ? 5 : 50);
  }
}

await serve(path!, time);
