// What surrounds a collective, against PyTorch: copies of ordinary arrays to and from a GPU, and allocation.
//
//   bun bench/studies/copies.ts
import { join } from "node:path";
import { Device } from "bunccl/cuda";
import { formatBytes, KiB, MiB } from "../../src/core/size";
import { markdownTable, median } from "../support";

const TURNS = 5;
const COPIED = [4 * KiB, 256 * KiB, 4 * MiB, 12 * MiB, 64 * MiB, 256 * MiB];
const ALLOCATED = [4 * KiB, MiB];

using gpu = new Device(0);
await using torch = Bun.spawn(["python3", join(import.meta.dir, "../workers/torch-copies.py")], { stdin: "pipe" });
const answers = torch.stdout.getReader();

/** PyTorch's microseconds for one call. */
async function timeTorch(name: string, bytes: number, calls: number): Promise<number> {
  torch.stdin.write(`${JSON.stringify([name, bytes, calls])}\n`);
  await torch.stdin.flush();
  const { value } = await answers.read();
  if (!value) throw new Error("PyTorch has ended. It must be installed for python3, with CUDA.");
  return Number(new TextDecoder().decode(value));
}

function time(call: () => unknown, calls: number): number {
  const start = Bun.nanoseconds();
  for (let i = 0; i < calls; i++) call();
  gpu.synchronize();
  return (Bun.nanoseconds() - start) / 1e3 / calls;
}

const print = markdownTable(["Call".padStart(20), "   Size", "bunccl, µs", "PyTorch, µs", "Ratio"]);

async function compare(name: string, bytes: number, calls: number, call: () => unknown): Promise<void> {
  const turns: number[][] = [];
  for (let turn = 0; turn <= TURNS; turn++) turns.push([time(call, calls), await timeTorch(name, bytes, calls)]);
  const [ours, theirs] = [0, 1].map((side) => median(turns.slice(1).map((turn) => turn[side]!)));
  print([name, formatBytes(bytes), ours!.toFixed(1), theirs!.toFixed(1), (theirs! / ours!).toFixed(2)]);
}

for (const bytes of COPIED) {
  using x = gpu.alloc("uint8", bytes);
  const host = new Uint8Array(bytes).fill(1);
  const calls = Math.min(500, Math.ceil((128 * MiB) / bytes));
  await compare("write", bytes, calls, () => x.write(host));
  await compare("read(out)", bytes, calls, () => x.read(host));
  if (bytes === COPIED.at(-1)) await compare("read()", bytes, calls, () => x.read());
}
for (const bytes of ALLOCATED) {
  await compare("alloc, close", bytes, 2000, () => gpu.alloc("uint8", bytes).close());
  await compare("alloc, fill, close", bytes, 2000, () => gpu.alloc("uint8", bytes).fillBytes(1).close());
}
