// Two processes use one GPU buffer, with no copy: rank 0 owns it, and rank 1 squares its values in place.
//
//   bunx bunccl run -n 2 examples/share-gpu-buffer.ts
import { init } from "bunccl";

const SQUARE = "__global__ void square(float* x) { x[threadIdx.x] *= x[threadIdx.x]; }";

using comm = await init({ device: 0 });
if (comm.size !== 2) throw new Error("This example takes two ranks.");

if (comm.rank === 0) {
  using x = comm.gpu.alloc("float32", 4).write(Float32Array.of(1, 2, 3, 4));
  // An export is plain bytes, so a file or a socket would carry it as well.
  comm.broadcastValue(x.export(), { root: 0 });
  comm.barrier();
  console.log(`rank 0 reads ${x.read().join(", ")}`);
} else {
  using x = comm.gpu.importArray(comm.broadcastValue<Uint8Array>(undefined, { root: 0 }));
  using square = comm.gpu.compile(SQUARE, "square", ["float32*"]);
  square.launch({ grid: 1, block: x.length }, x);
  // Nothing orders one process's GPU work with another's, and a barrier does not wait for the GPU.
  comm.gpu.synchronize();
  comm.barrier();
}
