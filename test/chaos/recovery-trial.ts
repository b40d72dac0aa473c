// Many recoveries, from jobs that lose one rank after another.
import { join } from "node:path";
import { finish } from "../support/processes";
import { upTo } from "./dice";
import { signalJob, startJob } from "./launch";

const SCRIPT = join(import.meta.dir, "recovery-rank.ts");
/** Ranks that stop themselves stay so for up to this long, which is time for the others to notice a death. */
const RESUME_MS = 200;
const DEADLINE_MS = 120_000;
const OUTPUT_LINES = 25;

/** Starts no job after `seconds`. With `gpus`, as `onGpus` gives it, the arrays are on a GPU that the ranks share. */
export async function runRecoveries(settings) {
  const { recoveries, ranks, seed = 1, parallel, transport, gpus, isReal, seconds = Infinity, onFailure } = settings;
  const end = performance.now() + 1000 * seconds;
  const waiting = upTo(Math.ceil(recoveries / (ranks - 2))).map((i) => ({
    seed: seed + i,
    rounds: Math.min(ranks - 2, recoveries - i * (ranks - 2)),
    transport,
    onGpu: Boolean(gpus),
    isApart: isReal && transport === "nccl",
  }));
  const result = { recovered: 0, spoiled: 0, wrong: 0, failures: [] };

  const runOne = async (job) => {
    const args = ["-n", String(job.rounds + 2), "--keep-going", SCRIPT, JSON.stringify(job)];
    const launcher = startJob(args, gpus?.(1), DEADLINE_MS);
    const timer = setInterval(() => signalJob(launcher, "SIGCONT"), RESUME_MS);
    const { stdout, stderr, status } = await finish(launcher);
    clearInterval(timer);

    const reports = (stdout.match(/^\{.*\}$/gm) ?? []).map((line) => JSON.parse(line));
    const complaints = [];
    for (const round of upTo(job.rounds)) {
      const survivors = reports.filter((report) => report.round === round);
      const wrong = survivors.reduce((sum, report) => sum + report.wrong, 0);
      if (survivors.length === job.rounds + 1 - round) result.recovered++;
      else complaints.push(`${survivors.length} ranks came through recovery ${round}`);
      if (wrong > 0) complaints.push(`${wrong} wrong elements in recovery ${round}`);
      result.spoiled += wrong > 0 ? 1 : 0;
      result.wrong += wrong;
    }
    if (status !== 0) complaints.push(`status ${status}:\n${stderr.split("\n").slice(-OUTPUT_LINES).join("\n")}`);
    if (complaints.length === 0) return;
    result.failures.push(`Seed ${job.seed} failed: ${complaints.join("; ")}`);
    onFailure?.(result.failures.at(-1));
  };
  const work = async () => {
    while (waiting.length > 0 && performance.now() < end) await runOne(waiting.shift());
  };
  await Promise.all(upTo(parallel).map(work));
  return result;
}
