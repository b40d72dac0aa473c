// Whether `report --baseline` passes a sweep that is equal to the baseline, and fails one whose calls do 20% more work.
//
//   bun bench/studies/regressions.ts [trials] [a folder to keep the sweeps in, and to go on from]
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { compareResults, loadResults } from "../../src/measure/report";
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

const print = markdownTable([
  "Trial",
  "Figures",
  "Equal: over 10%",
  "Equal: flagged",
  "Slowed: median",
  "Slowed: flagged",
]);
for (let trial = 1; trial <= trials; trial++) {
  const baseline = await sweep(`${trial}-baseline`);
  const equal = compareResults(await sweep(`${trial}-equal`), baseline);
  const BUN_OPTIONS = `--preload ${join(import.meta.dir, "extra-calls.ts")}`;
  const slowed = compareResults(await sweep(`${trial}-slowed`, { BUN_OPTIONS }), baseline);
  const over = equal.changes.filter(({ slowdown }) => slowdown > equal.threshold);
  const typical = `${median(slowed.changes.map(({ slowdown }) => slowdown)).toFixed(0)}%`;
  print(
    [trial, equal.changes.length, over.length, equal.regressions.length, typical, slowed.regressions.length].map(
      String,
    ),
  );
}
