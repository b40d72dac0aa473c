// Plays a schedule on a topology, chunk by chunk. A message leaves when its dependencies, its slot and its channel
// allow. Each direction of a link serves messages one at a time, earliest round first, and a switch passes a
// message on before it has all of it. Local copies and reductions take no time.
import { checkOptionNames } from "../../core/arguments";
import type { Topology } from "../../topology/topology";
import { Heap } from "../heap";
import { type Phase, receiverOf, type Schedule, senderOf, siteOf, stepOrder } from "../schedule/format";
import { slotUsers } from "../schedule/ordering";
import { type CallSize, Pieces } from "../schedule/pieces";
import { pacerFor } from "./pace";
import { type CostModel, DEFAULT_MODEL, Traffic } from "./traffic";

/** The size of the call, and the costs that are to differ from `DEFAULT_MODEL`. */
export interface SimulateOptions extends Pick<CallSize, "count">, Partial<Omit<CallSize, "count">> {
  readonly model?: Partial<CostModel>;
}

/** The bytes that cross one link in one direction. Its ends are ids in the topology. */
export interface LinkLoad {
  readonly from: string;
  readonly to: string;
  readonly bytes: number;
  /** The part of the whole time that it spends on those bytes. */
  readonly utilization: number;
}

/** The predicted time of one call, until its last rank has finished, with ranges cut into `chunks`. */
export interface Simulation {
  readonly microseconds: number;
  readonly chunks: number;
  /** Each direction that carries anything, busiest first. */
  readonly links: readonly LinkLoad[];
}

/** Beyond this many chunks of steps, the first chunks are played, and the rest follow at the pace that those settle to. */
const MAX_TASKS = 1_000_000;
/** A link chooses this long after it is free, so that it sees every message that arrives at that instant. */
const AFTER_ARRIVALS = 1e-6;

/**
 * Predicts a schedule's time on a topology, and the load on each link. The schedule must pass `verify`. Unless given,
 * `elementBytes` is 1, and `chunks` is what a plan would choose.
 */
export function simulate(
  schedule: Schedule,
  topology: Topology,
  { count, elementBytes = 1, model, ...rest }: SimulateOptions,
): Simulation {
  checkOptionNames(rest, ["count", "elementBytes", "chunks", "model"]);
  checkOptionNames(model, Object.keys(DEFAULT_MODEL));
  const traffic = new Traffic(schedule, topology, model);
  const chunks = rest.chunks ?? pacerFor(traffic)(count * elementBytes).chunks;
  const pieces = new Pieces(schedule, { count, elementBytes, chunks });
  const { network, perByte } = traffic;

  const bytes = new Float64Array(perByte.length);
  const finished = new Float64Array(schedule.gpus.length).fill(traffic.model.startup);
  for (const [p, phase] of schedule.phases.entries()) {
    const routes = traffic.routes[p]!;
    const busy = new Float64Array(perByte.length);
    for (const [s, { to, length }] of phase.steps.entries()) {
      const { offset } = siteOf(phase, to);
      const size = (pieces.elementAt(offset + length) - pieces.elementAt(offset)) * elementBytes;
      for (const [hop, arc] of routes[s]!.entries()) {
        bytes[arc]! += size;
        busy[arc]! += size * perByte[arc]! + (hop === 0 && size > 0 ? chunks * traffic.model.message : 0);
      }
    }
    const played = Math.min(chunks, Math.max(2, Math.floor(MAX_TASKS / phase.steps.length)));
    const half = played >> 1;
    const sooner = played < chunks ? latest(play(traffic, phase, routes, pieces, half, finished)) : 0;
    const ends = play(traffic, phase, routes, pieces, played, finished);
    const period = played < chunks ? Math.max((latest(ends) - sooner) / (played - half), latest(busy) / chunks) : 0;
    finished.set(ends.map((end) => end + (chunks - played) * period));
  }

  const microseconds = latest(finished);
  const links = [...bytes.keys()]
    .filter((arc) => bytes[arc]! > 0)
    .map((arc) => ({
      from: network.ids[network.tail(arc)]!,
      to: network.ids[network.head[arc]!]!,
      bytes: bytes[arc]!,
      utilization: (bytes[arc]! * perByte[arc]!) / microseconds,
    }));
  return { microseconds, chunks, links: links.sort((a, b) => b.utilization - a.utilization) };
}

const latest = (times: Float64Array): number => times.reduce((a, b) => Math.max(a, b), 0);

/** A task is one chunk of one step, numbered `chunk * steps + step`. */
interface Waits {
  /** How many things each task still waits for. */
  readonly pending: Int32Array;
  /** For each step, what its end releases, as distances in tasks from its own. */
  readonly releases: readonly (readonly number[])[];
  /** The task that follows each on its channel, or -1. */
  readonly successor: Int32Array;
}

function waitsOf(phase: Phase, routes: readonly (readonly number[])[], chunks: number): Waits {
  const { steps, slots } = phase;
  const order = stepOrder(phase);
  const releases = steps.map((): number[] => []);
  for (const [s, { after }] of steps.entries()) for (const other of after) releases[other]!.push(s - other);
  for (const [slot, users] of slotUsers(phase, order).entries()) {
    for (const user of users) releases[user]!.push(slots[slot]!.depth * steps.length + users[0]! - user);
  }
  const pending = new Int32Array(chunks * steps.length);
  for (let task = 0; task < pending.length; task++) {
    for (const distance of releases[task % steps.length]!)
      if (task + distance < pending.length) pending[task + distance]!++;
  }
  const successor = new Int32Array(pending.length).fill(-1);
  for (const [route, channel] of Map.groupBy(steps.keys(), (s) => routes[s]!)) {
    if (route.length === 0) continue;
    const stages = channel.map((s) => steps[s]!.stage);
    let previous = -1;
    for (let round = 0, rounds = chunks + stages.reduce((a, b) => Math.max(a, b)); round < rounds; round++) {
      for (const [i, s] of channel.entries()) {
        const chunk = round - stages[i]!;
        if (chunk < 0 || chunk >= chunks) continue;
        const task = chunk * steps.length + s;
        if (previous >= 0) {
          successor[previous] = task;
          pending[task]!++;
        }
        previous = task;
      }
    }
  }
  return { pending, releases, successor };
}

/** When each rank finishes the first `chunks` chunks of a phase, given when it may start. */
function play(
  { model, perByte, latency }: Traffic,
  phase: Phase,
  routes: readonly (readonly number[])[],
  pieces: Pieces,
  chunks: number,
  starts: Float64Array,
): Float64Array {
  const { steps } = phase;
  const { pending, releases, successor } = waitsOf(phase, routes, chunks);
  const senders = steps.map((step) => senderOf(phase, step));
  const receivers = steps.map((step) => receiverOf(phase, step));
  const stages = steps.map(({ stage }) => stage);
  const ends = starts.slice();
  const free = new Float64Array(perByte.length);
  const queues = Array.from(free, () => new Heap());
  const hops = new Uint16Array(pending.length);
  /** When a task may start; once it has, when its last byte has come as far as its first. */
  const times = new Float64Array(pending.length);
  const bytes = new Float64Array(pending.length);
  for (const [s, { to, length }] of steps.entries()) {
    const { offset } = siteOf(phase, to);
    for (let chunk = 0, task = s; chunk < chunks; chunk++, task += steps.length) {
      times[task] = Math.max(starts[senders[s]!]!, starts[receivers[s]!]!);
      bytes[task] = pieces.bytes(offset, length, chunk);
    }
  }
  const heap = new Heap();
  const release = (task: number, time: number): void => {
    if (task < 0 || task >= pending.length) return;
    times[task] = Math.max(times[task]!, time);
    if (--pending[task]! === 0) heap.push(times[task], task);
  };
  for (const [task, count] of pending.entries()) if (count === 0) heap.push(times[task]!, task);

  const finish = (task: number): void => {
    const s = task % steps.length;
    ends[senders[s]!] = Math.max(ends[senders[s]!]!, times[task]!);
    ends[receivers[s]!] = Math.max(ends[receivers[s]!]!, times[task]!);
    for (const distance of releases[s]!) release(task + distance, times[task]!);
  };
  const arrive = (task: number, now: number): void => {
    const s = task % steps.length;
    const arc = routes[s]![hops[task]!];
    if (arc === undefined || bytes[task] === 0) {
      release(successor[task]!, now);
      finish(task);
      return;
    }
    // Within a round each rank starts with the rank after it, so that they do not all pick one receiver.
    const round = stages[s]! + (task - s) / steps.length;
    if (queues[arc]!.isEmpty) heap.push(Math.max(now, free[arc]!) + AFTER_ARRIVALS, ~arc);
    queues[arc]!.push(round * ends.length + ((receivers[s]! - senders[s]! + ends.length) % ends.length), task);
  };
  const serve = (arc: number, now: number): void => {
    const task = queues[arc]!.pop();
    const hop = hops[task]!++;
    const start = now + (hop === 0 ? model.message : 0);
    free[arc] = start + bytes[task]! * perByte[arc]!;
    times[task] = Math.max(times[task]!, free[arc]) + latency[arc]!;
    if (!queues[arc]!.isEmpty) heap.push(free[arc] + AFTER_ARRIVALS, ~arc);
    if (hop === 0) release(successor[task]!, free[arc]);
    if (hop + 1 < routes[task % steps.length]!.length) heap.push(start + latency[arc]!, task);
    else finish(task);
  };
  // An event is a task that reaches its next link or, complemented, a link that is ready for its next task.
  while (!heap.isEmpty) {
    const event = heap.pop();
    if (event < 0) serve(~event, heap.key);
    else arrive(event, heap.key);
  }
  return ends;
}
