// How an all-reduce's time and memory grow: to ten times the largest usual size, and to 32 ranks on the host.
//
//   bun bench/studies/scale.ts host|gpu
import { readFileSync } from "node:fs";
import { DeviceGroup, init } from "bunccl";
import { formatBytes, MiB } from "../../src/core/size";
import { CLI } from "../compare/entries";
import { printRow, timeInTurns } from "../support";

const [where, size] = process.argv.slice(2);
const MAX = { op: "max" } as const;
const say = (ranks: number, bytes: number, microseconds: number, extra: number): void =>
  printRow(
    [6, 10, 10, 24],
    ranks,
    formatBytes(bytes),
    (microseconds / 1e3).toFixed(2),
    ((1e3 * microseconds) / bytes / ranks).toPrecision(3),
    (extra / MiB).toFixed(1),
  );

/** Shared pages count once over all the processes that map them. */
const ownMemory = (): number =>
  1024 * Number(/^Pss:\s+(\d+)/m.exec(readFileSync("/proc/self/smaps_rollup", "utf8"))![1]);

if (size) {
  using comm = await init();
  const x = new Float32Array(Number(size) / 4).fill(comm.rank);
  const [time] = timeInTurns([(): void => comm.allReduce(x, MAX)], () => comm.barrier(), 1, 7);
  if (x.some((value) => value !== comm.size - 1)) throw new Error("The all-reduce gave a wrong result.");
  const extra = comm.allGatherValues(ownMemory() - x.byteLength).reduce((a, b) => a + b) / comm.size;
  if (comm.rank === 0) say(comm.size, x.byteLength, time!, extra);
} else {
  printRow([6, 10, 10, 24], "ranks", "size", "ms", "ns a byte and rank", "MiB more for each rank");
  const onHost = [
    [2, 128],
    [2, 1280],
    [2, 16],
    [8, 16],
    [32, 16],
  ] as const;
  for (const [ranks, mib] of where === "gpu" ? [] : onHost) {
    const cmd = [process.execPath, CLI, "run", "-n", `${ranks}`, import.meta.path, "host", `${mib * MiB}`];
    if (!Bun.spawnSync({ cmd, stdio: ["ignore", 1, 2] }).success) process.exit(1);
  }
  for (const bytes of where === "gpu" ? [256 * MiB, 2560 * MiB] : []) {
    using gpus = await DeviceGroup.open([0, 0, 0, 0]);
    const xs = gpus.devices.map((device, rank) => device.alloc("float32", bytes / 4).fillBytes(rank));
    const { free } = gpus.devices[0]!.memory();
    const [time] = timeInTurns([(): void => gpus.allReduce(xs, MAX)], () => gpus.synchronize(), 5);
    const ends = (x: (typeof xs)[0]): Float32Array[] => [x.subarray(0, 1).read(), x.subarray(-1).read()];
    if (!Bun.deepEquals(ends(xs[0]!), ends(xs[3]!))) throw new Error("The all-reduce gave a wrong result.");
    say(4, bytes, time!, (free - gpus.devices[0]!.memory().free) / 4);
  }
}
