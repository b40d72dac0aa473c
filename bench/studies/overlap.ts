// How much of a long asynchronous call is left to wait for, after the script has blocked for twice the call's length.
//
//   bunccl run -n 2 bench/studies/overlap.ts
import { init } from "bunccl";
import { formatBytes, MiB } from "../../src/core/size";
import { markdownTable, median } from "../support";

const TURNS = 9;

using comm = await init();
const print =
  comm.rank === 0
    ? markdownTable(["Calls", "Each".padStart(9), "Awaited at once, ms", "Starting, ms", "Left, ms"])
    : undefined;
for (const [calls, bytes] of [
  [1, 64 * MiB],
  [8, 8 * MiB],
] as const) {
  const arrays = Array.from({ length: calls }, () => new Float32Array(bytes / 4));
  const time = async (sleep: number): Promise<number[]> => {
    for (const x of arrays) x.fill(comm.rank + 1);
    comm.barrier();
    const start = performance.now();
    const pending = Promise.all(arrays.map((x) => comm.async.allReduce(x)));
    const started = performance.now();
    if (sleep > 0) Bun.sleepSync(sleep);
    const woken = performance.now();
    await pending;
    const times = Float64Array.of(performance.now() - start, started - start, performance.now() - woken);
    if (arrays.some((x) => x.at(-1) !== (comm.size * (comm.size + 1)) / 2)) throw new Error("A sum is wrong.");
    comm.allReduce(times, { op: "max" });
    return [...times];
  };
  const turns: number[][] = [];
  for (let turn = 0; turn < TURNS; turn++) {
    const [whole] = await time(0);
    turns.push([whole!, ...(await time(2 * whole!)).slice(1)]);
  }
  print?.([`${calls}`, formatBytes(bytes), ...[0, 1, 2].map((i) => median(turns.map((each) => each[i]!)).toFixed(2))]);
}
