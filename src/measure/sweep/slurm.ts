// A sweep as job scripts.
import { join } from "node:path";
import { infoOf } from "../../core/transports";
import type { Sweep, SweepRun } from "./file";

export const SCRIPT_START = "#!/bin/bash\n# Written by bunccl sweep.\n";

/** One word for the shell, whatever it holds. */
const quoted = (word: string): string => (/^[\w.,/:=@+-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);
/** sbatch reads its directives itself. It knows quotes and backslashes, and expands nothing. */
const directive = (name: string, value: string | number | true): string => {
  const text = String(value);
  if (value === true) return `#SBATCH --${name}`;
  return `#SBATCH --${name}=${/^[\w.,/:=@+%-]+$/.test(text) ? text : `"${text.replace(/["\\]/g, "\\$&")}"`}`;
};

/** The text of each script, by its name. `command` starts bunccl, and results go to `folder`. */
export function slurmScripts({ runs, slurm }: Sweep, command: readonly string[], folder: string): Map<string, string> {
  const scriptOf = ({ name, layout: { nodes, ranks, on }, transport, env, args }: SweepRun): string => {
    const usesGpus = (on ?? infoOf(transport)?.memory[0]) !== "host";
    const options = {
      "job-name": name,
      nodes,
      "ntasks-per-node": ranks,
      ...(usesGpus &&
        !Object.keys(slurm.options ?? {}).some((option) => /^(gpus|gres)/.test(option)) && { "gpus-per-node": ranks }),
      // In this one, a % starts a pattern.
      output: join(folder, `${name}.log`).replaceAll("%", "%%"),
      "open-mode": "append",
      ...slurm.options,
    };
    const words = ["srun", ...(slurm.srun ?? []), ...command, "bench", ...args, "-J", join(folder, `${name}.json`)];
    const lines = [
      ...Object.entries(options).map(([option, value]) => directive(option, value)),
      "set -e",
      ...(slurm.setup ?? []),
      ...Object.entries(env).map(([variable, value]) => `export ${variable}=${quoted(value)}`),
      words.map(quoted).join(" "),
    ];
    return `${SCRIPT_START}${lines.join("\n")}\n`;
  };
  const submit = runs.map(({ name }) => `sbatch "$(dirname "$0")"/${name}.sbatch\n`);
  return new Map([
    ...runs.map((run) => [`${run.name}.sbatch`, scriptOf(run)] as const),
    ["submit.sh", `${SCRIPT_START}set -e\n${submit.join("")}`],
  ]);
}
