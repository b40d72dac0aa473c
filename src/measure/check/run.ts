// The body of `bunccl check`: every path in turn, each in a process of its own.
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { BuncclError, show, usageError } from "../../core/error";
import { printable } from "../../topology/describe";
import { fileFor } from "../bench/options";
import { loadResults } from "../results/load";
import type { LoadedRun } from "../results/loaded";
import { CommandRunner } from "../sweep/runner";
import { examineMachine, type Machine } from "./machine";
import { type Path, pathsOn } from "./paths";
import { describeSummary, renderSummary, summarize } from "./summary";
import { judge, type PathVerdict } from "./verdict";

export interface CheckOptions {
  readonly devices?: readonly number[];
  /** Names of paths, or parts of them between slashes and hyphens. */
  readonly only?: readonly string[];
  readonly quick?: boolean;
  /** Seconds for each path. */
  readonly timeout?: number;
}

/** 1,023 bytes hold an odd number of elements of any type. */
const EFFORTS = {
  quick: {
    flags: "-b 1023 -e 1M -f 1024 -d float,int8 -n 2 --warmup_ms 0",
    sizes: "1 KiB and 1 MiB. With --quick they are rough",
    deadline: 120,
  },
  full: { flags: "-b 1023 -e 64M -f 16 -d float,bfloat16,int8,int64 -n 10", sizes: "1 KiB and 64 MiB", deadline: 900 },
} as const;

/** The longest that one wait may take. It ends most hangs before the path's deadline does, and says who was awaited. */
const MAX_WAIT_SECONDS = 120;

/**
 * nccl-tests' settings would split or move the ranks. The others make a process believe that it is a rank already, as
 * they do in a shell from `srun --pty`.
 */
const NOT_PASSED_ON = /^(NCCL_TESTS_.*|RANK|WORLD_SIZE|SLURM_PROCID|PMIX?_(RANK|SIZE|PORT|FD|NAMESPACE))$/;

export interface PreparedCheck {
  readonly machine: Machine;
  readonly paths: readonly Path[];
  readonly options: CheckOptions;
}

/** Throws if there is nothing to check, and writes nothing. */
export function prepareCheck(options: CheckOptions): PreparedCheck {
  const machine = examineMachine(options.devices);
  const all = pathsOn(machine, options.quick ?? false);
  const isNamed = ({ name }: Path, word: string): boolean => name === word || name.split(/[/-]/).includes(word);
  const unknown = options.only?.find((word) => !all.some((path) => isNamed(path, word)));
  if (unknown !== undefined)
    throw usageError(`--only names ${show(unknown)}. The paths here are ${all.map(({ name }) => name).join(", ")}.`);
  return { machine, options, paths: all.filter((path) => options.only?.some((word) => isNamed(path, word)) ?? true) };
}

/** `command` starts bunccl. `folder` has nothing in it but the empty folder `logs`. Returns the exit status. */
export async function runCheck(check: PreparedCheck, command: readonly string[], folder: string): Promise<number> {
  const { machine, paths, options } = check;
  const effort = EFFORTS[options.quick ? "quick" : "full"];
  const deadline = options.timeout ?? effort.deadline;
  const wait = Math.min(MAX_WAIT_SECONDS, Math.ceil(deadline / 2));
  const unset = Object.keys(process.env).flatMap((name) => (NOT_PASSED_ON.test(name) ? [[name, undefined]] : []));
  using runner = new CommandRunner();

  const perform = async (path: Path): Promise<PathVerdict> => {
    const { patterns, processes, flags, objection } = path;
    if (objection) return { path, outcome: "skipped", why: objection, runs: [] };
    const stem = path.name.replace("/", "-");
    const [results, log] = [join(folder, `${stem}.json`), join(folder, "logs", `${stem}.log`)];
    const tool = patterns.length > 0 ? `bench ${patterns} ${effort.flags} -T ${wait}` : "doctor --verbose";
    const start = processes ? ["run", "-n", String(processes), "bunccl", "check", "training"] : tool.split(" ");
    const args = [...start, ...flags.split(" ")];
    const settings = Object.entries(path.env ?? {}).map((pair) => pair.join("="));
    writeFileSync(log, `# ${[...settings, "bunccl", ...args].join(" ")}\n`);
    const env = { ...Object.fromEntries(unset), BUNCCL_TIMEOUT: String(1000 * wait), ...path.env };
    const ending = await runner.run([...command, ...args, ...(processes ? [] : ["-J", results])], log, {
      env,
      deadline,
    });
    const files = patterns.length > 1 ? patterns.map((pattern) => fileFor(results, pattern)) : [results];
    return judge(path, (await Promise.all(files.map(readRuns))).flat(), ending);
  };

  const verdicts: PathVerdict[] = [];
  for (const [i, path] of paths.entries()) {
    process.stderr.write(`[${i + 1}/${paths.length}] ${path.name}: `);
    const start = performance.now();
    const verdict = await perform(path);
    if (runner.isInterrupted) {
      process.stderr.write(`interrupted. The results so far are in ${printable(folder)}.\n`);
      return 130;
    }
    process.stderr.write(`${verdict.outcome}, ${((performance.now() - start) / 1000).toFixed(1)} s\n`);
    verdicts.push(verdict);
  }

  const summary = summarize(verdicts, machine, effort.sizes);
  console.log(describeSummary(summary));
  const report = join(folder, "report.html");
  writeFileSync(report, await renderSummary(summary));
  console.log(printable(`The report is ${report}. Each path's command and output are in ${join(folder, "logs")}.`));
  return Number(!summary.passed);
}

/** A file that is missing or cut short has no runs, which fails its path. */
async function readRuns(file: string): Promise<LoadedRun[]> {
  try {
    return existsSync(file) ? await loadResults(file) : [];
  } catch (error) {
    if (error instanceof BuncclError) return [];
    throw error;
  }
}
