// Runs one rank's part in a schedule over any wires. A chunk starts as soon as its own dependencies are met.
import { FINISHED, type Operation, progress } from "../../core/operation";
import type { Task } from "../../plan/schedule/tasks";
import type { Job } from "./local-op";
import type { Part, Region } from "./rank-schedule";

/** One end of an ordered stream of messages between two ranks. */
export interface Wire {
  readonly peer: number;
  /** How many messages may be under way. */
  readonly window: number;
  /** Whether those cannot go on without the peer. */
  readonly isWaiting: boolean;
  /** Sends or receives the next message. */
  move(address: number, bytes: number, region: Region): Operation;
}

/** What a part runs on. */
export interface Means {
  wire(peer: number, sends: boolean, transport: string | undefined): Wire;
  /** Starts a job, which holds only until this returns. */
  perform(job: Job): Operation;
  /** Called before each look at the wires. */
  poll(): void;
  /** By peer, the bytes sent so far, which the executor adds to. */
  readonly sent: Float64Array;
}

/** How many of a local task's chunks may be under way. */
const LOCAL_WINDOW = 2;
/** After this many chunks, other work gets a turn. */
const CHUNKS_IN_A_TURN = 32;

/** More than a nap takes, so naps alone cannot make a run look slow. */
const SLOW_CHUNK_MS = 0.2;

/** Tasks whose chunks start in a fixed order: the messages of one wire, or one local task. */
class Lane {
  readonly wire: Wire | undefined;
  readonly tasks: number[] = [];
  /** A ring of the chunks under way, each with its task. An empty chunk does nothing, but keeps its place. */
  readonly operations: Operation[];
  readonly owners: Int32Array;
  started = 0;
  finished = 0;
  /** The next to start is this position in `tasks`, in this round. */
  round = 0;
  position = 0;

  constructor(wire: Wire | undefined) {
    this.wire = wire;
    this.owners = new Int32Array(wire?.window ?? LOCAL_WINDOW);
    this.operations = Array.from(this.owners, () => FINISHED);
  }
}

export class Executor implements Operation {
  readonly part: Part;
  readonly means: Means;
  #phase = -1;
  #tasks: readonly Task[] = [];
  #lanes: readonly Lane[] = [];
  #rounds = 0;
  /** For each task, how many of its chunks have finished here. */
  #finished = new Int32Array();
  #left = 0;
  #startedAt = 0;

  constructor(part: Part, means: Means) {
    this.part = part;
    this.means = means;
  }

  /** Whether chunks finish so seldom that the links, and not the polling, set the pace. */
  get isSlow(): boolean {
    const finished = this.#tasks.length * this.part.chunks - this.#left;
    return performance.now() - this.#startedAt > SLOW_CHUNK_MS * (finished + CHUNKS_IN_A_TURN);
  }

  /** The peers that it cannot go on without. */
  awaited(): number[] {
    const waiting = this.#lanes.filter(({ wire, started, finished }) => started > finished && wire?.isWaiting);
    return [...new Set(waiting.map(({ wire }) => wire!.peer))].sort((a, b) => a - b);
  }

  advance(): boolean {
    while (this.#left === 0) if (!this.#beginPhase()) return true;
    this.means.poll();
    const lanes = this.#lanes;
    const before = this.#left;
    // What has just finished may let an earlier lane go on.
    for (let left = -1; left !== this.#left && before - this.#left < CHUNKS_IN_A_TURN; ) {
      left = this.#left;
      for (let i = 0; i < lanes.length; i++) this.#advance(lanes[i]!);
    }
    progress.count += before - this.#left;
    return this.#left === 0 && this.advance();
  }

  abandon(): void {
    for (const { operations } of this.#lanes) for (const operation of operations) operation.abandon?.();
  }

  #beginPhase(): boolean {
    const { rank, chunks, phases } = this.part;
    const phase = phases[++this.#phase];
    if (!phase) return false;
    const lanes = new Map<Wire | Task, Lane>();
    for (const [t, task] of phase.tasks.entries()) {
      const { sender, receiver, transport } = task;
      const wire =
        sender === receiver ? undefined : this.means.wire(sender + receiver - rank, sender === rank, transport);
      lanes.getOrInsertComputed(wire ?? task, () => new Lane(wire)).tasks.push(t);
    }
    this.#startedAt = performance.now();
    this.#tasks = phase.tasks;
    this.#lanes = [...lanes.values()];
    this.#rounds = phase.stages + chunks - 1;
    this.#finished = new Int32Array(phase.tasks.length);
    this.#left = phase.tasks.length * chunks;
    return true;
  }

  #advance(lane: Lane): void {
    const { operations, owners } = lane;
    const window = owners.length;
    for (let chunk = this.#nextChunk(lane); chunk >= 0 && lane.started - lane.finished < window; ) {
      const t = lane.tasks[lane.position]!;
      owners[lane.started % window] = t;
      operations[lane.started++ % window] = this.start(lane.wire, this.#tasks[t]!, chunk);
      step(lane);
      chunk = this.#nextChunk(lane);
    }
    for (; lane.finished < lane.started && operations[lane.finished % window]!.advance(); this.#left--)
      this.#finished[owners[lane.finished++ % window]!]!++;
    // The oldest may only be waiting for its last byte, so the next one moves too.
    if (lane.finished + 1 < lane.started) operations[(lane.finished + 1) % window]!.advance();
  }

  /** Moves a lane on to the next chunk that exists. Returns it if it may start, and otherwise -1. */
  #nextChunk(lane: Lane): number {
    for (; lane.round < this.#rounds; step(lane)) {
      const { stage, waits } = this.#tasks[lane.tasks[lane.position]!]!;
      const chunk = lane.round - stage;
      if (chunk < 0 || chunk >= this.part.chunks) continue;
      for (let i = 0; i < waits.length; i++) if (this.#finished[waits[i]!.task]! <= chunk - waits[i]!.lag) return -1;
      return chunk;
    }
    return -1;
  }

  /** Starts one chunk. A trace wraps this. */
  start(wire: Wire | undefined, task: Task, chunk: number): Operation {
    const part = this.part;
    const bytes = part.bytesOf(task, chunk);
    if (bytes === 0) return FINISHED;
    if (!wire) return this.means.perform(part.jobOf(this.#phase, task, chunk));
    const operand = task.sender === part.rank ? task.from[0]! : task.to;
    if (task.sender === part.rank) this.means.sent[wire.peer]! += bytes;
    return wire.move(part.addressOf(this.#phase, task, operand, chunk), bytes, part.regionOf(operand));
  }
}

function step(lane: Lane): void {
  lane.position = (lane.position + 1) % lane.tasks.length;
  if (lane.position === 0) lane.round++;
}
