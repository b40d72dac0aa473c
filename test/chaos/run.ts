// Many jobs, several at a time.
import { upTo } from "./dice";
import { FAULTS } from "./fault";
import { jobOf } from "./job";
import { runJob } from "./launch";
import { watchMachine } from "./leftovers";

const OUTPUT_LINES = 25;

/**
 * Runs a job for each seed, and starts none after `seconds`. With `gpus`, as `onGpus` gives it, they are GPU jobs.
 * `onFailure` hears of each failure as it happens.
 */
export async function runChaos({ seeds, parallel, transport, fault, gpus, isReal, seconds = Infinity, onFailure }) {
  const start = performance.now();
  const elapsed = () => (performance.now() - start) / 1000;
  const on = !gpus ? "host" : isReal ? "gpu" : "double";
  const leftOnMachine = await watchMachine(gpus?.(1), isReal);
  const [waiting, faults, failures] = [[...seeds], [], []];
  const fail = (text) => {
    failures.push(text);
    onFailure?.(text);
  };

  const work = async () => {
    while (waiting.length > 0 && elapsed() < seconds) {
      const job = jobOf(waiting.shift(), { onGpu: Boolean(gpus), transport, fault });
      const { complaints, output } = await runJob(job, { gpus, isReal });
      faults.push(job.fault?.kind ?? "none");
      if (complaints.length > 0) fail(describeFailure(job, { on, transport, fault }, complaints, output));
    }
  };
  await Promise.all(upTo(parallel).map(work));
  for (const leftover of await leftOnMachine()) fail(`After all jobs, ${leftover}`);

  const counts = ["none", ...FAULTS].map((kind) => `${faults.filter((each) => each === kind).length} ${kind}`);
  const summary = `${faults.length} ${on} jobs in ${Math.round(elapsed())} s (${counts.join(", ")}): ${failures.length} failed`;
  return { summary, failures, unstarted: waiting.length };
}

function describeFailure({ seed, size, transport, fault, steps }, wanted, complaints, output) {
  const flags = Object.entries(wanted).flatMap(([name, value]) => (value ? `--${name} ${value}` : []));
  const cause = fault ? `${JSON.stringify(fault)} in ${steps[fault.step].kind}` : "no fault";
  return [
    `Seed ${seed} failed: ${size} ranks over ${transport}, ${cause}`,
    ...complaints,
    ...output
      .split("\n")
      .filter(Boolean)
      .slice(0, OUTPUT_LINES)
      .map((line) => `| ${line}`),
    `Repeat it with: bun test/chaos/main.ts --jobs 1 --seed ${seed} ${flags.join(" ")}`,
  ].join("\n  ");
}
