import { COLLECTIVE } from "../../core/call";
import { BuncclError, hasCode } from "../../core/error";
import { Procedure } from "../../core/operation";
import type { Control } from "../../job/control/control-plane";
import { findSurvivors, isUnanimous } from "../../job/health/survivors";
import { SPARE_BOARDS, SPARE_PAYLOAD_BYTES } from "../../transport/shm/layout";
import { Meetings } from "./collectives";
import { Connection } from "./context";
import { Request } from "./request";

/** Connects the ranks that are left. They meet on a spare board, and take the next if another dies meanwhile. */
export function shrink(old: Connection): Connection {
  const { job, control, settings } = old;
  if (job.hasMpi || job.mpiOnDemand?.hasStarted)
    throw new BuncclError(
      "unavailable",
      "MPI cannot go on without a rank, and its launcher ends the job. To shrink, use `bunccl run --keep-going`.",
    );
  control.watch.noticeDeaths("shrink()");
  old.retireGpu();
  for (let lost: unknown; ; ) {
    if (old.shrinks === SPARE_BOARDS)
      throw new BuncclError(
        "unavailable",
        `A communicator has ${SPARE_BOARDS} tries at shrinking, and this one has used them.`,
        { cause: lost },
      );
    const attempt = ++old.shrinks;
    const survivors = findSurvivors(job, control, attempt);
    checkReach(control);
    const members = job.membersOf(survivors.map((rank) => control.members.jobRanks[rank]!));
    const memory = old.spareBoard(
      attempt - 1,
      survivors.filter((rank) => control.members.localRankOf(rank) >= 0),
    );
    const context = -(control.context * SPARE_BOARDS + attempt);
    const meeting = job.newControl(members, memory, SPARE_PAYLOAD_BYTES, context, control.watch.timeout);
    meeting.watch.names = survivors.map((rank) => control.watch.nameOf(rank));

    const opening = new Procedure(Connection.open(job, meeting, undefined, settings, { color: 0, key: 0 }));
    const request = new Request(members.size);
    request.call.set(COLLECTIVE.shrink);
    request.operation = opening;
    try {
      new Meetings(meeting).run(request);
    } catch (error) {
      if (!hasCode(error, "peer-lost")) throw error;
      lost = error;
      continue;
    } finally {
      meeting.mailbox?.close();
    }

    using undo = new DisposableStack();
    const connection = opening.result!;
    undo.defer(() => connection.close());
    undo.defer(() => connection.leave());
    if (!isUnanimous(job, control, survivors, attempt)) continue;
    checkReach(control);
    undo.move();
    job.excuse(control.members.jobRanks.filter((rank) => !members.jobRanks.includes(rank)));
    return connection;
  }
}

function checkReach({ mailbox }: Control): void {
  const outage = mailbox?.courier.outage;
  if (outage) throw new BuncclError("unavailable", `The survivors cannot find each other: this rank ${outage}.`);
}
