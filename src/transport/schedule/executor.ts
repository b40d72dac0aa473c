// Runs one rank's part in a schedule over any wires. A chunk starts as soon as its own dependencies are met.
import { progress, type Steps } from "../../core/operation";
import type { Task } from "../../plan/schedule/tasks";
import type { Job } from "./local";
import type { Part, Region } from "./part";

/** One end of an ordered stream of messages between two ranks. */
export interface Wire {
  readonly peer: number;
  /** How many messages may be under way. */
  readonly window: number;
  /** Whether those cannot go on without the peer. */
  readonly isWaiting: boolean;
  /** Sends or receives the next message. It is under way once its steps have been resumed once. */
  move(address: number, bytes: number, region: Region): Steps;
}

/** What a part runs on. */
export interface Means {
  wire(peer: number, sends: boolean, transport: string | undefined): Wire;
  /** Does a job. The job holds only until the steps first yield. */
  perform(job: Job): Steps;
  /** By peer, the bytes sent so far, which the executor adds to. */
  readonly sent: Float64Array;
}

/** The oldest message may only be waiting for its last byte, so the next one moves too. */
const POLLED = 2;
/** After this many chunks, other work gets a turn. */
const CHUNKS_IN_A_TURN = 32;

/** Tasks whose chunks start in a fixed order: the messages of one wire, or one local task. */
class Lane {
  readonly wire: Wire | undefined;
  readonly tasks: number[] = [];
  /** Oldest first. An empty chunk has no steps, but keeps its place. */
  readonly underWay: { readonly task: number; readonly steps: Steps | undefined }[] = [];
  /** The next to start is this position in `tasks`, in this round. */
  round = 0;
  position = 0;

  constructor(wire: Wire | undefined) {
    this.wire = wire;
  }
}

export class Executor {
  readonly #part: Part;
  readonly #means: Means;
  #phase = 0;
  #tasks: readonly Task[] = [];
  #lanes: readonly Lane[] = [];
  /** For each task, how many of its chunks have finished here. */
  #finished = new Int32Array();

  constructor(part: Part, means: Means) {
    this.#part = part;
    this.#means = means;
  }

  /** The peers that it cannot go on without. */
  awaited(): number[] {
    const waiting = this.#lanes.filter(({ wire, underWay }) => underWay.length > 0 && wire?.isWaiting);
    return [...new Set(waiting.map(({ wire }) => wire!.peer))].sort((a, b) => a - b);
  }

  *run(): Steps {
    try {
      for (const phase of this.#part.graph.phases.keys()) {
        this.#begin(phase);
        let left = this.#tasks.length * this.#part.chunks;
        for (let inTurn = 0; left > 0; ) {
          let finished = 0;
          for (const lane of this.#lanes) finished += this.#advance(lane);
          [left, inTurn] = [left - finished, inTurn + finished];
          if (left === 0 || (finished > 0 && inTurn < CHUNKS_IN_A_TURN)) continue;
          inTurn = 0;
          yield;
        }
      }
    } finally {
      for (const { underWay } of this.#lanes) for (const { steps } of underWay.splice(0)) steps?.return();
    }
  }

  #begin(phase: number): void {
    const { rank } = this.#part;
    const { tasks } = this.#part.phaseAt(phase);
    const lanes = new Map<Wire | Task, Lane>();
    for (const [t, task] of tasks.entries()) {
      const { sender, receiver, transport } = task;
      const wire =
        sender === receiver ? undefined : this.#means.wire(sender + receiver - rank, sender === rank, transport);
      lanes.getOrInsertComputed(wire ?? task, () => new Lane(wire)).tasks.push(t);
    }
    [this.#phase, this.#tasks, this.#lanes] = [phase, tasks, [...lanes.values()]];
    this.#finished = new Int32Array(tasks.length);
  }

  /** Returns how many chunks have finished. */
  #advance(lane: Lane): number {
    const { underWay } = lane;
    while (underWay.length < (lane.wire?.window ?? POLLED) && this.#startNext(lane));
    let finished = 0;
    for (; underWay.length > 0 && underWay[0]!.steps?.next().done !== false; finished++)
      this.#finished[underWay.shift()!.task]!++;
    for (let i = 1; i < Math.min(POLLED, underWay.length); i++) underWay[i]!.steps?.next();
    progress.count += finished;
    return finished;
  }

  #startNext(lane: Lane): boolean {
    const { chunks } = this.#part;
    for (const rounds = this.#part.phaseAt(this.#phase).stages + chunks; lane.round < rounds; ) {
      const t = lane.tasks[lane.position]!;
      const task = this.#tasks[t]!;
      const chunk = lane.round - task.stage;
      const exists = chunk >= 0 && chunk < chunks;
      if (exists)
        for (const { task: other, lag } of task.waits) if (this.#finished[other]! <= chunk - lag) return false;
      lane.position = (lane.position + 1) % lane.tasks.length;
      if (lane.position === 0) lane.round++;
      if (!exists) continue;
      const steps = this.#stepsOf(lane.wire, task, chunk);
      lane.underWay.push({ task: t, steps });
      steps?.next();
      return true;
    }
    return false;
  }

  #stepsOf(wire: Wire | undefined, task: Task, chunk: number): Steps | undefined {
    const part = this.#part;
    const bytes = part.bytesOf(task, chunk);
    if (bytes === 0) return undefined;
    if (!wire) return this.#means.perform(part.jobOf(this.#phase, task, chunk));
    const operand = task.sender === part.rank ? task.from[0]! : task.to;
    if (task.sender === part.rank) this.#means.sent[wire.peer]! += bytes;
    return wire.move(part.addressOf(this.#phase, task, operand, chunk), bytes, part.regionOf(operand));
  }
}
