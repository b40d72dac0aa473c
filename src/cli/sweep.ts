import { chmodSync } from "node:fs";
import { join, resolve } from "node:path";
import { Command } from "commander";
import { show, usageError } from "../core/error";
import type { SweepRun } from "../measure/sweep/file";
import { benchFlags, checkSizes } from "./bench";
import { ownCommand } from "./command";
import { runCommand } from "./support";

interface SweepFlags {
  readonly output: string;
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
    .option("--slurm <folder>", "write a job script for each run, and submit.sh, in place of running them")
    .option("--list", "only check the file, and list its runs")
    .option("--print", "only check the file, and print it")
    .action((source: string, flags: SweepFlags) => runCommand("sweep", () => sweep(source, flags)));
}

async function sweep(source: string, { output, slurm, list, print }: SweepFlags): Promise<number> {
  const { loadSweep } = await import("../measure/sweep/file");
  const { printable } = await import("../topology/describe");
  const loaded = await loadSweep(source);
  for (const run of new Map(loaded.runs.map((each) => [each.args.join(" "), each])).values()) await checkRun(run);
  if (print) console.log(loaded.text.trimEnd());
  if (list)
    for (const { title, args, env } of loaded.runs)
      console.log(
        printable(
          `${title}: ${[...Object.entries(env).map((pair) => pair.join("=")), "bunccl bench", ...args].join(" ")}`,
        ),
      );
  if (list || print) return 0;

  const { checkOutputs, makeFolder, writeOutput } = await import("./output");
  const command = ownCommand();
  makeFolder(output);
  if (slurm === undefined) return await (await import("../measure/sweep/local")).runSweep(loaded.runs, command, output);
  const { SCRIPT_START, slurmScripts } = await import("../measure/sweep/slurm");
  const scripts = Array.from(slurmScripts(loaded, command, resolve(output)), ([name, text]) => ({
    path: join(slurm, name),
    text,
  }));
  makeFolder(slurm);
  await checkOutputs(
    scripts.map(({ path }) => ({ flag: "--slurm", path, begins: new RegExp(`^${RegExp.escape(SCRIPT_START)}`) })),
  );
  for (const { path, text } of scripts) writeOutput(path, text);
  chmodSync(scripts.at(-1)!.path, 0o755);
  console.log(printable(`${scripts.at(-1)!.path} submits ${loaded.runs.length} jobs, whose results go to ${output}.`));
  return 0;
}

/** A mistake is found before the first run, and not in the queue. */
async function checkRun({ title, args }: SweepRun): Promise<void> {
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
}
