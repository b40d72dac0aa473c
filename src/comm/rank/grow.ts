// How newcomers get into a communicator. Its first rank claims them from the rendezvous, and all then meet out of band.
import { COLLECTIVE } from "../../core/call";
import { BuncclError, hasCode, note, usageError } from "../../core/error";
import { Procedure, type Steps } from "../../core/operation";
import { WaitClock } from "../../core/wait-clock";
import { mapPrivate, unmap } from "../../host/memory";
import { nap } from "../../host/wait";
import { assignMachines } from "../../job/bootstrap/machines";
import { KIND } from "../../job/bootstrap/oob";
import type { ControlPlane } from "../../job/control/control-plane";
import { Members } from "../../job/control/members";
import { SPARE_BYTES, SPARE_PAYLOAD_BYTES } from "../../job/control/spare-rings";
import { survivable } from "../../job/health/failure";
import { isUnanimous, voteAgainst } from "../../job/health/survivors";
import type { Job } from "../../job/job";
import { ControlQueue } from "./collectives";
import { CommContext, type Settings } from "./context";
import type { Engine } from "./engine";
import { Request } from "./request";

const LOOK_MS = 10;

/** Who is to meet, the old ranks first, and under what number. */
interface Invitation {
  readonly commId: number;
  readonly jobRanks: readonly number[];
}

/** For the ranks of a communicator. Without a `count` it does not wait, and there is no result if nobody was waiting. */
export async function grow(
  engine: Engine,
  count: number | undefined,
  timeout = engine.context.control.watchdog.timeout,
): Promise<CommContext | undefined> {
  const { job, control, settings } = engine.context;
  if (job.hasMpi || job.mpiOnDemand)
    throw new BuncclError("unavailable", "A job that can use MPI cannot grow. Start it with `bunccl run`.");
  if (settings.planner)
    throw usageError("A communicator with a topology or plans cannot grow, as newcomers have no place in them.");
  if (count !== undefined && !job.rendezvous) {
    const message = "Nobody can join this job, as it has no rendezvous. Give `bunccl run` --restarts or --rendezvous.";
    throw new BuncclError("unavailable", message);
  }
  for (const clock = new WaitClock(); ; ) {
    const isLate = clock.read() > timeout;
    const request = engine.newRequest();
    request.call.set(COLLECTIVE.grow, undefined, count ?? 0);
    request.timeout = Math.max(timeout, control.watchdog.timeout);
    const look = (): Invitation | undefined =>
      control.members.rank === 0 ? invite(job, control, count, isLate ? timeout : undefined) : undefined;
    const [invitation] = engine.meet(request, control.allGatherResults(look));
    if (!invitation && count === undefined) return undefined;
    // After a newcomer's death it tries again. After an old rank's, the next step says so.
    const context = invitation && meet(job, invitation, settings, request.timeout);
    if (context) return context;
    engine.isGrowing = true;
    await Bun.sleep(LOOK_MS);
    engine.isGrowing = false;
  }
}

/** It is given the deadline once that has `passed`. */
function invite(
  job: Job,
  control: ControlPlane,
  count: number | undefined,
  passed: number | undefined,
): Invitation | undefined {
  const { rendezvous } = job;
  if (!rendezvous) return undefined;
  const { timeout } = control.watchdog;
  rendezvous.claimNewcomers(count);
  for (const clock = new WaitClock(); !rendezvous.claimed; nap()) {
    job.invitations.collect();
    const problem = rendezvous.outage ?? (clock.read() > timeout ? "got no answer from the rendezvous" : undefined);
    if (problem) throw new BuncclError("unavailable", `grow() cannot look for newcomers: this rank ${problem}.`);
  }
  const { claimed } = rendezvous;
  if (claimed.length === 0 && passed !== undefined)
    throw new BuncclError("timeout", `grow() waited ${passed} ms for ${count} to join. The communicator still works.`);
  if (claimed.length === 0) return undefined;
  const invitation = { commId: job.newCommId(), jobRanks: [...control.members.jobRanks, ...claimed] };
  job.invitations.send(KIND.step, claimed, Buffer.from(JSON.stringify(invitation)));
  return invitation;
}

/** For a newcomer's first `init`. */
export async function awaitGrowth(job: Job, settings: Settings): Promise<CommContext> {
  const [rendezvous, { invitations }] = [job.rendezvous!, job];
  rendezvous.enlist();
  for (const clock = new WaitClock(); ; await Bun.sleep(LOOK_MS)) {
    invitations.collect();
    const { claimedBy, dismissal, outage } = rendezvous;
    const body = claimedBy === undefined ? undefined : invitations.take(KIND.step, claimedBy);
    const context = body && meet(job, JSON.parse(new TextDecoder().decode(body)), settings, settings.timeout);
    if (context) return context;
    if (body || (claimedBy !== undefined && job.exitReasonOf(claimedBy))) rendezvous.enlist();
    if (dismissal) throw notAdmitted(job.placement.isReplacement, dismissal);
    if (outage) throw new BuncclError("unavailable", `This newcomer cannot join: it ${outage}.`);
    // The job may never want a replacement, and dismisses it when it ends.
    if (!job.placement.isReplacement && clock.read() > settings.timeout)
      throw new BuncclError(
        "timeout",
        `This newcomer waited ${settings.timeout} ms for the job's ranks to call grow().`,
      );
  }
}

function notAdmitted(isReplacement: boolean | undefined, reason: string): BuncclError {
  if (!isReplacement) return new BuncclError("unavailable", `This newcomer cannot join: ${reason}.`);
  note(`A rank that was started again is not needed: ${reason}.`);
  process.exit(0);
}

/** Old ranks and newcomers all run it. Either all that live get the new communicator, or none does. */
function meet(
  job: Job,
  { commId, jobRanks }: Invitation,
  settings: Settings,
  timeout: number,
): CommContext | undefined {
  using cleanup = new DisposableStack();
  // Until they know who shares memory, each is a machine with a ring of its own.
  const address = cleanup.adopt(mapPrivate(SPARE_BYTES), (address) => unmap(address, SPARE_BYTES));
  const members = new Members(jobRanks, job.rank, (jobRank) => jobRank);
  const control = job.newControl(
    members,
    { address, bytes: SPARE_BYTES, parts: [address] },
    SPARE_PAYLOAD_BYTES,
    commId,
    timeout,
  );
  cleanup.defer(() => control.oob!.close());

  const opening = new Procedure(open(job, control, settings));
  try {
    new ControlQueue(control).run(new Request(members.size, COLLECTIVE.grow, opening));
  } catch (error) {
    voteAgainst(control, 0);
    if (hasCode(error, "peer-lost")) return undefined;
    throw error instanceof BuncclError ? survivable(error) : error;
  }
  using undo = new DisposableStack();
  const context = opening.result;
  undo.defer(() => context.close());
  undo.defer(() => context.leave());
  if (!isUnanimous(job, control, [...jobRanks.keys()], 0, timeout)) return undefined;
  undo.move();
  job.noteGrowth(jobRanks);
  return context;
}

function* open(job: Job, control: ControlPlane, settings: Settings): Steps<CommContext> {
  const { jobRanks } = control.members;
  const all = yield* control.allGatherResults(() => ({
    info: job.info!,
    machine: job.hasPlace ? job.machineOf(job.rank) : undefined,
  }));
  job.learnMachines(jobRanks, assignMachines(jobRanks, all));
  return (yield* CommContext.open(job, control, { isFirst: true }, settings, { color: 0, key: 0 }))!;
}
