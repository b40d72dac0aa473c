import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { BuncclError } from "bunccl";
import { formatSchedule, loadSchedule, Pieces, Planner, parseSchedule, verify } from "bunccl/plan";
import * as fc from "fast-check";
import { interpret, randomFrom, runsRight } from "./interpreter";

setDefaultTimeout(120_000);

const planner = await Planner.open("dgx1-v100");
const originals = ["broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"].map(
  (collective) => planner.plan(collective, { members: [0, 1, 2], helpers: [3] }).schedule,
);
const allReduce = originals.at(-1);
/** Written in the first release. It must open in every later one, so never edit it. */
const composed = await loadSchedule(join(import.meta.dir, "composed-v1.json"));

/** What the verifier says of a changed copy, or "" if it passes. */
function verdict(schedule, change) {
  const mutant = JSON.parse(JSON.stringify(schedule));
  change(mutant.phases[0], mutant);
  try {
    verify(mutant);
    return "";
  } catch (error) {
    if (!(error instanceof BuncclError)) throw error;
    return error.message;
  }
}

describe("the verifier rejects", () => {
  const isReduce = ({ kind }) => kind === "reduce";
  const rankOf = (place, { slots }) => place.rank ?? slots[place.slot].rank;
  // Each change is made to every step that it applies to, in each of the five collectives.
  test.each([
    ["a lost dependency", ({ after }) => after.length > 0, (step) => step.after.pop(), /race/],
    ["a step that waits for itself", () => true, (step, _, s) => step.after.push(s), /deadlock/],
    [
      "a message in the round of what it waits for",
      (step) => !isReduce(step) && step.after.length > 0,
      (step) => step.stage--,
      /deadlock/,
    ],
    ["a contribution left out", isReduce, (step) => step.from.pop(), /lacks what rank \d's input/],
    ["a contribution taken twice", isReduce, (step) => step.from.push(step.from[0]), /takes in .* twice/],
    ["a wrong divisor", ({ completes }) => completes, (step) => step.completes++, /holds a completed reduction of 4/],
    ["no division", ({ completes }) => completes, (step) => delete step.completes, /that no step completes/],
    [
      "an early division",
      (step) => isReduce(step) && !step.completes,
      (step) => (step.completes = 2),
      /does not belong/,
    ],
    ["another operator", isReduce, (step) => (step.op = "max"), /wrong result/],
    ["a shifted range", ({ to }) => to.buffer, (step) => step.to.offset++, /malformed/],
    ["a shorter range", () => true, (step) => step.length--, /malformed|wrong result|race/],
    [
      "a result written over an input",
      ({ to }) => to.buffer,
      (step) => (step.to.buffer = "input"),
      /race|wrong result|malformed/,
    ],
    ["a buffer on a helper", ({ to }) => to.buffer, (step) => (step.to.rank = 3), /not a member/],
    [
      "a reduction across ranks",
      isReduce,
      (step, phase) => step.from.push({ rank: (rankOf(step.to, phase) + 1) % 3, buffer: "input", offset: 0 }),
      /malformed/,
    ],
    [
      "a ring too short to forward",
      ({ from }) => from.slot >= 0,
      (step, { slots }) => (slots[step.from.slot].depth = 1),
      /deadlock.*room for 1/,
    ],
  ])("%s", (_, applies, change, message) => {
    const verdicts = originals.flatMap((schedule) =>
      schedule.phases[0].steps.flatMap((step, s) =>
        applies(step) ? verdict(schedule, (phase) => change(phase.steps[s], phase, s)) : [],
      ),
    );
    expect(verdicts.length).toBeGreaterThan(2);
    for (const said of verdicts) expect(said).toMatch(message);
  });

  test("a missing step", () => {
    for (const schedule of originals) expect(verdict(schedule, ({ steps }) => steps.pop())).toMatch(/wrong result/);
  });

  test("another root", () => {
    expect(verdict(originals[0], (_, { goal }) => (goal.root = 1))).toContain(
      "should hold what rank 1's input at unit 0 held",
    );
  });

  test("an input that is overwritten after its last use", () => {
    const clobber = (_, { phases, units }) => {
      const [from, to] = ["output", "input"].map((buffer) => ({ rank: 1, buffer, offset: 0 }));
      phases.push({ slots: [], steps: [{ kind: "copy", from, to, length: units, stage: 0, after: [] }] });
    };
    expect(verdict(allReduce, clobber)).toContain(
      "rank 1's input at unit 0 should hold what rank 1's input at unit 0 held",
    );
  });

  test("ranks that add in different orders, and a race that only shows in place", () => {
    const at = (rank, buffer) => ({ rank, buffer, offset: 0 });
    const common = { length: 1, stage: 0 };
    const exchange = {
      ...allReduce,
      members: 2,
      units: 1,
      buffers: ["input", "output"].map((name) => ({ name, length: 1 })),
      phases: [
        {
          slots: [0, 1].map((rank) => ({ rank, offset: 0, length: 1, depth: 1 })),
          steps: [
            ...[0, 1].map((rank) => ({
              kind: "copy",
              from: at(1 - rank, "input"),
              to: { slot: rank },
              ...common,
              after: [],
            })),
            {
              kind: "reduce",
              from: [at(0, "input"), { slot: 0 }],
              to: at(0, "output"),
              ...common,
              after: [0, 1],
              completes: 2,
            },
            {
              kind: "reduce",
              from: [{ slot: 1 }, at(1, "input")],
              to: at(1, "output"),
              ...common,
              after: [0, 1],
              completes: 2,
            },
          ],
        },
      ],
    };
    expect(verdict(exchange, () => {})).toBe("");
    expect(verdict(exchange, ({ steps }) => steps[3].from.reverse())).toContain("another order");
    expect(verdict(exchange, ({ steps }) => steps[2].after.pop())).toMatch(/race.*only in place/);
  });

  test("a gather and a broadcast of the whole, pipelined together", () => {
    const fuse = (phase, schedule) => {
      const [from, to] = [0, 1].map((rank) => ({ rank, buffer: "output", offset: 0 }));
      schedule.phases.pop();
      phase.steps.push({ kind: "copy", from, to, length: 3, stage: 1, after: [2, 3] });
    };
    expect(verdict(composed, fuse)).toContain("overlap in part");
  });
});

test("a random mutant that passes the verifier also runs right", () => {
  const random = randomFrom(4);
  const pick = (items) => items[random(items.length)];
  const changes = [
    ({ steps }) => pick(steps).after.splice(0, 1),
    ({ steps }) => pick(steps).after.push(random(steps.length)),
    ({ steps }) => (pick(steps).stage = random(6)),
    ({ steps }) => (pick(steps).to = structuredClone(pick(steps).to)),
    ({ steps }) => Object.assign(pick([pick(steps).from].flat()), structuredClone(pick(steps).to)),
    ({ steps }) => steps.push(structuredClone(pick(steps))),
    ({ steps }) => Object.assign([pick(steps).from].flat()[0], { rank: random(3) }),
    ({ slots }) => Object.assign(pick(slots), { depth: 1 + random(2) }),
  ];
  const tally = { passed: 0, rejected: 0 };
  for (let seed = 0; seed < 1500; seed++) {
    let mutant = null;
    const said = verdict(pick(originals), (phase, schedule) => {
      for (let count = 1 + random(2); count > 0; count--) pick(changes)(phase);
      // A place is one kind or the other.
      for (const place of phase.steps.flatMap(({ from }) => from))
        if ("slot" in place) for (const key of ["rank", "buffer", "offset"]) delete place[key];
      mutant = schedule;
    });
    tally[said ? "rejected" : "passed"]++;
    if (!said) expect(runsRight(mutant, { count: 70, chunks: 4, seed, inPlace: seed % 2 === 0 })).toBe(true);
  }
  expect(Math.min(tally.passed, tally.rejected)).toBeGreaterThan(200);
});

test("pieces tile a range, and both ends of a step agree", async () => {
  const sizes = fc.record({
    count: fc.oneof(
      fc.nat(999),
      fc.maxSafeNat().map((n) => n % 2 ** 40),
    ),
    elementBytes: fc.constantFrom(1, 2, 4, 8),
    chunks: fc.integer({ min: 1, max: 9 }),
  });
  const property = fc.property(sizes, fc.constantFrom(1, 7, 2 ** 20), fc.nat(), fc.nat(), (size, units, a, b) => {
    const pieces = new Pieces({ units }, size);
    const offset = a % units;
    const length = 1 + (b % (units - offset));
    const bytes = Array.from({ length: size.chunks }, (_, chunk) => pieces.bytes(offset, length, chunk));
    expect([pieces.elementAt(0), pieces.elementAt(3 * units)]).toEqual([0, 3 * size.count]);
    expect(bytes.reduce((x, y) => x + y)).toBe(
      (pieces.elementAt(offset + length) - pieces.elementAt(offset)) * size.elementBytes,
    );
    expect([Math.min(...bytes) >= 0, Math.max(...bytes)]).toEqual([true, bytes[0]]);
    expect(bytes.map((_, chunk) => pieces.bytes(offset + 5 * units, length, chunk))).toEqual(bytes);
  });
  await fc.assert(property, { seed: 4, numRuns: 300 });
});

describe("a stored schedule", () => {
  test("comes back the same, also from Windows", async () => {
    for (const schedule of [...originals, composed]) {
      expect(await parseSchedule(`\ufeff${formatSchedule(schedule).replaceAll("\n", "\r\n")}`)).toEqual(schedule);
    }
  });

  test("of version 1 still means what it did", () => {
    const [first, second] = interpret(composed, { count: 5, chunks: 3, seed: 1 });
    const wanted = [...Array(15).keys()].map((i) => (i < 10 ? 17500 + i : 27000 + i - 5));
    expect([[...first.output], [...second.output]]).toEqual([wanted, wanted]);
  });

  test.each([
    [
      (text) => text.replace('"version":1', '"version":2,"new":1'),
      "has version 2, and this bunccl reads version 1. Upgrade",
    ],
    [(text) => text.slice(0, 900), "malformed or cut off"],
    [(text) => text.replace('"stage":0', '"stage":-1'), "stage must be a whole number"],
    [(text) => text.replace('"kind":"copy"', '"kind":"move"'), 'must be "copy" or "reduce"'],
    [(text) => text.replace('"completes":3', '"completes":2'), "wrong result"],
    [() => "null", 'must have "version": 1'],
  ])("is refused when damaged: %#", async (damage, message) => {
    await expect(parseSchedule(damage(formatSchedule(allReduce)))).rejects.toThrow(message);
  });
});
