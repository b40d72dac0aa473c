// A sweep as job scripts.
import { join } from "node:path";
import { libmpi, mpiAbi } from "../../../ffi/mpi";
import { attempt, show, usageError } from "../../core/error";
import { asksForMpi } from "../../core/transports";
import { fileOfJob } from "../results/repeats";
import type { Sweep } from "./file";
import type { SweepSettings } from "./local";
import { type CheckedRun, memoryOf, objectionToRun } from "./suitability";

export const SCRIPT_START = "#!/bin/bash\n# Written by bunccl sweep.\n";

/** One word for the shell, whatever it holds. */
const quoted = (word: string): string => (/^[\w.,/:=@+-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
/** sbatch reads its directives itself. It knows quotes and backslashes, and expands nothing. */
const directive = (name: string, value: string | number | true): string => {
  const text = String(value);
  if (value === true) return `#SBATCH --${name}`;
  if (/\p{Cc}/u.test(text)) throw usageError(`Slurm's --${name} must be one line, but would be ${show(text)}.`);
  return `#SBATCH --${name}=${/^[\w.,/:=@+%-]+$/.test(text) ? text : `"${text.replace(/["\\]/g, "\\$&")}"`}`;
};

/** The text of each script by its name, with submit.sh last, and a note on each run that could not work. */
export function slurmScripts(
  runs: readonly CheckedRun[],
  { options: own = {}, srun = [], setup = [] }: Sweep["slurm"],
  scriptFolder: string,
  { command, folder, repeats }: SweepSettings,
): { scripts: Map<string, string>; leftOut: string[] } {
  const sets = (pattern: RegExp): boolean => Object.keys(own).some((option) => pattern.test(option));
  const cluster = sets(/^clusters$/) ? undefined : askSlurm();
  const hasGpus = sets(/^(gpus|gres)/) || (cluster?.hasGpus ?? true);
  // A benchmark needs its nodes to itself, and a rank has threads beside the one that spins.
  const takesNodes = !sets(/^(cpus-per-|overcommit|oversubscribe)/);

  const scriptOf = (run: CheckedRun, on: "host" | "gpu"): string => {
    const { name, layout, env, args } = run;
    const options = {
      "job-name": name,
      nodes: layout.nodes,
      "ntasks-per-node": layout.ranks,
      ...(on === "gpu" && !sets(/^(gpus|gres)/) && { "gpus-per-node": layout.ranks }),
      // Slurm opens this before the script can make a folder. In it, a % starts a pattern.
      output: join(scriptFolder, `${name}.out`).replaceAll("%", "%%"),
      "open-mode": "append",
      ...(takesNodes && { exclusive: true as const }),
      ...own,
    };
    // The sweep's own flags come last, and win. Some versions of srun do not inherit the CPUs of a task.
    const launch = [
      "srun --kill-on-bad-exit=1",
      takesNodes && `--cpus-per-task=$((SLURM_CPUS_ON_NODE / ${layout.ranks}))`,
      sets(/^cpus-per-task$/) && '--cpus-per-task="$SLURM_CPUS_PER_TASK"',
      !srun.some((word) => word.startsWith("--mpi")) && mpiFlagFor(run, on),
      ...[...srun, ...command, "bench", ...args].map(quoted),
    ];
    const lines = [
      ...Object.entries(options).map(([option, value]) => directive(option, value)),
      "set -e",
      `mkdir -p ${quoted(folder)}`,
      ...(sets(/^output$/) ? [] : [`exec &>>${quoted(join(folder, `${name}.log`))}`]),
      ...setup,
      ...Object.entries(env).map(([variable, value]) => `export ${variable}=${quoted(value)}`),
      `for file in ${Array.from({ length: repeats }, (_, i) => fileOfJob(name, i + 1)).join(" ")}; do`,
      `  ${launch.filter(Boolean).join(" ")} -J ${quoted(folder)}/"$file"`,
      "done",
    ];
    return `${SCRIPT_START}${lines.join("\n")}\n`;
  };

  const [scripts, leftOut] = [new Map<string, string>(), [] as string[]];
  for (const run of runs) {
    const on = memoryOf(run) ?? (hasGpus ? "gpu" : "host");
    const objection =
      objectionToRun(run, on) ||
      (on === "gpu" && !hasGpus && "It needs GPUs, and sinfo lists none.") ||
      (cluster &&
        run.layout.nodes > cluster.nodes &&
        `It needs ${run.layout.nodes} nodes, and sinfo lists ${cluster.nodes}.`);
    if (objection) leftOut.push(`${run.title} is left out. ${objection}`);
    else scripts.set(`${run.name}.sbatch`, scriptOf(run, on));
  }
  const submit = Array.from(scripts.keys(), (name) => `sbatch "$(dirname "$0")"/${name} || status=1\n`);
  return { scripts: scripts.set("submit.sh", `${SCRIPT_START}status=0\n${submit.join("")}exit $status\n`), leftOut };
}

/** A Slurm without that plug-in refuses the flag, so only a run that uses MPI gets it. */
function mpiFlagFor({ transport, layout, options }: CheckedRun, on: "host" | "gpu"): string | undefined {
  const names = [transport, ...(options.transports ?? [])];
  const prefersMpi = on === "host" && layout.nodes > 1 && transport === "auto";
  if (!(names.some((name) => name === "aggregated" || asksForMpi(name)) || (prefersMpi && libmpi.isInstalled())))
    return undefined;
  return attempt(mpiAbi) === "mpich" ? "--mpi=pmi2" : "--mpi=pmix";
}

/** It is undefined where the scripts are written away from the cluster. */
function askSlurm(): { nodes: number; hasGpus: boolean } | undefined {
  const answer = attempt(() =>
    Bun.spawnSync(["sinfo", "--all", "--noheader", "--Node", "--format=%N %G"], { timeout: 10_000 }),
  );
  const lines = answer?.success ? answer.stdout.toString().match(/^.+/gm) : undefined;
  return lines ? { nodes: new Set(lines).size, hasGpus: lines.some((line) => /[ ,]gpu\b/.test(line)) } : undefined;
}
