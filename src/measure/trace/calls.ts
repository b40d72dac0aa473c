// A communicator's calls. Blocking or not, each is an event from when its queue starts it until it has finished.
import { Collectives, ControlQueue } from "../../comm/rank/collectives";
import { Engine } from "../../comm/rank/engine";
import { P2pQueue } from "../../comm/rank/p2p";
import type { Request } from "../../comm/rank/request";
import { ScheduleComm } from "../../comm/rank/schedule-comm";
import { CAPTURED, type Call, COLLECTIVE, FROM_ROOT, HAS_DATA, ON_GPU, REDUCES, TO_ROOT } from "../../core/call";
import type { Operation, Steps } from "../../core/operation";
import { nameOf } from "../../core/operator";
import type { ControlPlane } from "../../job/control/control-plane";
import { type Label, NONE } from "./log";
import { CALLS, type Probe } from "./probe";

const NAMES = Object.keys(COLLECTIVE);
/** A list of more ranks than this is given by its ends. */
const MAX_LISTED = 16;

export function callLabel(track: string, call: Call, args: object, name = NAMES[call.collective]!): Label {
  return {
    track,
    name,
    category: "call",
    args: {
      ...(call.has(HAS_DATA) && { dtype: call.type.name, on: call.flags & ON_GPU ? "gpu" : "host" }),
      ...(call.has(REDUCES) && { op: nameOf(call.op) }),
      ...(call.has(FROM_ROOT | TO_ROOT) && { root: call.root }),
      ...(call.flags & CAPTURED && { captured: true }),
      ...args,
    },
  };
}

/** The outcome of a call that has ended. `direct` is its transport, unless it ran as a schedule. */
export function outcomeOf(probe: Probe, call: Call, direct: string | undefined): number {
  const scheduled = probe.scheduled.get(call);
  if (!scheduled) return direct ? probe.note(probe, direct, () => ({ algorithm: "direct", transport: direct })) : NONE;
  probe.scheduled.delete(call);
  return probe.log.note({
    dtype: scheduled.dtype,
    algorithm: call.collective === COLLECTIVE.run ? "composed" : "planned",
    transport: [...scheduled.transports].sort().join("+") || undefined,
  });
}

export function traceCalls(probe: Probe): void {
  const { log } = probe;

  function follow(
    track: ControlQueue | P2pQueue,
    request: Request,
    start: () => Operation,
    describe: (args: object) => Label,
    transport: () => string | undefined,
  ): Operation {
    const { control } = track;
    const { call, buffers, others, onDone } = request;
    const label = probe.note(track, onDone ? -1 - call.key : call.key, () => {
      log.setRank(control.members.jobRanks[control.members.rank]!);
      return describe({ ranks: ranksOf(control), async: onDone && true });
    });
    const bytes =
      others.length > 0 && !call.has(HAS_DATA)
        ? Math.max(...others.map(({ byteLength }) => byteLength))
        : tracedBytes(call);
    const event = log.begin(label, bytes, track instanceof P2pQueue ? NONE : control.calls + 1);
    if (request.isOnGpu && event !== NONE) probe.streams.add(buffers.stream);
    probe.scheduled.delete(call);
    const cause = (): unknown => control.watchdog.failure;
    return probe.follow(event, start, cause, () => outcomeOf(probe, call, transport()));
  }

  // The fast path would go past all of these.
  probe.wrap(Engine.prototype, "isIdle", () => false);

  probe.wrap(Collectives.prototype, "start", (track, start, request) => {
    const { call } = request;
    const transport = (): string | undefined =>
      call.has(HAS_DATA) && !request.operation ? track.selector(request.isOnGpu).direct(call)?.name : undefined;
    return follow(track, request, start, (args) => callLabel(CALLS, call, args), transport);
  });

  // These are `init`, and a helper's `serve`.
  probe.wrap(ControlQueue.prototype, "start", (track, start, request) => {
    const { call } = request;
    const describe = (args: object): Label =>
      call.collective === COLLECTIVE.subset
        ? { ...callLabel(CALLS, call, args, "serve"), holds: true }
        : callLabel(CALLS, call, args);
    return follow(track, request, start, describe, () => undefined);
  });

  probe.wrap(P2pQueue.prototype, "start", (queue, start, request) => {
    const { connection, control } = queue;
    const peer = control.members.jobRanks[connection.peer];
    const describe = (args: object): Label =>
      callLabel(CALLS, request.call, { ...args, peer }, connection.sends ? "send" : "recv");
    const transport = (): string | undefined => queue.transportOf(request.isOnGpu);
    return follow(queue, request, start, describe, transport);
  });

  function* relay(comm: ScheduleComm, call: Call, steps: Steps): Steps {
    const describe = (): Label => callLabel(CALLS, call, { ranks: ranksOf(comm.control), helper: true });
    const event = log.begin(probe.note(comm, call.code, describe), call.bytes);
    let isDone = false;
    try {
      yield* steps;
      isDone = true;
    } finally {
      log.end(event, isDone ? outcomeOf(probe, call, undefined) : probe.failure(comm.watchdog.failure ?? "It failed."));
    }
  }

  probe.wrap(ScheduleComm.prototype, "runPlanned", (comm, proceed, _schedule, call, buffers) =>
    buffers ? proceed() : relay(comm, call, proceed()),
  );
}

export function tracedBytes(call: Call): number {
  return call.has(HAS_DATA) ? call.bytes : NONE;
}

function ranksOf({ members: { jobRanks, size } }: ControlPlane): string {
  return size > MAX_LISTED ? `${jobRanks.slice(0, 2)},…,${jobRanks.at(-1)} (${size})` : jobRanks.join();
}
