import type { Communicator } from "../../comm/rank/communicator";
import { BuncclError } from "../../core/error";
import { KiB, MiB } from "../../core/size";
import type { MemoryKind } from "../backends/own";
import { timing, warmUp } from "../timing/measure";
import { communicatorSubject, type Subject } from "../timing/subjects";
import type { Reading } from "./links";

const [SHORTEST, LONGEST] = [256 * KiB, 64 * MiB];
/** A message that takes this long has left a link's burst and its latency behind. */
const LONG_ENOUGH_MICROSECONDS = 40_000;

/** Sends from the first rank of each pair to the second, while all others wait. Every rank calls it, and gets the same. */
export function probeRankPairs(
  comm: Communicator,
  memory: MemoryKind,
  pairs: readonly (readonly [number, number])[],
  deadline: number,
): Reading[] {
  const readings: Reading[] = [];
  for (const both of Map.groupBy(pairs.keys(), (i) => pairs[i]!.toSorted().join()).values()) {
    const ends = pairs[both[0]!]!;
    // A communicator of their own can fail, and leave the job working.
    const pair = comm.split(ends.includes(comm.rank) ? 0 : null, ends.indexOf(comm.rank));
    let found: Reading[] | undefined;
    try {
      using _ = pair;
      if (pair) pair.context.control.watchdog.timeout = deadline;
      if (pair) found = both.map((i) => readPair(communicatorSubject(pair, memory), ends.indexOf(pairs[i]![0])));
    } catch (error) {
      if (!(error instanceof BuncclError)) throw error;
      // The rest of a timeout's message is advice for a script.
      const message = error.code === "timeout" ? error.message.replace(/(?<=\.) .*/s, "") : error.message;
      found = both.map(() => ({ error: message, isUntried: error.code === "unavailable" }));
    }
    for (const [i, reading] of comm.broadcastValue(found, { root: ends[0] }).entries()) readings[both[i]!] = reading;
  }
  return readings;
}

function readPair(subject: Subject, root: number): Reading {
  const kind = { dtype: "uint8", root } as const;
  warmUp(subject, { ...kind, pattern: "pingpong" }, 30);
  const { samples } = timing(
    subject,
    { ...kind, pattern: "pingpong", count: 8 },
    { iterations: 9, calls: 10, samples: true },
    false,
  );
  const send = (count: number, iterations: number, checks: number): ReturnType<typeof timing> =>
    timing(
      subject,
      { ...kind, pattern: "one_to_many", count },
      { iterations, checks, warmups: 0, samples: checks > 0 },
      false,
    );
  let count = SHORTEST;
  while (count < LONGEST && 4 * send(count, 1, 0).microseconds < LONG_ENOUGH_MICROSECONDS) count *= 4;
  count = Math.min(LONGEST, 4 * count);
  const { microseconds, wrong, samples: long } = send(count, 1, 1);
  if (wrong) return { error: `${wrong} of ${count} bytes arrived wrong.` };
  return { bandwidth: count / Math.min(microseconds, ...long!) / 1e3, latency: Math.min(...samples!) };
}
