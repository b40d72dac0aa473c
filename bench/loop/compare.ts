// The user's loop: a fresh job of each library goes through all patterns and sizes, with its launcher's defaults.
//
// A rank's program takes FILE EFFORT SIZES PATTERNS. For each pattern and size it makes five passes of "rewrite the input,
// call", with a barrier only between passes. It writes a line to FILE.RANK for each: the number of wrong elements in the
// last result, and then each pass's microseconds per call.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { formatBytes } from "../../src/core/size";
import { cpuMask, cpusIn } from "../../src/host/cpus";
import type { Entry } from "../compare/contender";
import { CLI } from "../compare/entries";
import type { Mpi } from "../compare/mpis";
import { geometricMean, markdownTable, median, skip } from "../support";

const BLOCKING = "all_reduce broadcast reduce all_gather reduce_scatter alltoall gather scatter sendrecv".split(" ");
/** The last three are all-reduces of int32. */
const MORE = ["scan", "exclusive_scan", "and", "or", "xor"];
export const PATTERNS = ["", "async_"].flatMap((form) => [...BLOCKING, ...MORE].map((name) => form + name));
export const DEFAULT_PATTERNS = [...BLOCKING, "async_all_reduce"];

/** A pass has 2 + effort / (4096 + block × ranks / 2) calls. */
export const EFFORTS = { cold: 2e7, warm: 2e8 };
const DEADLINE_MS = 600_000;

export interface Course {
  readonly title: string;
  readonly ranks: number;
  readonly effort: number;
  readonly patterns: readonly string[];
  /** Of one block, in bytes. */
  readonly sizes: readonly number[];
  /** How many jobs each library runs. They take turns. */
  readonly rounds: number;
}

export interface Library extends Pick<Entry, "name" | "role"> {
  readonly command: readonly string[];
  /** It follows the common arguments. */
  readonly last?: string;
}

export function libraries(ranks: number, mpis: readonly Mpi[]): Library[] {
  const command = [process.execPath, CLI, "run", "-n", `${ranks}`, join(import.meta.dir, "rank.ts")];
  const peers = mpis.flatMap((mpi): Library[] => {
    if (ranks > cpusIn(cpuMask()).length) return skip(mpi.name, "there are more ranks than CPUs");
    const program = mpi.build(join(import.meta.dir, "rank.c"));
    return program ? [{ name: mpi.name, role: "peer", command: [...mpi.launcher(ranks), program] }] : [];
  });
  return [
    { name: "bunccl", role: "bunccl", command },
    { name: "bunccl alloc", role: "bunccl", command, last: "shared" },
    ...peers,
  ];
}

/** Prints every library's time at each point, and the fastest peer's time over ours. */
export function compare(all: readonly Library[], folder: string, course: Course): void {
  const runs = all.map((): number[][] => []);
  for (let round = 0; round < course.rounds; round++) {
    for (const turn of all.keys()) {
      const i = (round + turn) % all.length;
      runs[i]!.push(timeJob(all[i]!, folder, course));
    }
  }
  const points = course.patterns.flatMap((pattern) => course.sizes.map((bytes) => ({ pattern, bytes })));
  const times = runs.map((jobs) => points.map((_, p) => median(jobs.map((job) => job[p]!))));
  const peers = times.filter((_, i) => all[i]!.role === "peer");
  const ours = peers.length > 0 ? [...all.keys()].filter((i) => all[i]!.role === "bunccl") : [];
  const ratios = ours.map((i) => times[i]!.map((time, p) => Math.min(...peers.map((peer) => peer[p]!)) / time));

  console.log(`\n${course.title}\n`);
  const headings = [...all.map(({ name }) => `${name}, µs`), ...ours.map((i) => `best peer ÷ ${all[i]!.name}`)];
  const print = markdownTable(["Pattern".padStart(20), "Block".padStart(9), ...headings]);
  for (const [p, { pattern, bytes }] of points.entries()) {
    const cells = times.map((each) => String(Number(each[p]!.toPrecision(3))));
    print([pattern, formatBytes(bytes), ...cells, ...ratios.map((each) => each[p]!.toFixed(2))]);
  }
  const summarize = (label: string, span: string, of: (ratios: number[]) => number): void =>
    print([label, span, ...all.map(() => ""), ...ratios.map((each) => of(each).toFixed(2))]);
  if (ours.length === 0) return;
  for (const name of course.patterns)
    summarize(name, "geo. mean", (each) => geometricMean(each.filter((_, p) => points[p]!.pattern === name)));
  if (course.sizes.some((bytes) => bytes >= 65_536))
    summarize("all, from 64 KiB", "geo. mean", (each) =>
      geometricMean(each.filter((_, p) => points[p]!.bytes >= 65_536)),
    );
  summarize("all", "geo. mean", geometricMean);
  summarize("all", "worst", (each) => Math.min(...each));
}

/** The median pass at each point. A pass lasts as long as it did on its slowest rank. */
function timeJob({ name, command, last }: Library, folder: string, course: Course): number[] {
  const file = join(folder, crypto.randomUUID());
  const cmd = [
    ...command,
    file,
    `${course.effort}`,
    course.sizes.join(),
    course.patterns.join(),
    ...(last ? [last] : []),
  ];
  if (!Bun.spawnSync({ cmd, stdio: ["ignore", 2, 2], timeout: DEADLINE_MS }).success)
    throw new Error(`${name} failed.`);
  const ranks = Array.from({ length: course.ranks }, (_, rank) =>
    readFileSync(`${file}.${rank}`, "utf8")
      .trim()
      .split("\n")
      .map((line) => line.split(" ").map(Number)),
  );
  return ranks[0]!.map((line, p) => {
    const [wrong, ...passes] = line.map((_, i) => Math.max(...ranks.map((lines) => lines[p]![i]!)));
    if (wrong !== 0) throw new Error(`${name}: wrong ${course.patterns[Math.floor(p / course.sizes.length)]}`);
    return median(passes);
  });
}
