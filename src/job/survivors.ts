// Who is left of a communicator, whose own steps may no longer work.
import { nap } from "../host/wait";
import type { Control } from "./control";
import { timeoutError } from "./failure";
import type { Job } from "./job";
import { KIND } from "./mail";

/**
 * Blocks until every member has asked for this attempt or has gone, and returns those that asked. All get the same list,
 * because a rank's end is heard of only after all that it said. So it may hold a rank that has died since.
 */
export function findSurvivors(
  job: Job,
  { members, mailbox, watch, board: { commons } }: Control,
  attempt: number,
): number[] {
  const { rank, jobRanks } = members;
  const open = new Set(jobRanks.keys()).difference(new Set([rank]));
  const survivors = [rank];
  if (mailbox)
    mailbox.send(
      KIND.shrinks,
      Array.from(open, (other) => jobRanks[other]!),
    );
  else commons.markShrinking(attempt);

  for (const start = performance.now(); ; nap()) {
    mailbox?.collect();
    for (const other of open) {
      const hasGone =
        watch.hasClosed(other) || (mailbox ? job.agreedFateOf(jobRanks[other]!) : job.fateOf(jobRanks[other]!));
      const hasAsked = mailbox ? mailbox.take(KIND.shrinks, jobRanks[other]!) : commons.isShrinking(other, attempt);
      if (hasAsked) survivors.push(other);
      if (hasAsked || hasGone) open.delete(other);
    }
    if (open.size === 0) return survivors.sort((a, b) => a - b);
    if (performance.now() - start > watch.timeout) {
      const hint = "Every rank that lives must call it, or close the communicator. ";
      throw timeoutError(
        Array.from(open, (other) => watch.nameOf(other)),
        watch.timeout,
        "shrink()",
        hint,
      );
    }
  }
}
