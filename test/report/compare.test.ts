import { expect, test } from "bun:test";
import { compareResults, describeComparison } from "../../src/measure/report";
import { fileOfJob, joinRepeats } from "../../src/measure/results/repeats";
import { FAILED, logOf, matrixOf, resultsOf, runOf, SIZES, SLOW } from "./fixtures";

const compare = async (now, before, options) => compareResults([await runOf(now)], [await runOf(before)], options);

test("flags what is slower by more than the threshold, worst first", async () => {
  const [now, before] = [resultsOf({ speeds: { nccl: 80, ipc: 200 } }), resultsOf({ speeds: { nccl: 100, ipc: 100 } })];
  const comparison = await compare(now, before);
  expect([comparison.passed, comparison.changes.length]).toEqual([false, 12]);
  expect(describeComparison(comparison).split("\n")).toEqual([
    "2 regressions beyond 10% in 12 figures compared.",
    "    +24.3%  run: all_reduce nccl float sum, 64 MiB, out of place: 691.1 → 858.9 µs",
    "    +24.2%  run: all_reduce nccl float sum, 64 MiB, in place: 692.1 → 859.9 µs",
  ]);
  expect((await compare(now, before, { threshold: 25 })).passed).toBe(true);
  expect((await compare(now, now, { threshold: 0 })).passed).toBe(true);
  await expect(compare(now, now, { threshold: Number.NaN })).rejects.toThrow("must be a percentage");
});

test("matches our results with a log of any age, and by bandwidth under -C", async () => {
  const old = await compare(resultsOf(), logOf({ named: false, verdict: "error", words: ["redop"] }));
  expect([old.passed, old.changes.length]).toEqual([true, 6]);
  const { regressions } = await compare(logOf({ time: "cputime", speed: 50 }), logOf());
  expect(regressions.map(({ unit }) => unit)).toEqual(Array(4).fill("GB/s"));
});

test.each([
  { pattern: "broadcast" },
  { ranks: 8 },
  { sizes: [4096] },
  { speeds: { ipc: 100 } },
  { bunccl: { sharedGpu: true } },
  { bunccl: { scale: 1000 } },
  { bunccl: { memory: "host" } },
])("a baseline that differs by %j matches nothing, which is an error", async (difference) => {
  await expect(compare(resultsOf(), resultsOf(difference))).rejects.toThrow("nothing was compared");
});

test("wrong data fails, and so does a run that stopped short", async () => {
  expect((await compare(resultsOf({ wrong: 1 }), resultsOf())).failures).toMatchObject([
    { reason: "It got wrong data." },
  ]);
  const sizes = SIZES.slice(0, 2);
  expect((await compare(resultsOf({ sizes, file: { end_time: null } }), resultsOf())).passed).toBe(false);
  expect(await compare(resultsOf({ sizes }), resultsOf())).toMatchObject({ passed: true, unmatched: { baseline: 2 } });
});

test("a run that ran out of memory fails like an interrupted one, and so does a transport that is gone", async () => {
  const stopped = resultsOf({ sizes: SIZES.slice(0, 2), file: { stopped: ["Stopping below 64 MiB."] } });
  expect((await compare(stopped, resultsOf())).failures).toMatchObject([
    { reason: expect.stringMatching(/stopped early/) },
  ]);
  expect(await compare(resultsOf(), resultsOf({ speeds: { nccl: 100, ipc: 100 } }))).toMatchObject({
    passed: false,
    failures: [{ reason: "The baseline has all_reduce over ipc (4 GPU ranks), and no run does." }],
  });
});

test("a sweep's runs meet their namesakes or their settings, and others the median", async () => {
  const run = (name, nccl, ...env) => runOf(resultsOf({ speeds: { nccl }, file: { env } }), name);
  const baseline = await Promise.all([
    run("old/a.json", 10, "A=1"),
    run("old/b.json", 50, "A=2"),
    run("old/c.json", 100),
  ]);
  const runs = await Promise.all([run("new/a.json.0", 10), run("new/x.json", 100), run("new/y.json", 50, "A=3")]);
  const { changes } = compareResults(runs, baseline);
  expect(changes.map(({ slowdown }) => slowdown)).toEqual(Array(18).fill(0));
});

/** A sweep's run, whose jobs take these multiples of the usual time. */
async function repeated(factors, change = {}, barriers = []) {
  const jobs = factors.map((factor, i) => {
    const results = resultsOf({ speeds: { nccl: 100 / factor }, delay: 20 * factor, ...(i === 1 && change) });
    for (const row of results.results) row.out_of_place.barrier = row.in_place.barrier = barriers[i];
    return runOf(results, fileOfJob("r", i + 1));
  });
  return joinRepeats(await Promise.all(jobs));
}

test("a regression is beyond the spread between jobs", async () => {
  const times = (factors, by) => factors.map((factor) => factor * by);
  const against = async (factors, by) => compareResults(await repeated(times(factors, by)), await repeated(factors));
  const [steady, noisy] = [
    [1, 1.02, 0.98, 1.01, 0.99],
    [1, 1.3, 0.8, 1.2, 0.9],
  ];
  expect((await against(steady, 1.2)).regressions).toHaveLength(6);
  expect((await against(steady, 1.08)).passed).toBe(true);
  expect(describeComparison(await against(noisy, 1.2))).toMatch(/^No regression.* noise explains 6 more above 10%/);
  expect((await against(noisy, 3)).regressions).toHaveLength(6);
});

test("a run is judged as a whole too, by the spread of its whole jobs", async () => {
  const factors = [1, 1.3, 0.8, 1.2, 0.9];
  // With a step, each figure has its slow turn in another job. With none, a slow job is slow throughout.
  const sweep = async (step, speeds) => {
    const jobs = factors.map((_, job) => {
      const results = resultsOf({ speeds: { nccl: 100, ipc: 100 } });
      const timings = results.results.flatMap((row) => [row.out_of_place, row.in_place].map((each) => [row, each]));
      for (const [i, [{ transport }, timing]] of timings.entries())
        timing.time *= factors[(job + i * step) % 5] * speeds[transport];
      return runOf(results, fileOfJob("r", job + 1));
    });
    return joinRepeats(await Promise.all(jobs));
  };
  const flagged = async (step, nccl, ipc) =>
    compareResults(await sweep(step, { nccl, ipc }), await sweep(step, { nccl: 1, ipc: 1 })).regressions;
  expect(await flagged(1, 1.2, 1.2)).toMatchObject([{ slowdown: 20, what: expect.stringContaining("run's 12 times") }]);
  expect([await flagged(0, 1.2, 1.2), await flagged(1, 1.2, 1), await flagged(1, 1.08, 1.08)]).toEqual([[], [], []]);
});

test("jobs are held against those whose ranks were placed alike, and other cores excuse only so much", async () => {
  const placed = (barriers, by = 1) =>
    repeated(
      barriers.map((barrier) => barrier * by),
      {},
      barriers,
    );
  const against = async (now, before, by) => compareResults(await placed(now, by), await placed(before));
  expect((await against([3, 3, 3, 3, 1], [1, 1, 1, 1, 1])).passed).toBe(true);
  expect((await against([3, 3, 3, 3, 3], [1, 1, 1, 1, 3])).passed).toBe(true);
  expect((await against([1, 1, 1, 3, 3], [3, 3, 3, 3, 3], 1.2)).regressions).toHaveLength(6);
  const [near, far] = [
    [0.1, 0.1],
    [0.3, 0.3],
  ];
  expect(describeComparison(await against(far, near))).toMatch(/^No regression.*For 6, .*only a large change/);
  expect((await against(far, near, 1.5)).passed).toBe(true);
  expect((await against(far, near, 6)).regressions).toHaveLength(6);
  expect(describeComparison(await against([3, 3], [1, 1]))).toMatch(/^6 regressions.*a barrier's time differs/s);
});

test("memory that has become slower excuses as much as a plain copy shows, and no more", async () => {
  const run = (factor, copy) => {
    const results = resultsOf({ speeds: { nccl: 100 / factor }, delay: 20 * factor });
    for (const row of results.results) row.out_of_place.copy = row.in_place.copy = copy;
    return runOf(results);
  };
  const passes = async (factor, copy) => compareResults([await run(factor, copy)], [await run(1, 10)]).passed;
  const cases = [passes(1.3, 13), passes(1.3, 10), passes(2, 20), passes(1.3, undefined), passes(1.05, 5)];
  expect(await Promise.all(cases)).toEqual([true, false, false, false, true]);
});

test("a sweep's jobs become one run, but for one that went wrong", async () => {
  const [joined, wrong] = await repeated([3, 1, 1, 2], { wrong: 1 });
  expect(joined.rows[0].outOfPlace).toMatchObject({
    time: 40.02,
    jobs: [60.03, 20.01, 40.02].map((time) => ({ time })),
  });
  expect([joined.name, wrong.name, wrong.wrongData]).toEqual(["r.json", "r.job2.json", true]);
  expect(joinRepeats([joined, { ...joined, name: "r.json.0" }])).toHaveLength(2);
});

test("single jobs are judged by their samples' spread, with a warning", async () => {
  const sampled = (speed, spread) => {
    const file = resultsOf({ speeds: { nccl: speed } });
    for (const row of file.results) row.out_of_place.spread = row.in_place.spread = spread;
    return file;
  };
  expect(describeComparison(await compare(sampled(80, 0.01), sampled(100, 0.01)))).toMatch(/^2 regressions.*one job/s);
  expect((await compare(sampled(80, 0.1), sampled(100, 0.01))).passed).toBe(true);
});

test("pairs are compared too", async () => {
  const labels = ["GPU 0", "GPU 1", "GPU 2"];
  const { regressions, failures } = await compare(matrixOf(labels, { "0,2": SLOW, "1,0": FAILED }), matrixOf(labels));
  expect(regressions).toMatchObject([{ what: "GPU 0 → GPU 2", before: 24, after: 11 }]);
  expect(failures.map(({ reason }) => reason)).toEqual(["GPU 1 → GPU 0: the pair failed, and worked in the baseline."]);
});
