// One rank of bunccl/mpi, making all-reduces in a row. Usage: thin-mpi.ts SOCKET
import { MpiCommunicator } from "bunccl/mpi";
import { countWrong, serve } from "./worker";

const world = MpiCommunicator.world();

function time(pattern: string, count: number, iterations: number): [number, number] {
  const x = new Float32Array(count).fill(world.rank + 1);
  world.allReduce(x);
  const wrong = countWrong(x, pattern, world.size);
  x.fill(0);
  world.barrier();
  const start = Bun.nanoseconds();
  for (let i = 0; i < iterations; i++) world.allReduce(x);
  return [(Bun.nanoseconds() - start) / 1e3 / iterations, wrong];
}

// The JIT compiles every path before anything is measured.
for (let round = 0; round < 100; round++) time("loop", 2, 3000);
await serve(process.argv[2]!, time);
