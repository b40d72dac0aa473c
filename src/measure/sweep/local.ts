// Runs a sweep here, one run at a time.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { attempt } from "../../core/error";
import { printable, showCount } from "../../topology/describe";
import { EXIT_STATUS, UNSUITED } from "../bench/options";
import type { ResultsFoot } from "../results/format";
import { fileOfJob } from "../results/repeats";
import { CommandRunner } from "./runner";
import { type CheckedRun, memoryOf, objectionToRun } from "./suitability";

type Outcome = "done" | "done earlier" | "skipped" | "failed";

export interface SweepSettings {
  /** What starts bunccl. */
  readonly command: readonly string[];
  /** Where results go. */
  readonly folder: string;
  /** How many jobs each run has. */
  readonly repeats: number;
}

/** Jobs that have finished in the folder are left as they are. Returns the exit status. */
export async function runSweep(
  runs: readonly CheckedRun[],
  { command, folder, repeats }: SweepSettings,
): Promise<number> {
  const outcomes = new Map<CheckedRun, Outcome>();
  using runner = new CommandRunner();

  const perform = async (run: CheckedRun, job: number): Promise<[Outcome, string]> => {
    const { name, layout, env, args } = run;
    const file = fileOfJob(name, job);
    if (hasPassed(folder, file)) return ["done earlier", ""];
    // A launcher may start other ranks than the layout says.
    const objection = layout.launcher ? undefined : objectionToRun(run, memoryOf(run));
    if (objection) return ["skipped", objection];
    if (layout.nodes > 1 && !layout.launcher)
      return ["skipped", `It needs ${layout.nodes} machines. Give its layout a launcher, or use --slurm.`];
    const log = join(folder, `${name}.log`);
    const ranks = layout.launcher ? [] : ["--ranks", String(layout.ranks), "--processes"];
    const cmd = [...(layout.launcher ?? []), ...command, "bench", ...args, ...ranks, "-J", join(folder, file)];
    if (!Bun.which(cmd[0]!)) return ["failed", `There is no program ${cmd[0]}.`];
    const { status, said, seconds } = await runner.run(cmd, log, { env });
    const stop = /# (Stopping below .*)/.exec(said)?.[1];
    if (status === 0) return ["done", `${seconds.toFixed(1)} s${stop ? `. ${stop}` : ""}`];
    const why = /bunccl bench: (.*)/.exec(said)?.[1] ?? `Its status was ${status}.`;
    // The same status also means a missing library, or a lack of memory or disk.
    return status === EXIT_STATUS.unavailable && why.includes(UNSUITED)
      ? ["skipped", why]
      : ["failed", `${why} See ${log}.`];
  };

  // A machine's speed drifts, so each run's jobs are spread over the whole sweep.
  for (let job = 1; job <= repeats; job++) {
    for (const [i, run] of runs.entries()) {
      if (outcomes.get(run)?.startsWith("done") === false) continue;
      const round = repeats > 1 ? `Round ${job} of ${repeats} ` : "";
      process.stderr.write(`${round}[${i + 1}/${runs.length}] ${printable(run.title)}: `);
      const [outcome, detail] = await perform(run, job);
      if (runner.isInterrupted) {
        console.error("interrupted. The same command goes on from here.");
        return 130;
      }
      console.error(printable([outcome, detail].filter(Boolean).join(". ")));
      if (job === 1 || outcome !== "done earlier") outcomes.set(run, outcome);
    }
  }
  const counts = Map.groupBy(outcomes.values(), (outcome) => outcome);
  const summary = Array.from(counts, ([outcome, { length }]) => `${length} ${outcome}`).join(", ");
  console.log(
    printable(`${showCount(runs.length, "run")}: ${summary}. The results are in ${folder}; bunccl report draws them.`),
  );
  return Number(counts.has("failed") || counts.get("skipped")?.length === runs.length);
}

/** An interrupted run's file stays, and the next try's name gets a number. */
function hasPassed(folder: string, name: string): boolean {
  const passes = (file: string): boolean => {
    const foot: ResultsFoot = JSON.parse(readFileSync(join(folder, file), "utf8"));
    return foot.end_time !== null && foot.out_of_bounds.okay === "true" && foot.average_bus_bandwidth.okay !== "false";
  };
  return readdirSync(folder).some((file) => file.replace(/\.\d+$/, "") === name && attempt(() => passes(file)));
}
