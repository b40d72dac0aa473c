// bunx bunccl run -n 4 examples/all-reduce.ts
import { init } from "bunccl";

using comm = await init();

const x = new Float32Array(1024).fill(comm.rank);
comm.allReduce(x);

const seed = Uint32Array.of(comm.rank === 0 ? 42 : 0);
comm.broadcast(seed, { root: 0 });

console.log(`rank ${comm.rank} of ${comm.size}: sum ${x[0]}, seed ${seed[0]}`);
