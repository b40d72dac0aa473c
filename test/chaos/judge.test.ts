// A chaos run that passes means something only if its judge can fail.
import { expect, test } from "bun:test";
import { judge } from "./judge";

/** Rank 2 is killed before a barrier of all. Ranks 0 and 1 go on to one of their own. */
function killing() {
  const all = [0, 1, 2];
  const job = {
    groups: [all, [0, 1]].map((members) => ({ members, helpers: [], names: members })),
    steps: [
      { kind: "init", group: 0, ranks: all },
      { kind: "barrier", group: 0, ranks: all },
      { kind: "barrier", group: 1, ranks: [0, 1] },
    ],
    fault: { kind: "kill", rank: 2, step: 1, status: 137 },
  };
  const survivor = () => ({
    began: { step: 1 },
    failed: { step: 1, at: 20, code: "peer-lost", ranks: [2] },
    later: { errors: [{ code: "peer-lost", ranks: [2] }], milliseconds: 1 },
    ended: {},
  });
  const diaries = [survivor(), survivor(), { began: { step: 1 }, struck: { at: 10 } }];
  return { job, outcome: { diaries, status: 137, output: "" } };
}

test("the judge passes a job whose survivors name the lost rank", () => {
  const { job, outcome } = killing();
  expect(judge(job, outcome)).toEqual([]);
});

test.each([
  ["hang or crash", ({ diaries }) => delete diaries[0].ended],
  ["wrong result", ({ diaries }) => Object.assign(diaries[0], { broke: { message: "element 3" } })],
  ["wrong code or culprit", ({ diaries }) => Object.assign(diaries[0].failed, { ranks: [1] })],
  ["wrong code or culprit", ({ diaries }) => Object.assign(diaries[0].failed, { code: "timeout" })],
  ["no fault to cause it", ({ diaries }) => Object.assign(diaries[0].failed, { at: 5 })],
  ["got through step 1", ({ diaries }) => Object.assign(diaries[0].failed, { step: 2 })],
  ["a later call gave", ({ diaries }) => diaries[0].later.errors.push({ message: "no error" })],
  ["later calls took", ({ diaries }) => Object.assign(diaries[0].later, { milliseconds: 5000 })],
  ["late write: 7 bytes", ({ diaries }) => Object.assign(diaries[0], { checked: { changed: 7 } })],
  ["went on with [0,1], and not [0]", ({ diaries }) => Object.assign(diaries[0], { shrank: { survivors: [0, 1] } })],
  ["should do no harm", (_, { fault }) => Object.assign(fault, { isHarmless: true })],
  ["crash: panic", (outcome) => Object.assign(outcome, { output: "panic(main thread)" })],
  ["the launcher's status", (outcome) => Object.assign(outcome, { status: 3 })],
])("the judge complains: %s", (complaint, spoil) => {
  const { job, outcome } = killing();
  spoil(outcome, job);
  expect(judge(job, outcome)).toContainEqual(expect.stringContaining(complaint));
});
