// The short form of the chaos run. main.ts is the long one.
import { expect, setDefaultTimeout, test } from "bun:test";
import { onGpus } from "../support/needs";
import { upTo } from "./dice";
import { FAULTS } from "./fault";
import { jobOf, TRANSPORTS } from "./job";
import { runChaos } from "./run";

setDefaultTimeout(180_000);

/** The first seed whose job is like that, so that these few jobs keep their variety when the generator changes. */
const seedWhere = (settings, isWanted) => upTo(1000).find((seed) => seed > 0 && isWanted(jobOf(seed, settings)));

test("random jobs on host arrays end as promised, with every kind of fault", async () => {
  const faulty = FAULTS.map((kind) => seedWhere({}, ({ fault }) => fault?.kind === kind));
  const seeds = new Set([...faulty, ...upTo(16).map((i) => i + 1)]);
  expect((await runChaos({ seeds, parallel: 3 })).failures).toEqual([]);
});

onGpus("random jobs", (gpus, isReal) => {
  test("end as promised over every transport", async () => {
    const seeds = TRANSPORTS.gpu.flatMap((name) =>
      ["kill", "mismatch"].map((kind) =>
        seedWhere(
          { onGpu: true },
          ({ transport, size, fault }) => transport === name && size <= 3 && fault?.kind === kind && fault.step > 2,
        ),
      ),
    );
    expect((await runChaos({ seeds, parallel: 2, gpus, isReal })).failures).toEqual([]);
  });
});
