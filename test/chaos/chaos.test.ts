// The short forms of the chaos run and the recovery trial. main.ts and recoveries.ts are the long ones.
import { expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import { upTo } from "./dice";
import { FAULTS } from "./fault";
import { jobOf, TRANSPORTS } from "./job";
import { runRecoveries } from "./recovery-trial";
import { runChaos } from "./run";

setDefaultTimeout(180_000);

/** The first seeds whose jobs are like that, so that these few jobs keep their variety when the generator changes. */
function seedsWhere(count, settings, isWanted) {
  const wanted = upTo(5000)
    .values()
    .drop(1)
    .filter((seed) => isWanted(jobOf(seed, settings)));
  const seeds = wanted.take(count).toArray();
  expect(seeds).toHaveLength(count);
  return seeds;
}

async function expectPromisesKept(seeds, settings) {
  expect((await runChaos({ seeds, parallel: 3, ...settings })).failures).toEqual([]);
}

async function expectRightSums(recoveries, settings) {
  const result = await runRecoveries({ recoveries, ranks: 8, parallel: 1, ...settings });
  expect(result).toEqual({ recovered: recoveries, spoiled: 0, wrong: 0, failures: [] });
}

test("a random job goes on without a rank that is killed", () =>
  expectPromisesKept(seedsWhere(1, {}, ({ size, fault, shrinks }) => size === 3 && shrinks && fault.kind === "kill")));

full.test("random jobs on host arrays end as promised, with every kind of fault", () => {
  const faulty = FAULTS.flatMap((kind) => seedsWhere(1, {}, ({ fault }) => fault?.kind === kind));
  return expectPromisesKept(new Set([...faulty, ...upTo(16).map((i) => i + 1)]));
});

full.test("random jobs keep their refilled arrays from a rank that resumes after the timeout", () => {
  const resumesInLoop = ({ fault, steps, refills }) =>
    refills && fault.release === "SIGCONT" && steps[fault.step].rounds && steps[fault.step].memory === "alloc";
  return expectPromisesKept(seedsWhere(8, {}, resumesInLoop), { parallel: 4 });
});

full.test("random jobs finish after a suspension that outlasts their timeout", () =>
  expectPromisesKept(seedsWhere(3, {}, ({ fault }) => fault?.kind === "suspend" && fault.outlastsTimeout)),
);

full.test("survivors that refill their array before shrink() get right sums", () => expectRightSums(30));

full.onGpus("random jobs", (gpus, isReal) => {
  test("end as promised over every transport, alone on the GPU", () => {
    const seeds = TRANSPORTS.gpu.flatMap((name) =>
      ["kill", "mismatch"].flatMap((kind) =>
        seedsWhere(
          1,
          { onGpu: true },
          ({ transport, size, fault }) => transport === name && size <= 3 && fault?.kind === kind && fault.step > 2,
        ),
      ),
    );
    return expectPromisesKept(seeds, { parallel: isReal ? seeds.length : 2, gpus, isReal });
  });

  test("have survivors that refill their array before shrink(), and get right sums", () =>
    expectRightSums(isReal ? 6 : 12, { gpus, isReal }));
});
