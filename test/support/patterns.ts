// Runs in a script of its own: every pattern over one subject, at lengths that are empty, odd and long.
import assert from "node:assert/strict";
import { measure, objectionTo } from "../../src/measure";
import { PATTERNS } from "../../src/measure/timing/patterns";

/** Returns the patterns that the subject has an objection to. */
export function sweepPatterns(
  subject,
  { counts = [0, 5, 70_001], effort = {}, only = Object.keys(PATTERNS), kinds } = {},
) {
  const root = subject.backend.size - 1;
  return only.filter((pattern) => {
    if (objectionTo(subject, { pattern, dtype: "int32", count: 0, root }, effort)) return true;
    for (const [i, count] of counts.entries()) {
      for (const kind of kinds ?? [{ dtype: "int32", op: i % 2 ? "max" : "sum" }]) {
        const testCase = { pattern, count, root, ...kind };
        const { outOfPlace, inPlace } = measure(subject, testCase, { iterations: 2, warmups: 0, ...effort });
        assert.deepEqual([outOfPlace.wrong, inPlace.wrong ?? 0], [0, 0], JSON.stringify(testCase));
        assert(outOfPlace.microseconds > 0);
      }
    }
    return false;
  });
}
