// Runs a sweep here, one run at a time.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { attempt } from "../../core/error";
import { printable, showCount } from "../../topology/describe";
import { EXIT_STATUS, UNSUITED } from "../bench/options";
import type { ResultsFoot } from "../results/format";
import type { SweepRun } from "./file";
import { CommandRunner } from "./runner";

type Outcome = "done" | "done earlier" | "skipped" | "failed";

/** `command` starts bunccl. Runs that have finished in `folder` are left as they are. Returns the exit status. */
export async function runSweep(runs: readonly SweepRun[], command: readonly string[], folder: string): Promise<number> {
  const counts = new Map<Outcome, number>();
  using runner = new CommandRunner();

  const perform = async ({ name, layout, env, args }: SweepRun): Promise<[Outcome, string]> => {
    if (hasPassed(folder, name)) return ["done earlier", ""];
    if (layout.nodes > 1 && !layout.launcher)
      return ["skipped", `It needs ${layout.nodes} machines. Give its layout a launcher, or use --slurm.`];
    const log = join(folder, `${name}.log`);
    const ranks = layout.launcher ? [] : ["--ranks", String(layout.ranks), "--processes"];
    const cmd = [
      ...(layout.launcher ?? []),
      ...command,
      "bench",
      ...args,
      ...ranks,
      "-J",
      join(folder, `${name}.json`),
    ];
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

  for (const [i, run] of runs.entries()) {
    process.stderr.write(`[${i + 1}/${runs.length}] ${printable(run.title)}: `);
    const [outcome, detail] = await perform(run);
    if (runner.isInterrupted) {
      console.error("interrupted. The same command goes on from here.");
      return 130;
    }
    console.error(printable([outcome, detail].filter(Boolean).join(". ")));
    counts.set(outcome, (counts.get(outcome) ?? 0) + 1);
  }
  const summary = Array.from(counts, ([outcome, count]) => `${count} ${outcome}`).join(", ");
  console.log(
    printable(`${showCount(runs.length, "run")}: ${summary}. The results are in ${folder}; bunccl report draws them.`),
  );
  return Number(counts.has("failed") || counts.get("skipped") === runs.length);
}

/** An interrupted run's file stays, and the next try's name gets a number. */
function hasPassed(folder: string, name: string): boolean {
  const passes = (file: string): boolean => {
    const foot: ResultsFoot = JSON.parse(readFileSync(join(folder, file), "utf8"));
    return foot.end_time !== null && foot.out_of_bounds.okay === "true" && foot.average_bus_bandwidth.okay !== "false";
  };
  return readdirSync(folder).some(
    (file) => file.replace(/\.\d+$/, "") === `${name}.json` && attempt(() => passes(file)),
  );
}
