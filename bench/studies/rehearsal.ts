// What a planned call costs the host, in a rehearsal of the DGX-1 on one GPU. A CUDA graph of the same broadcast's
// copies stands beside it, since that is the other way to replay a schedule, and so does an empty kernel for each rank.
//
//   bun bench/studies/rehearsal.ts
import { type DeviceArray, DeviceGroup } from "../../src";
import { MiB } from "../../src/core/size";
import type { PlanTree } from "../../src/plan";
import { gpuNumber } from "../../src/topology/topology";
import { median, printRow } from "../support";

const [BYTES, CALLS, ROUNDS, GRAPH_CHUNKS] = [64 * MiB, 20, 41, 8];
const COUNT = BYTES / 4;
const say = (...cells: (string | number)[]): void => printRow([16, 8, 8, 9], ...cells);

/** In µs: to enqueue one of some calls in a row, and to finish it. */
function time(call: () => void, finish: () => void): string[] {
  const rounds = Array.from({ length: ROUNDS }, () => {
    finish();
    const start = Bun.nanoseconds();
    for (let i = 0; i < CALLS; i++) call();
    const enqueued = Bun.nanoseconds();
    finish();
    return [enqueued - start, Bun.nanoseconds() - start];
  });
  return [0, 1].map((which) => (median(rounds.map((round) => round[which]!)) / 1e3 / CALLS).toFixed(1));
}

function timeLaunches({ devices: [gpu] }: DeviceGroup, ranks: number): string[] {
  using kernel = gpu!.compile('extern "C" __global__ void empty() {}', "empty", []);
  const launches = Array.from({ length: ranks }, () => ({ grid: 1, block: 32, stream: gpu!.createStream() }));
  const launchAll = (): void => {
    for (const options of launches) kernel.launch(options);
  };
  return time(launchAll, () => gpu!.synchronize());
}

/** Each hop of each tree has a stream, on which a chunk's copy follows the copy that brought it. */
function timeGraph({ devices: [gpu] }: DeviceGroup, trees: readonly PlanTree[]): string[] {
  const length = Math.floor(COUNT / trees.length / GRAPH_CHUNKS);
  const hops = trees.flatMap(({ edges }) => {
    const memory = new Map<number, DeviceArray[]>();
    const chunksOn = (id: string): DeviceArray[] =>
      memory.getOrInsertComputed(gpuNumber(id), () =>
        Array.from({ length: GRAPH_CHUNKS }, () => gpu!.alloc("float32", length)),
      );
    return edges.map(([from, to]) => ({ from: chunksOn(from), to: chunksOn(to), stream: gpu!.createStream() }));
  });
  gpu!.synchronize();
  const start = Bun.nanoseconds();
  using graph = gpu!.capture(() => {
    for (let chunk = 0; chunk < GRAPH_CHUNKS; chunk++)
      for (const { from, to, stream } of hops) to[chunk]!.copyFrom(from[chunk]!, { stream });
  });
  const built = ((Bun.nanoseconds() - start) / 1e3).toFixed(0);
  return [
    ...time(
      () => graph.launch(),
      () => gpu!.stream.synchronize(),
    ),
    built,
  ];
}

say("64 MiB", "members", "helpers", "host, µs", "whole, µs", "to build, µs");
for (const [members, helpers] of [
  [
    [0, 1],
    [2, 3],
  ],
  [[0, 1], "rest"],
  [[0, 1, 2, 3, 4, 5, 6, 7], []],
] as [number[], number[] | "rest"][]) {
  using gpus = await DeviceGroup.open(members, { topology: "dgx1-v100", helpers, rehearse: true });
  const xs = gpus.devices.map((device, rank) =>
    device.alloc("float32", COUNT).write(new Float32Array(COUNT).fill(rank + 1)),
  );
  const who = [members.length > 2 ? "0-7" : `${members}`, `${helpers}` || "none"];
  for (const [name, call] of Object.entries({
    all_reduce: () => gpus.allReduce(xs, { op: "max" }),
    broadcast: () => gpus.broadcast(xs),
  })) {
    say(name, ...who, ...time(call, () => gpus.synchronize()));
    if (xs.some((x) => x.read().some((value) => value !== members.length)))
      throw new Error(`${name} gave a wrong result.`);
    for (const x of xs.slice(1)) x.fillBytes(0);
  }
  const { trees, schedule } = gpus.explain("broadcast", { bytes: BYTES });
  say("empty kernels", ...who, ...timeLaunches(gpus, schedule!.gpus.length));
  say("graph of copies", ...who, ...timeGraph(gpus, trees));
}
