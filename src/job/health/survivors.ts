// Who is left of a communicator, whose own steps may no longer work. All ranks get the same answers here, because a
// rank's end is heard of only after all that it said.

import { WaitClock } from "../../core/wait-clock";
import { nap } from "../../host/wait";
import { KIND } from "../bootstrap/oob";
import type { ControlPlane } from "../control/control-plane";
import type { Job } from "../job";
import { heedSignalsInCall, idleHooks, progressAll } from "../progress";
import { timeoutError } from "./failure";

/** In each attempt a rank votes that it wants to take part, and then that it has connected. */
const wants = (attempt: number): number => 2 * attempt;
const hasConnected = (attempt: number): number => 2 * attempt + 1;

/** The members that take part in an attempt. One may have died since. */
export function findSurvivors(job: Job, control: ControlPlane, attempt: number, timeout: number): number[] {
  const votes = poll(job, control, [...control.members.jobRanks.keys()], [wants(attempt)], timeout);
  return [...votes.keys()].sort((a, b) => a - b);
}

/**
 * For a rank that has connected: whether the attempt stands. A death in its last step can reach only some, and they
 * then want another. Without this, the two camps would each go on as a whole job.
 */
export function isUnanimous(
  job: Job,
  control: ControlPlane,
  survivors: readonly number[],
  attempt: number,
  timeout: number,
): boolean {
  const votes = poll(job, control, survivors, [hasConnected(attempt), wants(attempt + 1)], timeout);
  return votes.values().every((vote) => vote === hasConnected(attempt));
}

/** For a rank that has failed to connect, and does not wait for the others' votes. */
export function voteAgainst(control: ControlPlane, attempt: number): void {
  cast(control, wants(attempt + 1));
}

function cast({ oob, ring, members: { jobRanks, rank } }: ControlPlane, vote: number): void {
  if (oob) oob.send(KIND.vote, jobRanks.toSpliced(rank, 1), Uint8Array.of(vote));
  else ring.shared.vote(vote);
}

/** Casts the first choice, and blocks until each voter has cast any or has gone. Returns the first that each has cast. */
function poll(
  job: Job,
  control: ControlPlane,
  voters: readonly number[],
  choices: readonly number[],
  timeout: number,
): Map<number, number> {
  const { oob, watchdog } = control;
  const { shared } = control.ring;
  const { rank, jobRanks } = control.members;
  const open = new Set(voters.filter((voter) => voter !== rank));
  const votes = new Map([[rank, choices[0]!]]);
  cast(control, choices[0]!);

  for (const clock = new WaitClock(); ; nap()) {
    oob?.collect();
    for (const other of open) {
      const jobRank = jobRanks[other]!;
      // Between machines, only news that comes in one order with the votes counts.
      const exitReason = oob
        ? (oob.transport.exitReasonOf(jobRank) ?? oob.transport.outage)
        : job.exitReasonOf(jobRank);
      const hasGone = watchdog.hasClosed(other) || exitReason;
      const vote = choices.find((choice) =>
        oob ? (oob.votes.get(jobRank) ?? 0) & (1 << choice) : shared.hasVoted(other, choice),
      );
      if (vote !== undefined) votes.set(other, vote);
      if (vote !== undefined || hasGone) open.delete(other);
    }
    if (open.size === 0) return votes;
    // A voter may need this rank's asynchronous calls to move before it can come.
    progressAll();
    for (const hook of idleHooks) hook();
    heedSignalsInCall();
    const waited = clock.read();
    watchdog.mention([...open], { describe: () => "shrink()", slack: 0 }, waited, timeout);
    if (waited > timeout) {
      const late = Array.from(open, (other) => watchdog.nameOf(other));
      const hint = "Every rank that lives must call it, or close the communicator. ";
      throw timeoutError(late, timeout, "shrink()", hint);
    }
  }
}
