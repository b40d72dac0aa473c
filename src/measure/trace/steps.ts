// The steps of planned and composed calls, under each of the three drivers that run a schedule.
import { ScheduleComm } from "../../comm/rank/schedule-comm";
import type { Call } from "../../core/call";
import type { Steps } from "../../core/operation";
import { perWidening, type Task, TaskGraph } from "../../plan/schedule/tasks";
import { roundChunks } from "../../transport/nccl/rounds";
import { Executor } from "../../transport/schedule/executor";
import { Interpreter } from "../../transport/schedule/interpreter";
import { RankSchedule } from "../../transport/schedule/rank-schedule";
import type { GroupCall } from "./group";
import { type Label, NONE } from "./log";
import type { Probe } from "./probe";

/** Whose steps they are. */
interface StepOwner {
  readonly call: Call;
  /** What goes before the names of a rank's tracks. */
  prefixOf(rank: number): string;
  nameOf(rank: number): string;
}

export function traceSteps(probe: Probe, groupCall: () => GroupCall | undefined): void {
  const { log } = probe;
  const comms = new WeakMap<RankSchedule, ScheduleComm>();
  const wholeOf = perWidening((schedule, widening) => new RankSchedule(new TaskGraph(schedule, { widening }), 0));

  function begin(
    owner: StepOwner,
    rankSchedule: RankSchedule,
    rank: number,
    task: Task,
    chunk: number,
    way: Way,
  ): number {
    const { transports } = probe.scheduled.getOrInsertComputed(owner.call, () => ({
      dtype: rankSchedule.type.name,
      transports: new Set(),
    }));
    if (task.sender !== task.receiver) transports.add(way.transport!);
    const label = probe.note(task, rank, () => stepLabel(owner, rank, task, way));
    return log.begin(label, rankSchedule.bytesOf(task, Math.max(0, chunk)), chunk);
  }

  probe.wrap(Executor.prototype, "start", ({ rankSchedule, backend: comm }, start, channel, task, chunk) => {
    if (!(comm instanceof ScheduleComm) || rankSchedule.bytesOf(task, chunk) === 0) return start();
    const way = { transport: channel?.name };
    return probe.follow(
      begin(ofComm(comm), rankSchedule, rankSchedule.rank, task, chunk, way),
      start,
      () => comm.watchdog.failure,
    );
  });

  probe.wrap(ScheduleComm.prototype, "run", (comm, proceed, rankSchedule): Steps => {
    comms.set(rankSchedule, comm);
    return proceed();
  });

  probe.wrap(roundChunks, "enqueue", (_, proceed, { rankSchedule }, _phase, task, chunk) => {
    const [comm, group] = [comms.get(rankSchedule), groupCall()];
    const owner = comm ? ofComm(comm) : group && ofGroup(group);
    const way = { transport: "nccl", enqueued: true };
    probe.during(owner ? [begin(owner, rankSchedule, rankSchedule.rank, task, chunk, way)] : [], proceed);
  });

  // One kernel runs all of a rank's chunks, out of the host's sight, so each step is noted once, with all its bytes.
  probe.wrap(Interpreter.prototype, "enqueue", (_, proceed, schedule, call) => {
    proceed();
    const group = groupCall();
    if (!group) return;
    const rankSchedule = wholeOf(schedule, call).cut(call.type, call.op, call.count, 1);
    const [owner, way] = [ofGroup(group), { transport: "ipc", enqueued: true }];
    for (const task of rankSchedule.phases[0]!.tasks)
      if (rankSchedule.bytesOf(task, 0) > 0) log.end(begin(owner, rankSchedule, task.sender, task, NONE, way));
  });
}

/** How a step runs. */
interface Way {
  readonly transport: string | undefined;
  /** Its event is the host's putting it on a stream, and not the work itself. */
  readonly enqueued?: boolean;
}

function stepLabel(owner: StepOwner, rank: number, { sender, receiver, from, stage }: Task, way: Way): Label {
  const label = (track: string, name: string, transport?: string): Label => ({
    track: owner.prefixOf(rank) + track,
    name,
    category: "step",
    args: { stage, transport, enqueued: way.enqueued, inputs: from.length > 1 ? from.length : undefined },
  });
  if (sender === receiver) return label("local steps", from.length > 1 ? "reduce" : "copy");
  return sender === rank
    ? label(`steps (to ${owner.nameOf(receiver)})`, "send", way.transport)
    : label(`steps (from ${owner.nameOf(sender)})`, "recv", way.transport);
}

function ofComm({ call, standingCall, control }: ScheduleComm): StepOwner {
  return { call: call ?? standingCall, prefixOf: () => "", nameOf: (rank) => `rank ${control.members.jobRanks[rank]}` };
}

function ofGroup({ call, tracks }: GroupCall): StepOwner {
  const nameOf = (rank: number): string => tracks[rank] ?? `helper ${rank - tracks.length}`;
  return { call, prefixOf: (rank) => `${nameOf(rank)}: `, nameOf };
}
