import type { Steps } from "./operation";

export const mean = (values: readonly number[]): number => values.reduce((a, b) => a + b) / values.length;

/** Of an even number of values, it is the mean of the middle two. */
export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1]! + sorted[sorted.length >> 1]!) / 2;
}

/** The standard deviation of the logarithms, which for a small one is a part of the mean. One value has none. */
export function spreadOf(times: readonly number[]): number {
  const logs = times.map(Math.log);
  const middle = mean(logs);
  return Math.sqrt(logs.reduce((sum, log) => sum + (log - middle) ** 2, 0) / Math.max(1, logs.length - 1));
}

/** A turn is nccl-tests' 20 calls in a row, or more of short ones. Times are in microseconds. */
export const [CALLS, SHORTEST_TURN] = [20, 2000];
/** A contender that takes this many times as long as the best needs no more turns. */
const HOPELESS = 3;

/**
 * Each contender's median microseconds for a call. They take turns, in a changing order, so that all meet the same
 * machine. `time` gives the microseconds for some calls in a row. A call that is longer than a turn is timed only once.
 */
export function* takeTurns<T>(
  contenders: readonly T[],
  time: (contender: T, calls: number) => Steps<number>,
  { turns, longestTurn }: { readonly turns: number; readonly longestTurn: number },
): Steps<number[]> {
  const all: { contender: T; calls: number; times: number[] }[] = [];
  for (const contender of contenders) {
    // The first call after another's finds the caches cold.
    yield* time(contender, 1);
    const guess = (yield* time(contender, 2)) / 2;
    const calls = Math.floor(Math.min(longestTurn / guess, Math.max(CALLS, SHORTEST_TURN / guess)));
    all.push({ contender, calls, times: calls === 0 ? [guess] : [] });
  }
  for (let turn = 0; turn < turns; turn++) {
    const best = Math.min(...all.flatMap(({ times }) => times));
    for (let i = 0; i < all.length; i++) {
      const { contender, calls, times } = all[(turn + i) % all.length]!;
      if (calls === 0 || (turn > 1 && Math.min(...times) > HOPELESS * best)) continue;
      yield* time(contender, 1);
      times.push((yield* time(contender, calls)) / calls);
    }
  }
  return all.map(({ times }) => median(times));
}
