// Tests of distributed code under `bun test`. `spawn` starts the ranks, so they need no launcher, port or variable.
//
//   bun test ./examples/moments.test.ts
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { spawn } from "bunccl";
import type { Moments } from "./moments";

// The ranks' deadline comes before the test's, so a hang fails with the names of the ranks that were waited for.
const timeout = 30_000;
setDefaultTimeout(2 * timeout);

describe.each(["processes", "threads"])("on %s", (kind) => {
  const run = (shards: number[][]): Promise<Moments[]> =>
    spawn<Moments>(new URL("./moments.ts", import.meta.url), {
      ranks: shards.length,
      threads: kind === "threads",
      data: shards,
      timeout,
    });

  test("one rank gets the moments of its values", async () => {
    expect(await run([[2, 4, 4, 4, 5, 5, 7, 9]])).toEqual([{ mean: 5, variance: 4 }]);
  });

  test("every rank gets the same from uneven shards, one of them empty", async () => {
    expect(await run([[2, 4, 4, 4, 5, 5], [], [7, 9]])).toEqual(Array(3).fill({ mean: 5, variance: 4 }));
  });

  test("a bad value fails the job, with the error of the rank that has it", async () => {
    await expect(run([[1], [Number.NaN]])).rejects.toMatchObject({ message: "A value is not finite.", rank: 1 });
  });
});
