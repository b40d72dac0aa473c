// One rank of `bench/studies/failure.ts`. The last rank kills itself, and all print the time at which they knew.
import { writeSync } from "node:fs";
import { BuncclError, init } from "../../src";

export interface Scene {
  /** What the survivors are doing. */
  readonly work: "barrier" | "host" | "async" | "gpu";
  readonly transport: "auto" | "ipc" | "nccl";
  /** Milliseconds from the last barrier to the death. */
  readonly after: number;
  /** Whether the victim makes calls until then. If not, the others have been waiting for all that time. */
  readonly isBusy: boolean;
}

const { work, transport, after, isBusy }: Scene = JSON.parse(process.argv[2]!);
const now = (): number => performance.timeOrigin + performance.now();
using comm = await init({ transport });
const x = work === "gpu" ? comm.gpu.alloc("float32", 1 << 20) : new Float32Array(1 << 20);

async function call(): Promise<void> {
  if (work === "barrier") comm.barrier();
  else if (work === "async") await comm.async.allReduce(x);
  else comm.allReduce(x);
}

await call();
comm.barrier();
const end = now() + after;
try {
  for (;;) {
    if (comm.rank === comm.size - 1 && !isBusy) await Bun.sleep(after + 1);
    // On a GPU, its last calls are still on the stream, where the others' wait for them.
    if (comm.rank === comm.size - 1 && now() >= end) {
      writeSync(1, `died ${now()}\n`);
      process.kill(process.pid, "SIGKILL");
    }
    await call();
  }
} catch (error) {
  const heard = now();
  if (!(error instanceof BuncclError && error.code === "peer-lost" && error.ranks[0] === comm.size - 1)) throw error;
  // The clock stops once the GPU can be used again.
  if ("read" in x) x.fillBytes(1).subarray(0, 1).read();
  console.log(`heard ${"read" in x ? now() : heard}`);
}
