// A fused all-reduce of 200 small arrays beside 200 calls, and a sparse all-reduce beside a dense one.
//
//   bun bench/studies/training.ts group 2 [ipc|nccl]                  ranks in one process
//   bunccl run -n 2 bench/studies/training.ts gpu|host [TRANSPORT]    a process for each
import { type AnyBuffer, Device, type DeviceArray, DeviceGroup, type InitOptions, init } from "bunccl";
import { showFigure } from "../../src/topology/describe";
import { timeInTurns } from "../support";

/** From 256 B to 4 KiB. */
const LENGTHS = Array.from({ length: 200 }, (_, i) => 64 * (1 + (i % 16)));
const SPARSE_LENGTH = 2 ** 22;
const [where, ...rest] = process.argv.slice(2);
const MAX = { op: "max" } as const;

function report(what: string, [ours, other]: number[], names: string[]): void {
  console.log(
    `${what}: ${names[0]} ${showFigure(ours!)} µs, ${names[1]} ${showFigure(other!)} µs, ${(other! / ours!).toFixed(2)}×`,
  );
}

function verify(arrays: readonly AnyBuffer[], size: number): void {
  const all = arrays.map((x) => ("read" in x ? x.read() : x) as Float32Array);
  if (all.some((x) => x.some((value) => value !== size))) throw new Error("The fused all-reduce gave a wrong result.");
}

if (where === "group") {
  const members = Array.from({ length: Number(rest[0]) }, (_, rank) => rank % Device.count());
  using gpus = await DeviceGroup.open(members, { transport: (rest[1] ?? "auto") as "auto" });
  const lists = gpus.devices.map((device, rank) =>
    LENGTHS.map((length) => device.alloc("float32", length).write(new Float32Array(length).fill(rank + 1))),
  );
  const columns = LENGTHS.map((_, i) => lists.map((list) => list[i]!));
  const fused = (): void => gpus.allReduce(lists, MAX);
  const apart = (): void => {
    for (const xs of columns) gpus.allReduce(xs, MAX);
  };
  fused();
  verify(lists.flat(), gpus.size);
  // Both are warm.
  const finish = (): void => gpus.synchronize();
  timeInTurns([fused, apart], finish, 20, 2);
  report(`${gpus.size} members over ${gpus.transport}`, timeInTurns([fused, apart], finish, 5), ["fused", "200 calls"]);
} else {
  using comm = await init({ transport: rest[0] as InitOptions["transport"] });
  const on = where === "gpu" ? "gpu" : "host";
  const place = (x: Float32Array): Float32Array | DeviceArray<"float32"> =>
    on === "gpu" ? comm.gpu.alloc("float32", x.length).write(x) : x;
  const finish = (): void => {
    if (on === "gpu") comm.gpu.synchronize();
    comm.barrier();
  };
  const list = LENGTHS.map((length) => place(new Float32Array(length).fill(comm.rank + 1)));
  const fused = (): void => comm.allReduce(list, MAX);
  const apart = (): void => {
    for (const x of list) comm.allReduce(x, MAX);
  };
  fused();
  verify(list, comm.size);
  const title = `${comm.size} processes over ${comm.transports[on]}`;
  const times = timeInTurns([fused, apart], finish, on === "gpu" ? 1 : 200, on === "gpu" ? 3 : 9);
  if (comm.rank === 0) report(title, times, ["fused", "200 calls"]);
  const layerAt = (i: number) => ({
    query: list[i]!,
    key: list[i + 1]!,
    norm: { scale: list[i + 2]!, bias: list[i + 3]! },
  });
  const tree = { layers: Array.from({ length: list.length / 4 }, (_, i) => layerAt(4 * i)) };
  const asTree = timeInTurns([fused, (): void => comm.allReduce(tree, MAX)], finish, on === "gpu" ? 1 : 200);
  if (comm.rank === 0) report("The same leaves", asTree, ["as a list", "as a tree"]);

  const source = place(Float32Array.from({ length: SPARSE_LENGTH }, () => Math.random() - 0.5));
  const x = place(new Float32Array(SPARSE_LENGTH));
  using sparse = comm.sparse({ density: 0.01, momentum: 0.9 });
  const afresh = (call: () => void) => (): void => {
    if (x instanceof Float32Array) x.set(source as Float32Array);
    else x.copyFrom(source as DeviceArray<"float32">);
    call();
  };
  const pair = timeInTurns([afresh(() => sparse.allReduce(x)), afresh(() => comm.allReduce(x))], finish, 3);
  if (comm.rank === 0) report(`${title}, 16 MiB`, pair, ["sparse at 1%", "dense"]);
}
