// Composed programs with no job running.
import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { Draft, loadSchedule, loadTopology, planComposed, Span } from "bunccl/plan";
import { compose, randomProgram } from "../support/composed";
import { full } from "../support/needs";
import { CLI, expectFailure, expectSuccess, newFolder, run } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

const cluster = await loadTopology("5xdgx-a100");
const spans = (length) => ["input", "output", "other"].map((name) => new Span(name, length));
const standard = (size, name, options, shape, length = 2 ** 26) =>
  planComposed(new Draft(size).add(name, ...spans(length).slice(0, 2), options), cluster, shape);

full.test("random programs in random shapes pass the verifier", () => {
  const seen = { phases: 0, inPlace: 0, steps: 0 };
  for (let seed = 0; seed < 600; seed++) {
    const size = [1, 2, 4, 6, 8, 12, 16, 36][seed % 8];
    const program = randomProgram(seed, size);
    const { schedule } = planComposed(compose(new Draft(size), program, spans(program.length)), cluster, program.shape);
    seen.phases += Number(schedule.phases.length > 1);
    seen.inPlace += Number(schedule.inPlace);
    seen.steps += schedule.phases[0]?.steps.length ?? 0;
  }
  expect(Math.min(...Object.values(seen))).toBeGreaterThan(0);
});

test("a fence is pipelined through, and each level carries what it must", () => {
  const shape = { hierarchy: [2, 4, 2], transports: ["mpi", "ipc", "ipc"], stripes: 1, ring: 1, pipeline: 4 };
  const { schedule, levels } = standard(16, "all_reduce", {}, shape, 1600);
  expect([schedule.phases.length, schedule.inPlace]).toEqual([1, true]);
  expect(levels.map(({ bytes }) => bytes / 6400)).toEqual([2, 12, 16]);
  expect(schedule.phases[0].steps.filter(({ transport }) => transport === "mpi").length).toBe(32);
});

full.test("what is left out is chosen so that all NICs are busy", () => {
  const broadcast = standard(32, "broadcast");
  expect(broadcast).toMatchObject({ hierarchy: [4, 8], stripes: 8, ring: 4 });
  expect(2 ** 28 / broadcast.microseconds / 1000).toBeGreaterThan(0.6 * 200);
  expect(standard(32, "all_reduce")).toMatchObject({ stripes: 1 });
});

test("scratch falls with the depth of the pipeline", () => {
  const [shallow, deep] = [4, 64].map((pipeline) => standard(16, "all_reduce", {}, { pipeline }).scratch);
  expect(deep).toBeLessThan(shallow / 15);
});

full.test("a shape that cannot be cut is not chosen, and many fences cost no more each than a few", () => {
  const [x, y] = spans(106_253);
  const shifted = new Draft(12).multicast(x.subarray(0, 100_003), x.subarray(6250), { from: 0, to: "all" });
  expect(planComposed(shifted, cluster, { hierarchy: [2, 6] }).stripes).toBe(1);
  const [few, many] = [8, 3000].map((fences) => {
    const draft = new Draft(4);
    for (let i = 0; i < fences; i++) draft.reduce(y, y, { from: "all", to: i % 4 }).fence();
    return planComposed(draft, cluster, { pipeline: 4 }).scratch;
  });
  expect(many).toBe(few);
});

test("a program that cannot work is refused, with the cause", () => {
  const [a, b] = spans(1000);
  const plan = (add, shape) => () => planComposed(add(new Draft(4)), cluster, shape);
  const copy = (draft) => draft.multicast(a, b, { from: 0, to: "all" });
  for (const [action, message] of [
    [plan(copy, { hierarchy: [2, 3] }), /2×3 is for 6 ranks, but there are 4/],
    [plan(copy, { stripes: 3 }), /stripes is 3, which does not divide/],
    [plan(copy, { ring: 8 }), /ring is 8, which does not divide/],
    [plan(copy, { hierarchy: [2, 2], transports: ["mpi"] }), /2 levels, but transports lists 1/],
    [
      plan((d) => copy(d).multicast(a.subarray(0, 5), b.subarray(998), { from: 1, to: 2 })),
      /length 5, and the target 2/,
    ],
    [
      plan((d) => copy(d).reduce(a.subarray(0, 5), b.subarray(10, 15), { from: "all", to: 2 })),
      /call 1 .* call 2 .* elements 10 to 14 of output on rank 2/,
    ],
    [plan((d) => d.multicast(a.subarray(1), a.subarray(0, 999), { from: 0, to: "all" })), /a little shifted/],
    [plan((d) => d.multicast(a, b, { from: "all", to: 1 })), /from "all" is out of range/],
    [plan((d) => d.reduce(a, b, { from: [1, 1], to: 0 })), /rank 1 twice/],
    [plan((d) => d.reduce(a, b, { from: "others", to: "all" })), /only if the other side is one rank/],
    [plan((d) => d.reduce(a, b, { from: "all", to: 0, op: "mean" })), /Unknown operator/],
    [plan((d) => d.add("gather", a, b)), /must have length 4000/],
    [plan(copy, { stripes: -2 }), /stripes must be a whole number/],
    [plan(copy, { stripe: 2 }), /no option "stripe"/],
    [plan(copy, { gpus: [0, 1, 8, 9], hierarchy: [2, 2], transports: ["ipc", "ipc"] }), /only within one machine/],
    [() => new Span("input", -5), /0 or more/],
  ])
    assertFails(action, "usage", message);
});

full.test("bunccl plan shows, simulates and saves a composed collective", async () => {
  const file = join(newFolder(), "schedule.json");
  const plan = (flags) => run([...CLI, "plan", ...flags.split(" ")]);
  expect(expectSuccess(await plan(`alltoall --topology 2xa100-mesh --save ${file}`))).toMatch(
    /hierarchy +2×4.*simulated.*Busiest/s,
  );
  expect((await loadSchedule(file)).goal.epochs[0].length).toBe(64);
  const large = JSON.parse(
    expectSuccess(await plan("broadcast --hierarchy 128x8 --stripes 8 --ring 128 --pipeline 16 --json")),
  );
  expect(large).toMatchObject({ version: 1, ring: 128, levels: [{ messages: 8 * 127 }, {}] });
  expectFailure(await plan("broadcast --topology dgx1-v100 --hierarchy 3x3"), 1, /for 9 ranks/);
});
