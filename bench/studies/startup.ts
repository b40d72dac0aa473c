// What importing bunccl adds to Bun's start, and how long a small job takes from `bunccl run` to its end.
//
//   bun bench/studies/startup.ts [runs of each]
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { CLI } from "../compare/entries";
import { median, printRow, scratchFolder } from "../support";

const runs = Number(process.argv[2] ?? 31);
if (!Number.isInteger(runs) || runs < 1) throw new Error("The number of runs must be a whole number above 0.");

const project = scratchFolder();
mkdirSync(join(project, "node_modules"));
symlinkSync(join(import.meta.dir, "../.."), join(project, "node_modules/bunccl"));

/** Saves a script in the project. Each call of `time` runs it, and adds its wall time in ms to `samples`. */
function timed(name: string, source: string, ...launcher: string[]) {
  writeFileSync(join(project, name), source);
  const samples: number[] = [];
  const time = () => {
    const start = performance.now();
    const { success, stderr } = Bun.spawnSync({ cmd: [process.execPath, ...launcher, name], cwd: project });
    samples.push(performance.now() - start);
    if (!success) throw new Error(`${name} failed.\n${stderr}`);
  };
  return { samples, time };
}

const JOB = `
  import { init } from "bunccl";
  using comm = await init();
  const x = Float32Array.of(1);
  comm.allReduce(x);
  if (x[0] !== 2) throw new Error("The sum is wrong.");`;

const empty = timed("empty.ts", "export {};");
const imported = timed("import.ts", 'import "bunccl";');
const job = timed("job.ts", JOB, CLI, "run", "-n", "2");

// They take turns, so that a change in the machine's load reaches all alike. The first round only fills the caches.
for (let round = 0; round <= runs; round++) for (const { time } of [empty, imported, job]) time();
for (const { samples } of [empty, imported, job]) samples.shift();
const added = imported.samples.map((milliseconds, round) => milliseconds - empty.samples[round]!);

const WIDTHS = [32, 10];
printRow(WIDTHS, `${runs} runs`, "median, ms", "target, ms");
printRow(WIDTHS, "an empty script", median(empty.samples).toFixed(1));
printRow(WIDTHS, 'what import "bunccl" adds', median(added).toFixed(1), 30);
printRow(WIDTHS, "a job of 2 ranks, start to end", median(job.samples).toFixed(1), 200);
