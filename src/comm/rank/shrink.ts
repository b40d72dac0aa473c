import { COLLECTIVE } from "../../core/call";
import { BuncclError, hasCode } from "../../core/error";
import { Procedure } from "../../core/operation";
import type { ControlPlane } from "../../job/control/control-plane";
import { SPARE_PAYLOAD_BYTES, SPARE_RINGS } from "../../job/control/spare-rings";
import { findSurvivors, isUnanimous } from "../../job/health/survivors";
import { retireLast } from "./ahead";
import { ControlQueue } from "./collectives";
import { CommContext, type Settings } from "./context";
import { Request } from "./request";

export type Shrinkable = Pick<CommContext, "job" | "control" | "shrinks" | "hasUcx" | "spareRing"> &
  Partial<Pick<CommContext, "retireGpu">>;

/** Connects the ranks that are left. They meet on a spare step ring, and take the next if another dies meanwhile. */
export function shrink(old: Shrinkable, settings: Settings, timeout = old.control.watchdog.timeout): CommContext {
  const { job, control } = old;
  if (job.hasMpi || job.mpiOnDemand?.hasStarted)
    throw new BuncclError(
      "unavailable",
      "MPI cannot go on without a rank, and its launcher ends the job. To shrink, use `bunccl run --keep-going`.",
    );
  control.watchdog.noticeDeaths("shrink()");
  old.retireGpu?.();
  retireLast();
  for (let lost: unknown; ; ) {
    if (old.shrinks === SPARE_RINGS)
      throw new BuncclError(
        "unavailable",
        `A communicator has ${SPARE_RINGS} tries at shrinking, and this one has used them.`,
        { cause: lost },
      );
    const attempt = ++old.shrinks;
    const survivors = findSurvivors(job, control, attempt, timeout);
    checkReach(control);
    const members = job.membersOf(survivors.map((rank) => control.members.jobRanks[rank]!));
    const memory = old.spareRing(
      attempt - 1,
      survivors.filter((rank) => control.members.localRankOf(rank) >= 0),
    );
    const commId = -(control.commId * SPARE_RINGS + attempt);
    const spare = job.newControl(members, memory, SPARE_PAYLOAD_BYTES, commId, timeout);
    spare.watchdog.names = survivors.map((rank) => control.watchdog.nameOf(rank));

    const opening = new Procedure(CommContext.open(job, spare, { hasUcx: old.hasUcx }, settings, { color: 0, key: 0 }));
    try {
      new ControlQueue(spare).run(new Request(members.size, COLLECTIVE.shrink, opening));
    } catch (error) {
      if (!hasCode(error, "peer-lost")) throw error;
      lost = error;
      continue;
    } finally {
      spare.oob?.close();
    }

    using undo = new DisposableStack();
    const context = opening.result!;
    undo.defer(() => context.close());
    undo.defer(() => context.leave());
    if (!isUnanimous(job, control, survivors, attempt, timeout)) continue;
    checkReach(control);
    undo.move();
    job.excuse(control.members.jobRanks.filter((rank) => !members.jobRanks.includes(rank)));
    return context;
  }
}

function checkReach({ oob }: ControlPlane): void {
  const outage = oob?.transport.outage;
  if (outage) throw new BuncclError("unavailable", `The survivors cannot find each other: this rank ${outage}.`);
}
