// Whether `report --baseline` passes a sweep that is equal to the baseline, and fails one whose calls do 20% more work.
//
//   bun bench/studies/regressions.ts [trials] [a folder to keep the sweeps in, and to go on from]
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { compareResults, type LoadedRun, loadResults } from "../../src/measure/report";
import { CLI } from "../compare/entries";
import { markdownTable, median, scratchFolder } from "../support";

const trials = Number(process.argv[2] ?? 10);
if (!Number.isInteger(trials) || trials < 1) throw new Error("The number of trials must be a whole number above 0.");
const folder = process.argv[3] ?? scratchFolder();
const file = join(folder, "sweep.toml");
mkdirSync(folder, { recursive: true });
writeFileSync(
  file,
  `patterns = ["all_reduce", "broadcast", "all_gather", "alltoall"]
   flags = "-b 32 -e 20M -f 3"
   layouts.pair = { ranks = 2, on = "host" }`,
);

async function sweep(name: string, env = {}) {
  const cmd = [process.execPath, CLI, "sweep", file, "-o", join(folder, name)];
  const { success, stderr } = Bun.spawnSync({ cmd, env: { ...process.env, ...env } });
  if (!success) throw new Error(`The sweep failed.\n${stderr}`);
  return await loadResults(join(folder, name));
}

const BUN_OPTIONS = `--preload ${join(import.meta.dir, "extra-calls.ts")}`;
const all: Record<"baseline" | "equal" | "slowed", LoadedRun[]>[] = [];
const print = markdownTable([
  "Trial",
  "Figures",
  "Equal: flagged",
  "Slowed: flagged",
  "Slowed: placed alike",
  "Their median",
]);
for (let trial = 1; trial <= trials; trial++) {
  const [baseline, equal] = [await sweep(`${trial}-baseline`), await sweep(`${trial}-equal`)];
  const slowed = await sweep(`${trial}-slowed`, { BUN_OPTIONS });
  all.push({ baseline, equal, slowed });
  const [same, slower] = [compareResults(equal, baseline), compareResults(slowed, baseline)];
  const alike = slower.changes.filter(({ doubt }) => !doubt).map(({ slowdown }) => slowdown);
  const counts = [same.changes, same.regressions, slower.regressions, alike].map(({ length }) => length);
  print([trial, ...counts, `${median(alike).toFixed(0)}%`].map(String));
}

function printFailed(what: string, pairs: readonly (readonly [LoadedRun[], LoadedRun[]])[]): void {
  const failed = pairs.filter(([runs, baseline]) => !compareResults(runs, baseline).passed);
  console.log(`${what}: ${failed.length} of ${pairs.length} fail.`);
}
const plain = all.flatMap(({ baseline, equal }) => [baseline, equal]);
const against = (runs: LoadedRun[]) => plain.filter((other) => other !== runs).map((other) => [runs, other] as const);
printFailed("Any two equal sweeps", plain.flatMap(against));
printFailed(
  "Any slowed sweep against any other",
  all.flatMap(({ slowed }) => against(slowed)),
);
printFailed(
  "One pattern slowed, and the rest equal",
  all.flatMap(({ baseline, equal, slowed }) => slowed.map((run, i) => [equal.with(i, run), baseline] as const)),
);
