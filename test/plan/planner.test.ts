import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { formatSchedule, loadTopology, Planner, scheduleTrees, scratchBytes, verify } from "bunccl/plan";
import * as fc from "fast-check";
import { full } from "../support/needs";
import { runsRight } from "./interpreter";
import { meshes, topologyOf } from "./meshes";

setDefaultTimeout(120_000);

const COLLECTIVES = ["broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"];
const LINK = 25;
const upTo = (count) => [...Array(count).keys()];
const dgx1 = await Planner.open("dgx1-v100");
const nvlinkOnly = await Planner.open({
  ...dgx1.topology,
  links: dgx1.topology.links.filter(({ kind }) => kind === "nvlink"),
});

/** The rate that a plan's trees really allow, from their edges alone. */
function rateOf({ trees, collective }, { links }) {
  const loads = new Map();
  for (const { share, edges } of trees) {
    for (const edge of edges) {
      for (const arc of collective === "all_reduce" ? [edge, edge.toReversed()] : [edge])
        loads.set(`${arc}`, (loads.get(`${arc}`) ?? 0) + share);
    }
  }
  const capacities = new Map(
    links.flatMap(({ a, b, bandwidth }) => [`${a},${b}`, `${b},${a}`].map((arc) => [arc, bandwidth])),
  );
  return Math.min(...Array.from(loads, ([arc, load]) => capacities.get(arc) / load));
}

function expectOptimal(planner, collective, options, rate) {
  const plan = planner.plan(collective, options);
  verify(plan.schedule);
  expect(plan.trees.reduce((sum, { share }) => sum + share, 0)).toBeCloseTo(1, 9);
  expect([plan.rate, plan.bound, rateOf(plan, planner.topology)]).toEqual(Array(3).fill(expect.closeTo(rate, 4)));
  return plan;
}

describe("on the DGX-1", () => {
  // In links: broadcast, all-gather and all-reduce, each without helpers and with all of them.
  test.each([
    ["01", [1, 6], [2, 12], [1, 6]],
    ["03", [2, 6], [4, 12], [2, 6]],
    ["05", [0, 6], [0, 12], [0, 6]],
    ["012", [2, 6], [3, 9], [2, 5]],
    ["0123", [4, 6], [16 / 3, 8], [3, 13 / 3]],
    ["0145", [2, 6], [4, 8], [2, 14 / 3]],
    ["2367", [2, 6], [4, 8], [2, 5]],
    ["01234", [2, 6], [5 / 2, 15 / 2], [2, 15 / 4]],
    ["012345", [3, 6], [18 / 5, 36 / 5], [5 / 2, 15 / 4]],
    ["0123456", [4, 6], [14 / 3, 7], [3, 11 / 3]],
    ["01234567", [6, 6], [48 / 7, 48 / 7], [24 / 7, 24 / 7]],
  ])("members %s reach the known optima", (digits, broadcast, gather, reduce) => {
    const members = Array.from(digits, Number);
    for (const [c, optima] of [broadcast, broadcast, gather, gather, reduce].entries()) {
      for (const [h, helpers] of ["none", "rest"].entries()) {
        if (optima[h] > 0) expectOptimal(dgx1, COLLECTIVES[c], { members, helpers }, optima[h] * LINK);
        else expect(() => nvlinkOnly.plan(COLLECTIVES[c], { members })).toThrow("GPU 5 cannot be reached from GPU 0");
      }
    }
  });

  full.test("all 1,016 relayed broadcasts reach six links, with six trees at most", () => {
    const sets = upTo(256).map((bits) => upTo(8).filter((gpu) => bits & (1 << gpu)));
    const cases = sets
      .filter(({ length }) => length > 1)
      .flatMap((members) => members.map((root) => ({ members, root, helpers: "rest" })));
    expect(cases).toHaveLength(1016);
    for (const options of cases)
      expect(expectOptimal(dgx1, "broadcast", options, 6 * LINK).trees.length).toBeLessThanOrEqual(6);
  });

  test("with only GPUs 0 to 3, pairs reach four links, and 2 and 3 five", () => {
    for (const members of [
      [0, 1],
      [0, 2],
      [0, 3],
      [1, 2],
      [1, 3],
      [2, 3],
    ]) {
      const helpers = upTo(4).filter((gpu) => !members.includes(gpu));
      for (const collective of ["broadcast", "all_reduce"])
        expectOptimal(dgx1, collective, { members, helpers }, (members[0] === 2 ? 5 : 4) * LINK);
    }
  });

  test("members with no NVLink between them use PCIe, and --links all adds it", () => {
    expect(dgx1.plan("broadcast", { members: [0, 5] })).toMatchObject({ links: "all", rate: 16 });
    expectOptimal(dgx1, "broadcast", { members: [0, 2], links: "all" }, LINK + 16);
  });

  test("the number of paths and chunks grows with the size", () => {
    for (const collective of COLLECTIVES) {
      const plans = [0, 1024, 2 ** 20, 2 ** 25, 2 ** 30].map((bytes) =>
        dgx1.plan(collective, { members: [0, 1], helpers: "rest", bytes }),
      );
      for (const small of plans.slice(0, 2))
        expect(small).toMatchObject({ depth: 1, chunks: 1, schedule: { units: 1 } });
      expect(plans[1].trees.flatMap(({ edges }) => edges.flat()).filter((id) => id > "gpu1")).toEqual([]);
      expect(plans.map(({ rate }) => rate)).toEqual(plans.map(({ rate }) => rate).sort((a, b) => a - b));
      expect(plans[3].rate).toBe(plans[3].bound);
      expect(plans[4].chunks).toBeGreaterThan(plans[2].chunks);
    }
  });

  test("costly messages take no rate from 1 GiB on, but for an all-reduce among many", async () => {
    const planner = await Planner.open("dgx1-v100", { message: 100_000 });
    for (const collective of COLLECTIVES) {
      const options = { members: [0, 1], helpers: "rest" };
      const { rate, bound } = planner.plan(collective, options);
      expect(rate).toBe(bound);
      expect(planner.plan(collective, { ...options, bytes: 2 ** 29 }).rate).toBeLessThan(bound);
    }
    expect(planner.plan("all_reduce").rate).toBeLessThan((24 / 7) * LINK - 1);
  });

  test("no rank holds more than 32 MiB of scratch, however large the message", () => {
    for (const bytes of [2 ** 25, 2 ** 30, 2 ** 40]) {
      const { schedule, chunks } = dgx1.plan("all_reduce", { members: [0, 1, 4], helpers: "rest", bytes });
      expect(scratchBytes(schedule, { count: bytes / 4, elementBytes: 4, chunks })).toBeWithin(1, 2 ** 25 + 1);
    }
  });

  test("rings get what NCCL's would", () => {
    expect(dgx1.rings("broadcast")).toEqual({ rate: 6 * LINK, exact: true, links: "fast" });
    expect(dgx1.rings("all_reduce", { members: upTo(4) }).rate).toBeCloseTo((8 / 3) * LINK, 4);
    expect(dgx1.rings("all_gather", { members: [0, 1], helpers: "rest" }).rate).toBe(2 * LINK);
    // GPU 4 has NVLinks to one of these only.
    expect(nvlinkOnly.rings("broadcast", { members: upTo(5) }).rate).toBe(0);
    expect(dgx1.rings("broadcast", { members: upTo(5) }).links).toBe("all");
  });

  test("another planner makes the same schedule", async () => {
    const options = { members: [0, 1, 2, 3, 4], helpers: "rest" };
    expect(formatSchedule((await Planner.open("dgx1-v100")).plan("all_reduce", options).schedule)).toBe(
      formatSchedule(dgx1.plan("all_reduce", options).schedule),
    );
  });
});

describe("a switch is a shared capacity", () => {
  test("on an NVSwitch board", async () => {
    const planner = await Planner.open("hgx-h100");
    expectOptimal(planner, "broadcast", {}, 450);
    expect(expectOptimal(planner, "all_gather", {}, (450 * 8) / 7).depth).toBe(1);
    expectOptimal(planner, "all_reduce", {}, (450 * 8) / 14);
    expectOptimal(planner, "all_reduce", { members: upTo(4), helpers: "rest" }, 450);
    const pair = expectOptimal(planner, "broadcast", { members: [0, 1], helpers: "rest" }, 450);
    expect(pair.trees).toEqual([
      {
        share: 1,
        root: "gpu0",
        edges: [
          ["gpu0", "switch0"],
          ["switch0", "gpu1"],
        ],
      },
    ]);
  });

  test("between machines", async () => {
    const planner = await Planner.open("4xdgx-a100");
    expect(expectOptimal(planner, "all_gather", {}, 800 / 3)).toMatchObject({ depth: 2, trees: { length: 32 } });
    expectOptimal(planner, "all_reduce", {}, 400 / 3);
    expect(planner.rings("all_gather")).toMatchObject({ rate: expect.closeTo((200 * 32) / 31, 4), exact: false });
  });

  test("two boards with a NIC for each GPU match ForestColl's optimum", async () => {
    const links = upTo(16).flatMap((gpu) => [
      [gpu, 16 + (gpu >> 3), 300],
      [gpu, 18, 25],
    ]);
    expectOptimal(await Planner.open(topologyOf(16, links, 3)), "all_gather", {}, 1040 / 3);
  });
});

/** The cut bound by its definition: over every set that leaves out a member. */
function boundOf({ nodes, links }, members, senders) {
  const bit = new Map(nodes.map(({ id }, i) => [id, 1 << i]));
  let best = Number.POSITIVE_INFINITY;
  for (let set = 1; set < 2 ** nodes.length; set++) {
    if (members.every((gpu) => set & (1 << gpu))) continue;
    const leaving = links.reduce(
      (sum, { a, b, bandwidth }) => sum + (!(set & bit.get(a)) !== !(set & bit.get(b)) ? bandwidth : 0),
      0,
    );
    best = Math.min(best, (leaving * senders.length) / senders.filter((gpu) => set & (1 << gpu)).length);
  }
  return best;
}

describe("on random meshes", () => {
  test("plans meet the cut bound, and every candidate passes the verifier", async () => {
    const property = fc.asyncProperty(meshes(10), async ({ topology, members }) => {
      const planner = await Planner.open(topology);
      const [options, pair] = [{ members, helpers: "rest" }, members.slice(0, 2)];
      const [one, all] = [boundOf(topology, members, [members[0]]), boundOf(topology, members, members)];
      for (const [c, bound] of [one, one, all, all].entries()) expectOptimal(planner, COLLECTIVES[c], options, bound);
      expectOptimal(planner, "all_reduce", { members: pair, helpers: "rest" }, boundOf(topology, pair, [pair[0]]));
      const { rate, bound } = planner.plan("all_reduce", options);
      expectOptimal(planner, "all_reduce", options, bound);
      expect(rate).toBeWithin(all / 2 - 1e-5, one + 1e-5);
      for (const collective of COLLECTIVES) {
        for (const { schedule } of planner.candidates(collective, options)) verify(schedule);
        expect(planner.rings(collective, options).rate).toBeLessThan(planner.plan(collective, options).bound + 1e-5);
      }
    });
    await fc.assert(property, { seed: 4, numRuns: 60, unbiased: true, endOnFailure: true });
  });

  test("schedules give the right numbers at any length, in any order, in place or not", async () => {
    const call = fc.record({
      count: fc.nat(90),
      chunks: fc.integer({ min: 1, max: 6 }),
      seed: fc.integer(),
      inPlace: fc.boolean(),
    });
    const property = fc.asyncProperty(
      meshes(5),
      fc.constantFrom(...COLLECTIVES),
      call,
      async ({ topology, members }, collective, options) => {
        const { schedule } = (await Planner.open(topology)).plan(collective, {
          members,
          helpers: "rest",
          root: members.at(-1),
        });
        expect(runsRight(schedule, options)).toBe(true);
      },
    );
    await fc.assert(property, { seed: 4, numRuns: 100, unbiased: true, endOnFailure: true });
  });
});

describe("a request that cannot be planned says why", () => {
  test.each([
    [{ members: [0, 8] }, "There is no GPU 8 for the members: this topology has GPUs 0-7"],
    [{ members: [0, 1], helpers: [9] }, "There is no GPU 9 for the helpers"],
    [{ members: [0, 1], helpers: [1, 2] }, "GPU 1 is both a member and a helper"],
    [{ members: [0, 1, 0] }, "GPU 0 is listed twice"],
    [{ members: [0, 1], root: 2 }, "The root, GPU 2, is not a member"],
    [{ members: [3] }, "needs two members"],
    [{ bytes: -1 }, "bytes must be a whole number"],
    [{ helper: [2] }, 'has no option "helper"'],
  ])("%j", (options, message) => expect(() => dgx1.plan("broadcast", options)).toThrow(message));

  test("too many GPUs", async () => {
    const planner = await Planner.open(await loadTopology("128xdgx-a100"));
    expect(() => planner.plan("all_gather")).toThrow("512 GPUs at most, but this has 1024");
    expect(planner.plan("broadcast", { members: [0, 1] }).rate).toBe(300);
  });
});

describe("hand-picked trees", () => {
  const path = (...gpus) => ({
    share: 1,
    root: `gpu${gpus[0]}`,
    edges: gpus.slice(1).map((to, i) => [`gpu${gpus[i]}`, `gpu${to}`]),
  });
  const group = { members: [0, 1], helpers: [2, 3] };

  test.each(["broadcast", "reduce", "all_reduce"])("run a %s", (collective) => {
    const schedule = scheduleTrees(collective, group, [path(0, 1), path(0, 2, 1), { ...path(0, 3, 2, 1), share: 2 }]);
    verify(schedule);
    expect([schedule.units, runsRight(schedule, { count: 61, chunks: 5, seed: 1 })]).toEqual([4, true]);
  });

  test.each([
    [[path(0, 2)], "does not reach the member gpu1"],
    [[path(0, 5, 1)], '"gpu5", which is neither a member nor a helper'],
    [[path(0, 1, 2)], "ends at the helper gpu2"],
    [[path(0, 2, 0, 1)], "does not extend its tree"],
    [[path(1, 0)], "needs trees from its root"],
    [[{ ...path(0, 1), share: 0 }], "share must be above 0"],
  ])("are checked: %#", (trees, message) => expect(() => scheduleTrees("broadcast", group, trees)).toThrow(message));
});
