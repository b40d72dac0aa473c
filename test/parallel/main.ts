// Both tiers of the suite, in parallel processes. `--help` lists its flags.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join, resolve } from "node:path";
import { program } from "commander";
import { count } from "../support/flags";
import { newFolder, ROOT } from "../support/processes";
import { bunTest, findShards, WITHOUT_GPU } from "./shards";

const TIMINGS = join(import.meta.dir, "timings.json");

program
  .description("Runs every test in parallel processes, longest first, and prints the failures last.")
  .argument("[paths...]", "only these files or folders, as for `bun test`")
  // Most tests start several ranks, and ranks that wait for each other spin.
  .option(
    "--on-cpu <n>",
    "how many processes at a time without a real GPU",
    count,
    Math.ceil(availableParallelism() / 2),
  )
  .option("--on-gpu <n>", "how many at a time with one", count, Math.min(8, Math.ceil(availableParallelism() / 2)))
  .option("--update-timings", "save how long each file took, for the order and the sharding of later runs")
  .parse();
const { onCpu, onGpu, updateTimings } = program.opts();

const folder = newFolder();
// With one cache, each kernel is compiled once.
process.env.BUNCCL_CACHE ??= join(folder, "cache");
Object.assign(process.env, { TMPDIR: folder, BUNCCL_TEST_FULL: "1" });
process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
const interruption = new AbortController();
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => interruption.abort());

const now = () => performance.now() / 1000;
const timings = JSON.parse(readFileSync(TIMINGS, "utf8"));
const shards = await findShards(program.args, timings);
const failures = [];
const totals = { pass: 0, skip: 0, fail: 0, "not run": 0 };
const measured = {};

async function runShard({ key, file, kind, title, names }) {
  const start = now();
  const { tests, status, output } = await bunTest([resolve(ROOT, file)], `^(${names.map(RegExp.escape).join("|")})$`, {
    env: kind === "cpu" ? WITHOUT_GPU : {},
    signal: interruption.signal,
  });
  const seconds = now() - start;
  measured[key] = (measured[key] ?? 0) + seconds;
  const own = tests.filter(({ name }) => names.includes(name));
  const missing = names.filter((name) => !own.some((test) => test.name === name));
  for (const test of own) totals[test.status]++;
  totals["not run"] += missing.length;
  const hasFailed = status !== 0 || missing.length > 0;
  if (hasFailed)
    failures.push([`${title}, status ${status}:`, output, ...missing.map((name) => `(no result) ${name}`)].join("\n"));
  console.log(`${now().toFixed(0).padStart(4)} s  ${hasFailed ? "FAIL" : "ok  "}  ${title} (${seconds.toFixed(1)} s)`);
}

async function runAll(kind, width) {
  const waiting = shards.filter((shard) => shard.kind === kind);
  const work = async () => {
    while (waiting.length > 0 && !interruption.signal.aborted) await runShard(waiting.shift());
  };
  await Promise.all(Array.from({ length: width }, work));
  for (const { names } of waiting) totals["not run"] += names.length;
}

// Processes take turns on a GPU, so each one more slows all the others there. The rest keep the cores busy meanwhile.
await Promise.all([runAll("cpu", onCpu), runAll("alone", 1).then(() => runAll("gpu", onGpu))]);

if (updateTimings && !interruption.signal.aborted) {
  for (const [key, seconds] of Object.entries(measured)) timings[key] = Math.ceil(seconds);
  writeFileSync(TIMINGS, `${JSON.stringify(Object.fromEntries(Object.entries(timings).sort()), null, 2)}\n`);
}
for (const failure of failures) console.log(`\n==== ${failure}`);
const counts = Object.entries(totals).map(([status, n]) => `${n} ${status}`);
const hasPassed = failures.length + totals["not run"] === 0;
console.log(`\n${hasPassed ? "Passed" : "FAILED"} in ${now().toFixed(0)} s: ${counts.join(", ")}`);
process.exitCode = hasPassed ? 0 : 1;
