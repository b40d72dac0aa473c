// HiCCL's example: an all-reduce of 64-bit integers as a reduce-scatter, a fence and an all-gather.
//
//   mpirun -n 16 bun examples/hierarchical.ts [--host] [MEGABYTES]
import { Device, init } from "bunccl";

const onGpu = !process.argv.includes("--host") && Device.count() > 0;
const megabytes = Number(process.argv.slice(2).find((word) => word !== "--host") ?? 16);

using comm = await init();
const count = Math.floor((megabytes * 1e6) / 8 / comm.size);
const allocate = () => (onGpu ? comm.gpu.alloc("uint64", count * comm.size) : new BigUint64Array(count * comm.size));
const [send, recv] = [allocate(), allocate()];
const block = (buffer: typeof send, rank: number) => buffer.subarray(rank * count, (rank + 1) * count);

const program = comm.compose();
for (let r = 0; r < comm.size; r++) program.reduce(block(send, r), block(recv, r), { from: "all", to: r });
program.fence();
for (let r = 0; r < comm.size; r++) program.multicast(block(recv, r), block(recv, r), { from: r, to: "others" });

const inside = onGpu ? "ipc" : "shm";
using allReduce = await program.compile({ hierarchy: [2, 4, 2], transports: ["mpi", inside, inside], pipeline: 4 });

const checked = allReduce.validate();
const { min, median, max, mean } = allReduce.measure({ warmups: 1, iterations: 3 });
if (comm.rank === 0) {
  const ms = (microseconds: number) => `${(microseconds / 1000).toFixed(1)} ms`;
  const scratch = Math.max(...allReduce.memory().map((rank) => rank.scratch));
  console.log(`${send.byteLength / 1e6} MB on ${comm.size} ranks over ${allReduce.shape.transports.join(", ")}`);
  console.log(`validated: all ${checked} elements are right`);
  console.log(`min ${ms(min)}, median ${ms(median)}, max ${ms(max)}, mean ${ms(mean)}`);
  console.log(`scratch: at most ${(scratch / 1e6).toFixed(1)} MB a rank`);
}
