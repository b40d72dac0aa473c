// What it costs the host to put an all-reduce on its stream over NCCL: through a Communicator, which meets its peers and
// watches them, and through bunccl/nccl's plain blocking call.
//
//   bunccl run -n 2 bench/studies/enqueue.ts
import { init } from "bunccl";
import { NcclCommunicator } from "bunccl/nccl";
import { median } from "../support";

using comm = await init({ transport: "nccl" });
const { rank, size, gpu } = comm;
const x = gpu.alloc("float32", 256);
comm.allReduce(x);
const id = comm.broadcastValue(rank === 0 ? NcclCommunicator.uniqueId() : undefined);
using plain = await NcclCommunicator.open(gpu, { id, rank, size, blocking: true });

const contenders = [(): void => comm.allReduce(x), (): void => plain.allReduce(x)];
const times = contenders.map((): number[] => []);
for (let turn = 0; turn < 12; turn++) {
  for (const [i, call] of contenders.entries()) {
    gpu.synchronize();
    comm.barrier();
    for (let k = 0; k < 20; k++) {
      const start = Bun.nanoseconds();
      call();
      if (turn > 1) times[i]!.push((Bun.nanoseconds() - start) / 1e3);
    }
  }
}
if (rank === 0)
  console.log(`Communicator, bunccl/nccl: ${times.map((each) => `${median(each).toFixed(1)} µs`).join(", ")}`);
