// A Bun rank in a PyTorch job. It gets the trainer's weights by a broadcast, and then joins in an all-reduce.
//
//   torchrun --standalone --nproc-per-node 2 examples/pytorch/trainer.py
//
// The trainer turns the job's last rank into this script. Each rank needs a GPU of its own.
import { Device, fromBfloat16, toBfloat16 } from "bunccl";
import { NcclCommunicator } from "bunccl/nccl";

const WEIGHTS = 8;

/** A host has no array of bfloat16, so it holds their bits. */
const TYPES = [
  { dtype: "float32", encode: (values: number[]) => Float32Array.from(values), decode: (value: number) => value },
  { dtype: "bfloat16", encode: (values: number[]) => Uint16Array.from(values, toBfloat16), decode: fromBfloat16 },
] as const;

using gpu = new Device(Number(process.env.LOCAL_RANK ?? 0) % (Device.count() || 1));
using comm = await NcclCommunicator.joinTorch(gpu);

// Nothing compares these calls with the trainer's, so their order, types and lengths must be the same there.
for (const { dtype, encode, decode } of TYPES) {
  using x = gpu.alloc(dtype, WEIGHTS);
  comm.broadcast(x, { root: 0 });
  const weights = Array.from(x.read(), decode);

  x.write(encode(weights.map((weight) => weight * (comm.rank + 1))));
  comm.allReduce(x);
  console.log(JSON.stringify({ side: "Bun", dtype, weights, sums: Array.from(x.read(), decode) }));
}
