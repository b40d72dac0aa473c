import { chmodSync } from "node:fs";
import { join, resolve } from "node:path";
import { Command } from "commander";
import { show, usageError } from "../core/error";
import type { BenchOptions } from "../measure/bench/options";
import type { SweepRun } from "../measure/sweep/file";
import type { CheckedRun } from "../measure/sweep/suitability";
import { benchFlags, checkSizes } from "./bench";
import { ownCommand } from "./command";
import { integer, runCommand } from "./support";

interface SweepFlags {
  readonly output: string;
  readonly repeats: number;
  readonly slurm?: string;
  readonly list?: boolean;
  readonly print?: boolean;
}

export function addSweep(program: Command): void {
  program
    .command("sweep")
    .description("run many benchmarks from a TOML file, or write Slurm scripts for them")
    .argument("<file>", "a TOML file, or blink-gpu for Blink-GPU's matrix")
    .option("-o, --output <folder>", "where results go; the runs that have finished there are not repeated", "results")
    .option("--repeats <N>", "separate jobs for each run, from which report learns the spread", integer(1, 1000), 5)
    .option("--slurm <folder>", "write a job script for each run, and submit.sh, in place of running them")
    .option("--list", "only check the file, and list its runs")
    .option("--print", "only check the file, and print it")
    .action((source: string, flags: SweepFlags) => runCommand("sweep", () => sweep(source, flags)));
}

async function sweep(source: string, { output, repeats, slurm, list, print }: SweepFlags): Promise<number> {
  const { loadSweep } = await import("../measure/sweep/file");
  const { printable, showCount } = await import("../topology/describe");
  const loaded = await loadSweep(source);
  const optionsOf = new Map<string, BenchOptions>();
  const runs: CheckedRun[] = [];
  for (const run of loaded.runs) {
    const key = JSON.stringify(run.args);
    if (!optionsOf.has(key)) optionsOf.set(key, await checkRun(run));
    runs.push({ ...run, options: optionsOf.get(key)! });
  }
  if (print) console.log(loaded.text.trimEnd());
  if (list)
    for (const { title, args, env } of loaded.runs)
      console.log(
        printable(
          `${title}: ${[...Object.entries(env).map((pair) => pair.join("=")), "bunccl bench", ...args].join(" ")}`,
        ),
      );
  if (list || print) return 0;

  const { checkOutputs, makeFolder, printNotes, writeOutput } = await import("./output");
  const settings = { command: ownCommand(), folder: output, repeats };
  makeFolder(output);
  if (slurm === undefined) return await (await import("../measure/sweep/local")).runSweep(runs, settings);
  const { SCRIPT_START, slurmScripts } = await import("../measure/sweep/slurm");
  const written = slurmScripts(runs, loaded.slurm, resolve(slurm), { ...settings, folder: resolve(output) });
  printNotes(written.leftOut);
  const queued = runs.length - written.leftOut.length;
  if (queued === 0) throw usageError("No run of the sweep can work, so no script was written.");
  const scripts = Array.from(written.scripts, ([name, text]) => ({ path: join(slurm, name), text }));
  makeFolder(slurm);
  await checkOutputs(
    scripts.map(({ path }) => ({ flag: "--slurm", path, begins: new RegExp(`^${RegExp.escape(SCRIPT_START)}`) })),
  );
  for (const { path, text } of scripts) writeOutput(path, text);
  chmodSync(scripts.at(-1)!.path, 0o755);
  console.log(printable(`${scripts.at(-1)!.path} submits ${showCount(queued, "job")}, whose results go to ${output}.`));
  return 0;
}

/** A mistake is found before the first run, and not in the queue. */
async function checkRun({ title, args }: SweepRun): Promise<BenchOptions> {
  const { checkBenchFlags } = await import("../measure/bench/setup");
  const command = benchFlags(new Command())
    .exitOverride()
    .helpOption(false)
    .configureOutput({ writeErr: () => {} });
  try {
    command.parse(args, { from: "user" });
    checkSizes(command);
    checkBenchFlags(command.processedArgs[0], command.opts());
    if (command.getOptionValue("run_cycles") === 0) throw usageError("-N 0 never ends, so the sweep would not go on.");
  } catch (error) {
    throw usageError(`The flags of ${show(title)} are wrong: ${(error as Error).message.replace(/^error: /, "")}`);
  }
  const own = ["output_file", "ranks", "ngpus"].find((name) => command.getOptionValue(name) !== undefined);
  if (own || args.slice(2).some((word) => /^--transport(=|$)/.test(word)))
    throw usageError(`The flags of ${show(title)} have --${own ?? "transport"}, which the sweep sets itself.`);
  return command.opts();
}
