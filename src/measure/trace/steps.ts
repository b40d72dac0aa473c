// The steps of planned and composed calls, under each of the three drivers that run a schedule.
import { Team } from "../../comm/rank/schedule-comm";
import { type Call, REDUCES } from "../../core/call";
import type { Steps } from "../../core/operation";
import { OPERATORS } from "../../core/operator";
import type { TransportName } from "../../core/transports";
import type { Schedule } from "../../plan/schedule/format";
import { needsWidening, type Task, TaskGraph } from "../../plan/schedule/tasks";
import { MpiWire, ShmWire } from "../../transport/p2p/channels";
import { Executor, type Wire } from "../../transport/schedule/executor";
import { Interpreter } from "../../transport/schedule/interpreter";
import { Part } from "../../transport/schedule/rank-schedule";
import { roundChunks } from "../../transport/schedule/rounds";
import type { GroupCall } from "./group";
import { type Label, NONE } from "./log";
import type { Probe } from "./probe";

/** Whose steps they are. */
interface Runner {
  readonly call: Call;
  /** What goes before the names of a rank's tracks. */
  prefixOf(rank: number): string;
  nameOf(rank: number): string;
}

export function traceSteps(probe: Probe, groupCall: () => GroupCall | undefined): void {
  const { log } = probe;
  const routes = new WeakMap<Wire, string>();
  const teams = new WeakMap<Part, Team>();
  const wholes = [new WeakMap<Schedule, Part>(), new WeakMap<Schedule, Part>()] as const;

  function begin(runner: Runner, part: Part, rank: number, task: Task, chunk: number, way: Way): number {
    const { transports } = probe.scheduled.getOrInsertComputed(runner.call, () => ({
      dtype: part.type.name,
      transports: new Set(),
    }));
    if (task.sender !== task.receiver) transports.add(way.transport!);
    const label = probe.note(task, rank, () => stepLabel(runner, rank, task, way));
    return log.begin(label, part.bytesOf(task, Math.max(0, chunk)), chunk);
  }

  function transportOf(team: Team, wire: Wire, { transport }: Task): string {
    if (wire instanceof ShmWire) return "shm";
    if (wire instanceof MpiWire) return "mpi";
    return routes.getOrInsertComputed(wire, () => team.routeTo(wire.peer, transport as TransportName | undefined));
  }

  probe.wrap(Executor.prototype, "start", ({ part, means: team }, start, wire, task, chunk) => {
    if (!(team instanceof Team) || part.bytesOf(task, chunk) === 0) return start();
    const way = { transport: wire && transportOf(team, wire, task) };
    return probe.follow(begin(ofTeam(team), part, part.rank, task, chunk, way), start, () => team.watch.failure);
  });

  probe.wrap(Team.prototype, "enqueue", (team, proceed, part): Steps => {
    teams.set(part, team);
    return proceed();
  });

  probe.wrap(roundChunks, "enqueue", (_, proceed, { part }, _phase, task, chunk) => {
    const [team, group] = [teams.get(part), groupCall()];
    const runner = team ? ofTeam(team) : group && ofGroup(group);
    const way = { transport: "nccl", enqueued: true };
    probe.during(runner ? [begin(runner, part, part.rank, task, chunk, way)] : [], proceed);
  });

  // One kernel runs all of a rank's chunks, out of the host's sight, so each step is noted once, with all its bytes.
  probe.wrap(Interpreter.prototype, "enqueue", (_, proceed, schedule, { type, op, count, traits }) => {
    proceed();
    const group = groupCall();
    if (!group) return;
    const widens = (traits & REDUCES) !== 0 && needsWidening(type, OPERATORS[op]);
    const part = wholes[widens ? 1 : 0]
      .getOrInsertComputed(schedule, () => new Part(new TaskGraph(schedule, { widens }), 0))
      .cut(type, op, count, 1);
    const [runner, way] = [ofGroup(group), { transport: "ipc", enqueued: true }];
    for (const task of part.phases[0]!.tasks)
      if (part.bytesOf(task, 0) > 0) log.end(begin(runner, part, task.sender, task, NONE, way));
  });
}

/** How a step runs. */
interface Way {
  readonly transport: string | undefined;
  /** Its event is the host's putting it on a stream, and not the work itself. */
  readonly enqueued?: boolean;
}

function stepLabel(runner: Runner, rank: number, { sender, receiver, from, stage }: Task, way: Way): Label {
  const label = (track: string, name: string, transport?: string): Label => ({
    track: runner.prefixOf(rank) + track,
    name,
    category: "step",
    args: { stage, transport, enqueued: way.enqueued, inputs: from.length > 1 ? from.length : undefined },
  });
  if (sender === receiver) return label("local steps", from.length > 1 ? "reduce" : "copy");
  return sender === rank
    ? label(`steps (to ${runner.nameOf(receiver)})`, "send", way.transport)
    : label(`steps (from ${runner.nameOf(sender)})`, "recv", way.transport);
}

function ofTeam({ call, meeting, control }: Team): Runner {
  return { call: call ?? meeting, prefixOf: () => "", nameOf: (rank) => `rank ${control.members.jobRanks[rank]}` };
}

function ofGroup({ call, tracks }: GroupCall): Runner {
  const nameOf = (rank: number): string => tracks[rank] ?? `helper ${rank - tracks.length}`;
  return { call, prefixOf: (rank) => `${nameOf(rank)}: `, nameOf };
}
