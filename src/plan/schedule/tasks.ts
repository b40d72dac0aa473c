// A schedule as an executor needs it: every wait spelt out, and every slot given a place in scratch memory.

import { type Call, REDUCES } from "../../core/call";
import { ELEMENT_TYPES, type ElementType } from "../../core/element";
import { headroomBits, OPERATORS, type OpName } from "../../core/operator";
import { GRANULE_BYTES, KiB, MiB, roundUp } from "../../core/size";
import {
  isSlot,
  type Phase,
  type Place,
  receiverOf,
  type Schedule,
  senderOf,
  siteOf,
  sourcesOf,
  stepOrder,
} from "./format";
import { slotUsers } from "./ordering";

/** The most that the rings of a planned collective take on any rank. */
export const RING_BYTES = 16 * MiB;

/** What rounding to granules can add to a chunk. */
const PADDING = 3 * GRANULE_BYTES;

export interface Operand {
  /** A position in the schedule's buffers, or -1 for a ring. */
  readonly buffer: number;
  /** In units, or else a position in the phase's rings. */
  readonly at: number;
  /** It holds partial results of narrow floats, in their accumulator. */
  readonly isWide: boolean;
  /** It holds partial results. Those of an average of floats are scaled, as the task's `headroom` says. */
  readonly isPartial: boolean;
}

/** A slot's memory. One that holds narrow values and then wide ones has a ring for each. */
interface Ring {
  readonly rank: number;
  /** Its units, times the widening if it is wide. */
  readonly weight: number;
  readonly depth: number;
}

/** Chunk c may start once `rank` has finished its part in chunk c − `lag` of another task. */
interface Wait {
  readonly task: number;
  readonly lag: number;
  readonly rank: number;
}

/** A step. With more than one source it is a reduce, and with two ranks a message. */
export interface Task {
  readonly sender: number;
  readonly receiver: number;
  readonly stage: number;
  /** Its range, which says how it is cut. */
  readonly offset: number;
  readonly length: number;
  readonly from: readonly Operand[];
  readonly to: Operand;
  readonly waits: Wait[];
  readonly op: OpName | undefined;
  /** What an average is divided by here. */
  readonly divisor: number;
  /** The terms of an average of floats are scaled by 2 to the minus this. It is 0 if this task has them all. */
  readonly headroom: number;
  readonly transport: string | undefined;
}

export interface TaskPhase {
  /** As the steps are listed. */
  readonly tasks: readonly Task[];
  readonly rings: readonly Ring[];
  readonly stages: number;
}

interface TaskOptions {
  /** From `wideningOf`. */
  readonly widening: number;
  /** Positions added to every ring, which let senders run further ahead. */
  readonly spare?: number;
  /** Leaves out what this rank has no part in. */
  readonly rank?: number;
}

/** Where each ring starts in its rank's scratch, and the bytes from one chunk's position to the next. */
export interface RingLayout {
  readonly starts: Float64Array;
  readonly strides: Float64Array;
  /** By rank. */
  readonly bytes: Float64Array;
}

/** How finely a call is pipelined. */
export interface Pace {
  /** What a link could carry in the time that one message costs. */
  readonly messageBytes: number;
  readonly largestChunk: number;
  readonly spare: number;
}

/** Chunks stay in cache, and short enough for MPI to send without a handshake. Deep rings ride out a late answer. */
export const HOST_PACE: Pace = { messageBytes: 4 * KiB, largestChunk: 48 * KiB, spare: 12 };
/** Each chunk costs a few launches. */
export const GPU_PACE: Pace = { messageBytes: 512 * KiB, largestChunk: Number.POSITIVE_INFINITY, spare: 0 };

/** How many times the size of an element its partial results are. A comparison rounds nothing, so needs no more. */
export function wideningOf({ accumulator, bytes }: ElementType, op: OpName | undefined): number {
  return op === "min" || op === "max" ? 1 : accumulator.bytes / bytes;
}

/** Returns a cache of what `make` builds from a schedule, for the widening that a call needs. */
export function perWidening<T>(make: (of: Schedule, widening: number) => T): (of: Schedule, call: Call) => T {
  const made = new Map(ELEMENT_TYPES.map((type) => [wideningOf(type, "sum"), new WeakMap<Schedule, T>()]));
  return (schedule, { type, op, traits }) => {
    const widening = traits & REDUCES ? wideningOf(type, OPERATORS[op]) : 1;
    const cache = made.get(widening)!;
    return cache.get(schedule) ?? cache.getOrInsert(schedule, make(schedule, widening));
  };
}

export class TaskGraph {
  readonly schedule: Schedule;
  readonly phases: readonly TaskPhase[];
  /** The most bytes of a block that a chunk may stand for, if every rank's rings are to fit `RING_BYTES`. */
  readonly roomiestChunk: number;
  /** The longest range's part of a block. */
  readonly longestShare: number;
  /** How many rounds one chunk takes. */
  readonly #depth: number;
  readonly #padding: number;

  constructor(schedule: Schedule, options: TaskOptions) {
    this.schedule = schedule;
    this.#padding = Math.max(2, options.widening) * PADDING;
    this.phases = schedule.phases.map((phase) => tasksOf(schedule, phase, options));
    let [roomiest, longest, stages] = [Number.POSITIVE_INFINITY, 0, 1];
    for (const [p, { steps }] of schedule.phases.entries()) {
      const [weights, room] = [new Float64Array(schedule.gpus.length), schedule.gpus.map(() => RING_BYTES)];
      for (const { rank, weight, depth } of this.phases[p]!.rings) {
        weights[rank]! += (depth * weight) / schedule.units;
        room[rank]! -= depth * (this.#padding + GRANULE_BYTES);
      }
      roomiest = room.reduce(
        (least, bytes, rank) => Math.min(least, Math.max(bytes, RING_BYTES / 16) / weights[rank]!),
        roomiest,
      );
      longest = steps.reduce((most, { length }) => Math.max(most, length), longest);
      stages = steps.reduce((most, { stage }) => Math.max(most, stage + 1), stages);
    }
    this.roomiestChunk = roomiest;
    this.longestShare = longest / schedule.units;
    this.#depth = stages;
  }

  /**
   * Filling a pipeline takes a chunk's time for each stage, and each chunk costs as much as `messageBytes` of data
   * would. This many chunks balance the two, unless the rings need more.
   */
  chunksFor(blockBytes: number, pace: Pace): number {
    return Math.max(this.#balanced(blockBytes, pace), Math.ceil(blockBytes / this.roomiestChunk));
  }

  /** The same for a composed program. It has scratch of its own, which may grow so that its messages stay long enough. */
  pipelineFor(elementBytes: number, pace: Pace): number {
    const finest = Math.ceil((2 * elementBytes * this.longestShare) / pace.messageBytes);
    return Math.max(this.#balanced(elementBytes, pace), Math.min(finest, this.chunksFor(elementBytes, pace)));
  }

  #balanced(blockBytes: number, { messageBytes, largestChunk }: Pace): number {
    const longest = blockBytes * this.longestShare;
    const chunks = Math.round(Math.sqrt(((this.#depth - 1) * longest) / messageBytes));
    return Math.max(1, chunks, Math.ceil(longest / largestChunk));
  }

  /** For chunks that stand for up to `chunkBytes` of a block each. */
  layOut(phase: TaskPhase, chunkBytes: number, chunks: number): RingLayout {
    const { rings } = phase;
    const layout = {
      starts: new Float64Array(rings.length),
      strides: new Float64Array(rings.length),
      bytes: new Float64Array(this.schedule.gpus.length),
    };
    for (const [i, { rank, weight, depth }] of rings.entries()) {
      layout.starts[i] = layout.bytes[rank]!;
      layout.strides[i] = roundUp((chunkBytes * weight) / this.schedule.units, GRANULE_BYTES) + this.#padding;
      layout.bytes[rank]! += Math.min(depth, chunks) * layout.strides[i]!;
    }
    return layout;
  }
}

/** Leaves only the tasks of one stage of one phase, which wait for no others. They can be timed, but compute nothing. */
export function narrowed(phases: readonly TaskPhase[], phase: number, stage: number): TaskPhase[] {
  return phases.map(({ tasks, rings }, p) => {
    const kept = [...tasks.keys()].filter((t) => p === phase && tasks[t]!.stage === stage);
    const positions = new Map(kept.map((t, i) => [t, i]));
    const waitsOf = ({ waits }: Task): Wait[] =>
      waits.flatMap((wait) => (positions.has(wait.task) ? { ...wait, task: positions.get(wait.task)! } : []));
    return { rings, stages: 1, tasks: kept.map((t) => ({ ...tasks[t]!, stage: 0, waits: waitsOf(tasks[t]!) })) };
  });
}

function tasksOf({ buffers }: Schedule, phase: Phase, { widening, spare = 0, rank: only }: TaskOptions): TaskPhase {
  const { steps, slots } = phase;
  const order = stepOrder(phase);
  const [senders, receivers] = [senderOf, receiverOf].map((of) => steps.map((step) => of(phase, step)));
  const involves = (s: number, rank: number): boolean => senders![s] === rank || receivers![s] === rank;
  const kept = [...steps.keys()].filter((s) => only === undefined || involves(s, only));
  const positions = new Map(kept.map((s, i) => [s, i]));

  const rings: Ring[] = [];
  const ringOf = new Int32Array(2 * slots.length).fill(-1);
  const holdsPartial = new Uint8Array(slots.length);
  const mostTerms = steps.reduce((most, step) => Math.max(most, (step.kind === "reduce" && step.completes) || 1), 1);
  const names = new Map(buffers.map(({ name }, i) => [name, i]));
  const operandOf = (place: Place): Operand => {
    if (!isSlot(place)) return { buffer: names.get(place.buffer)!, at: place.offset, isWide: false, isPartial: false };
    const isPartial = holdsPartial[place.slot] === 1;
    const wide = Number(widening > 1 && isPartial);
    if (ringOf[2 * place.slot + wide]! < 0) {
      const { rank, length, depth } = slots[place.slot]!;
      ringOf[2 * place.slot + wide] =
        rings.push({ rank, weight: length * (wide ? widening : 1), depth: depth + spare }) - 1;
    }
    return { buffer: -1, at: ringOf[2 * place.slot + wide]!, isWide: wide === 1, isPartial };
  };

  const tasks = Array<Task>(kept.length);
  for (const s of order) {
    const step = steps[s]!;
    const from = sourcesOf(step).map(operandOf);
    const isPartial = step.kind === "reduce" && !step.completes && step.op !== "min" && step.op !== "max";
    if (isSlot(step.to)) holdsPartial[step.to.slot] = Number(step.kind === "copy" ? from[0]!.isPartial : isPartial);
    const to = operandOf(step.to);
    if (!positions.has(s)) continue;
    const divisor = (step.kind === "reduce" && step.completes) || 1;
    const ends = only === undefined ? [...new Set([senders![s]!, receivers![s]!])] : [only];
    tasks[positions.get(s)!] = {
      sender: senders![s]!,
      receiver: receivers![s]!,
      stage: step.stage,
      offset: siteOf(phase, step.to).offset,
      length: step.length,
      from,
      to,
      waits: step.after.flatMap((other) => {
        const rank = ends.find((end) => involves(other, end));
        return rank === undefined ? [] : { task: positions.get(other)!, lag: 0, rank };
      }),
      op: step.kind === "reduce" ? step.op : undefined,
      divisor,
      headroom: divisor === from.length && !from.some((source) => source.isPartial) ? 0 : headroomBits(mostTerms),
      transport: step.kind === "copy" ? step.transport : undefined,
    };
  }
  for (const [slot, users] of slotUsers(phase, order).entries()) {
    const { rank, depth } = slots[slot]!;
    if (only !== undefined && rank !== only) continue;
    for (const user of users)
      tasks[positions.get(users[0]!)!]!.waits.push({ task: positions.get(user)!, lag: depth + spare, rank });
  }
  return { tasks, rings, stages: tasks.reduce((most, { stage }) => Math.max(most, stage + 1), 0) };
}
