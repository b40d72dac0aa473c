import type { Stopwatch } from "./stopwatch";

/** A turn is nccl-tests' 20 calls in a row, or more of short ones, or fewer of very long ones. Times are in µs. */
const [CALLS, SHORTEST_TURN, LONGEST_TURN] = [20, 2000, 100_000];
/** One that takes this many times as long as the best needs no more turns. */
const HOPELESS = 3;

/**
 * Each one's median microseconds for a call. They take turns, in a changing order, so that all meet the same machine.
 * Every process gets the same.
 */
export function takeTurns(stopwatches: readonly Stopwatch[], turns: number): number[] {
  const runners = stopwatches.map((stopwatch) => {
    const guess = stopwatch.time(2)[0] / 2;
    const calls = Math.ceil(Math.min(LONGEST_TURN / guess, Math.max(CALLS, SHORTEST_TURN / guess)));
    return { stopwatch, calls, times: [] as number[] };
  });
  for (let turn = 0; turn < turns; turn++) {
    const best = Math.min(...runners.flatMap(({ times }) => times));
    for (let i = 0; i < runners.length; i++) {
      const { stopwatch, calls, times } = runners[(turn + i) % runners.length]!;
      if (turn > 1 && Math.min(...times) > HOPELESS * best) continue;
      // The first call after another's finds the caches cold.
      stopwatch.time(1);
      times.push(stopwatch.time(calls)[0] / calls);
    }
  }
  return runners.map(({ times }) => times.sort((a, b) => a - b)[(times.length - 1) >> 1]!);
}
