// All ranks of bunccl, through its public API. Usage: gpu.ts SOCKET MAX_BYTES ipc|copy DEVICE...
// `copy` moves each rank's bytes once within its GPU, with cudaMemcpyAsync: the least that an all-reduce must do.
import { type DeviceArray, DeviceGroup } from "bunccl";
import { countWrong, serve } from "./worker";

const [path, maxBytes, mode, ...devices] = process.argv.slice(2);
using gpus = await DeviceGroup.open(devices.map(Number), { transport: "ipc" });
const maxCount = Number(maxBytes) / 4;
const memory = gpus.devices.map((device) => device.alloc("float32", maxCount));
const copies = gpus.devices.map((device) => device.alloc("float32", mode === "copy" ? maxCount : 0));
const host = gpus.devices[0]!.allocPinned("float32", maxCount).array;

function time(pattern: string, xs: DeviceArray<"float32">[], iterations: number): number {
  const targets = copies.map((copy) => copy.subarray(0, xs[0]!.length));
  const start = Bun.nanoseconds();
  for (let i = 0; i < iterations; i++) {
    if (mode === "copy") for (const [rank, x] of xs.entries()) x.copyTo(targets[rank]!);
    else if (pattern === "broadcast") gpus.broadcast(xs);
    else gpus.allReduce(xs);
  }
  gpus.synchronize();
  return (Bun.nanoseconds() - start) / 1e3 / iterations;
}

// The JIT compiles every path before anything is measured.
for (const pattern of ["all_reduce", "broadcast"]) {
  time(
    pattern,
    memory.map((x) => x.subarray(0, 256)),
    3000,
  );
}

let verified = "";
await serve(path!, (pattern, count, iterations) => {
  const xs = memory.map((x) => x.subarray(0, count));
  const staging = host.subarray(0, count);
  let wrong = 0;
  // Each case is verified once, before its first timing.
  if (mode !== "copy" && verified !== `${pattern} ${count}`) {
    verified = `${pattern} ${count}`;
    for (const [rank, x] of xs.entries()) x.write(staging.fill(rank + 1));
    time(pattern, xs, 1);
    wrong = countWrong(xs.at(-1)!.read(staging), pattern, gpus.size);
  }
  time(pattern, xs, 2);
  return [time(pattern, xs, iterations), wrong];
});
