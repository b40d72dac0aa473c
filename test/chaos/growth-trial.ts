// Seeded jobs on several machines that lose ranks, shrink, restart them and grow.
//
//   bun test/chaos/growth-trial.ts JOBS [FIRST SEED]
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { runOnLoopback } from "../support/network";
import { diceOf, upTo } from "./dice";

/** Returns what went wrong, if anything. */
export async function tryGrowth(seed) {
  const dice = diceOf(seed);
  const layout = upTo(1 + dice.below(3)).map(() => 1 + dice.below(2));
  layout[0] += Math.max(0, 3 - layout.reduce((a, b) => a + b));
  const size = layout.reduce((a, b) => a + b);
  const victims = dice.shuffled(upTo(size)).slice(0, 1 + dice.below(2));
  const env = { GROWTH_TRIAL: JSON.stringify({ seed, size, victims }) };
  const before = new Set(readdirSync("/dev/shm"));
  const { stdout, stderr, status } = await runOnLoopback(layout, join(import.meta.dir, "growth-rank.ts"), {
    env,
    flags: ["--restarts", 2],
  });
  const total = ((size * (size + 1)) / 2) * (66 + 12 * seed);
  const left = readdirSync("/dev/shm").filter((name) => !before.has(name) && /ucx|bunccl/.test(name));
  const isRight = status === 0 && stdout === `${size} ${total}\n`.repeat(size) && left.length === 0;
  return isRight
    ? undefined
    : `Seed ${seed}, on ${layout} with ${victims} killed: status ${status} ${left}\n${stdout}${stderr}`;
}

if (import.meta.main) {
  const [jobs = 10, first = 1] = process.argv.slice(2).map(Number);
  let failures = 0;
  for (const seed of upTo(jobs)) {
    const problem = await tryGrowth(first + seed);
    if (problem) console.log(++failures, problem);
  }
  console.log(`${jobs} jobs, ${failures} failed`);
  process.exitCode = Number(failures > 0);
}
