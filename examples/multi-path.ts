// Rank 0 broadcasts to rank 1 over their own link, and at the same time through the other ranks, which only relay.
//
//   bunx bunccl run -n 4 examples/multi-path.ts [--gpu]
//
// The plan is made for the links of a DGX-1, with rank r as its GPU r. It runs on any machine, with one GPU or none,
// but only separate links can make it faster.
import { init } from "bunccl";

const LENGTH = 1 << 20;
const onGpu = process.argv.includes("--gpu");

using comm = await init({ topology: "dgx1-v100" });
// Without "planned", helpers are used only where they are measured or predicted to gain.
using pair = comm.subset([0, 1], { helpers: "rest", algorithm: "planned" });

if (pair.isMember) {
  const values = Float32Array.from({ length: LENGTH }, (_, i) => (pair.rank === 0 ? i : -1));
  const x = onGpu ? comm.gpu.alloc("float32", LENGTH).write(values) : values;
  pair.broadcast(x, { root: 0 });

  const received = x instanceof Float32Array ? x : x.read();
  const sentByRoot = pair.broadcastValue(pair.traffic(), { root: 0 });
  if (pair.rank === 1) {
    for (const { from, to, bytes } of sentByRoot) console.log(`rank ${from} sent ${bytes} bytes to rank ${to}`);
    console.log(`rank 1 has ${received.filter((value, i) => value === i).length} of ${LENGTH} values right`);
  }
} else {
  pair.serve(); // until both members have closed
}
