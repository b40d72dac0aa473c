// Who is left of a communicator, whose own steps may no longer work. All ranks get the same answers here, because a
// rank's end is heard of only after all that it said.

import { WaitClock } from "../../core/wait-clock";
import { heedSignalsInWait } from "../../host/signals";
import { nap } from "../../host/wait";
import { KIND } from "../bootstrap/oob";
import type { Control } from "../control/control-plane";
import type { Job } from "../job";
import { timeoutError } from "./failure";

/** In each attempt a rank votes that it wants to take part, and then that it has connected. */
const wants = (attempt: number): number => 2 * attempt;
const hasConnected = (attempt: number): number => 2 * attempt + 1;

/** The members that take part in an attempt. One may have died since. */
export function findSurvivors(job: Job, control: Control, attempt: number): number[] {
  const votes = poll(job, control, [...control.members.jobRanks.keys()], [wants(attempt)]);
  return [...votes.keys()].sort((a, b) => a - b);
}

/**
 * For a rank that has connected: whether the attempt stands. A death in its last step can reach only some, and they
 * then want another. Without this, the two camps would each go on as a whole job.
 */
export function isUnanimous(job: Job, control: Control, survivors: readonly number[], attempt: number): boolean {
  const votes = poll(job, control, survivors, [hasConnected(attempt), wants(attempt + 1)]);
  return votes.values().every((vote) => vote === hasConnected(attempt));
}

/** Casts the first choice, and blocks until each voter has cast any or has gone. Returns the first that each has cast. */
function poll(job: Job, control: Control, voters: readonly number[], choices: readonly number[]): Map<number, number> {
  const { mailbox, watch } = control;
  const { commons } = control.board;
  const { rank, jobRanks } = control.members;
  const open = new Set(voters.filter((voter) => voter !== rank));
  const votes = new Map([[rank, choices[0]!]]);
  const others = jobRanks.filter((_, other) => other !== rank);
  if (mailbox) mailbox.send(KIND.vote, others, Uint8Array.of(choices[0]!));
  else commons.vote(choices[0]!);

  for (const clock = new WaitClock(); ; nap()) {
    mailbox?.collect();
    for (const other of open) {
      const jobRank = jobRanks[other]!;
      const hasGone = watch.hasClosed(other) || (mailbox ? job.agreedFateOf(jobRank) : job.fateOf(jobRank));
      const vote = choices.find((choice) =>
        mailbox ? (mailbox.votes.get(jobRank) ?? 0) & (1 << choice) : commons.hasVoted(other, choice),
      );
      if (vote !== undefined) votes.set(other, vote);
      if (vote !== undefined || hasGone) open.delete(other);
    }
    if (open.size === 0) return votes;
    heedSignalsInWait();
    const waited = clock.read();
    watch.mention([...open], { describe: () => "shrink()", slack: 0 }, waited);
    if (waited > watch.timeout) {
      const late = Array.from(open, (other) => watch.nameOf(other));
      const hint = "Every rank that lives must call it, or close the communicator. ";
      throw timeoutError(late, watch.timeout, "shrink()", hint);
    }
  }
}
