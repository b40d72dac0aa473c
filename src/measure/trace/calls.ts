// A communicator's calls. Blocking or not, each is an event from when its track starts it until it has finished.
import { Collectives, Meetings } from "../../comm/rank/collectives";
import { Lane } from "../../comm/rank/p2p";
import type { Request } from "../../comm/rank/request";
import { Team } from "../../comm/rank/schedule-comm";
import { CAPTURED, type Call, COLLECTIVE, FROM_ROOT, HAS_DATA, ON_GPU, REDUCES, TO_ROOT } from "../../core/call";
import type { Operation, Steps } from "../../core/operation";
import { OPERATORS } from "../../core/operator";
import type { Control } from "../../job/control/control-plane";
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
      ...(call.has(HAS_DATA) && { dtype: call.type.name, on: call.marks & ON_GPU ? "gpu" : "host" }),
      ...(call.has(REDUCES) && { op: OPERATORS[call.op] }),
      ...(call.has(FROM_ROOT | TO_ROOT) && { root: call.root }),
      ...(call.marks & CAPTURED && { captured: true }),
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
    track: Meetings | Lane,
    request: Request,
    start: () => Operation,
    describe: (args: object) => Label,
    transport: () => string | undefined,
  ): Operation {
    const { control } = track;
    const { call, buffers, others, onDone } = request;
    const label = probe.note(track, onDone ? ~call.code : call.code, () => {
      log.setRank(control.members.jobRanks[control.members.rank]!);
      return describe({ ranks: ranksOf(control), async: onDone && true });
    });
    const bytes =
      others.length > 0 && !call.has(HAS_DATA)
        ? Math.max(...others.map(({ byteLength }) => byteLength))
        : bytesOf(call);
    const event = log.begin(label, bytes, track instanceof Lane ? NONE : control.calls + 1);
    if (request.isOnGpu && event !== NONE) probe.streams.add(buffers.stream);
    probe.scheduled.delete(call);
    const cause = (): unknown => control.watch.failure;
    return probe.follow(event, start, cause, () => outcomeOf(probe, call, transport()));
  }

  probe.wrap(Collectives.prototype, "start", (track, start, request) => {
    const { call } = request;
    const transport = (): string | undefined =>
      call.has(HAS_DATA) && !request.operation ? track.direct.transportOf(call, request.isOnGpu) : undefined;
    return follow(track, request, start, (args) => callLabel(CALLS, call, args), transport);
  });

  // These are `init`, and a helper's `serve`.
  probe.wrap(Meetings.prototype, "start", (track, start, request) => {
    const { call } = request;
    const describe = (args: object): Label =>
      call.collective === COLLECTIVE.subset
        ? { ...callLabel(CALLS, call, args, "serve"), holds: true }
        : callLabel(CALLS, call, args);
    return follow(track, request, start, describe, () => undefined);
  });

  probe.wrap(Lane.prototype, "start", (lane, start, request) => {
    const { link, control } = lane;
    const peer = control.members.jobRanks[link.peer];
    const describe = (args: object): Label =>
      callLabel(CALLS, request.call, { ...args, peer }, link.sends ? "send" : "recv");
    const transport = (): string | undefined =>
      request.isOnGpu || !link.carriesHostBytes ? lane.route : link.pipe ? "shm" : "mpi";
    return follow(lane, request, start, describe, transport);
  });

  function* relay(team: Team, call: Call, steps: Steps): Steps {
    const describe = (): Label => callLabel(CALLS, call, { ranks: ranksOf(team.control), helper: true });
    const event = log.begin(probe.note(team, call.code, describe), call.bytes);
    let isDone = false;
    try {
      yield* steps;
      isDone = true;
    } finally {
      log.end(event, isDone ? outcomeOf(probe, call, undefined) : probe.failure(team.watch.failure ?? "It failed."));
    }
  }

  probe.wrap(Team.prototype, "runPlanned", (team, proceed, _schedule, call, buffers) =>
    buffers ? proceed() : relay(team, call, proceed()),
  );
}

export function bytesOf(call: Call): number {
  return call.has(HAS_DATA) ? call.bytes : NONE;
}

function ranksOf({ members: { jobRanks, size } }: Control): string {
  return size > MAX_LISTED ? `${jobRanks.slice(0, 2)},…,${jobRanks.at(-1)} (${size})` : jobRanks.join();
}
