// Runs one rank's part in a schedule over any channels. A chunk starts as soon as its own dependencies are met.
import { FINISHED, type Operation, progress } from "../../core/operation";
import type { LocalOp } from "../../plan/schedule/local-op";
import type { Task } from "../../plan/schedule/tasks";
import type { RankSchedule, Region } from "./rank-schedule";

/** One end of an ordered stream of messages between two ranks. */
export interface P2pChannel {
  /** Its transport. */
  readonly name: string;
  readonly peer: number;
  /** How many messages may be under way. */
  readonly window: number;
  /** Whether those cannot go on without the peer. */
  readonly isWaiting: boolean;
  /** Sends or receives the next message. */
  move(address: number, bytes: number, region: Region): Operation;
}

/** What a rank's schedule runs on. */
export interface ExecutorBackend {
  channel(peer: number, sends: boolean, transport: string | undefined): P2pChannel;
  /** Starts a local operation, which holds only until this returns. */
  perform(localOp: LocalOp): Operation;
  /** Called before each look at the channels. */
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

/** Tasks whose chunks start in a fixed order: the messages of one channel, or one local task. */
class ChunkQueue {
  readonly channel: P2pChannel | undefined;
  readonly tasks: number[] = [];
  /** A ring of the chunks under way, each with its task. An empty chunk does nothing, but keeps its place. */
  readonly operations: Operation[];
  readonly owners: Int32Array;
  started = 0;
  finished = 0;
  /** The next to start is this position in `tasks`, in this round. */
  round = 0;
  position = 0;

  constructor(channel: P2pChannel | undefined) {
    this.channel = channel;
    this.owners = new Int32Array(channel?.window ?? LOCAL_WINDOW);
    this.operations = Array.from(this.owners, () => FINISHED);
  }
}

export class Executor implements Operation {
  readonly rankSchedule: RankSchedule;
  readonly backend: ExecutorBackend;
  #phase = -1;
  #tasks: readonly Task[] = [];
  #queues: readonly ChunkQueue[] = [];
  #rounds = 0;
  /** For each task, how many of its chunks have finished here. */
  #finished = new Int32Array();
  #left = 0;
  #startedAt = 0;

  constructor(rankSchedule: RankSchedule, backend: ExecutorBackend) {
    this.rankSchedule = rankSchedule;
    this.backend = backend;
  }

  /** Whether chunks finish so seldom that the links, and not the polling, set the pace. */
  get isSlow(): boolean {
    const finished = this.#tasks.length * this.rankSchedule.chunks - this.#left;
    return performance.now() - this.#startedAt > SLOW_CHUNK_MS * (finished + CHUNKS_IN_A_TURN);
  }

  /** The peers that it cannot go on without. */
  awaited(): number[] {
    const waiting = this.#queues.filter(({ channel, started, finished }) => started > finished && channel?.isWaiting);
    return [...new Set(waiting.map(({ channel }) => channel!.peer))].sort((a, b) => a - b);
  }

  advance(): boolean {
    while (this.#left === 0) if (!this.#beginPhase()) return true;
    this.backend.poll();
    const queues = this.#queues;
    const before = this.#left;
    // What has just finished may let an earlier queue go on.
    for (let left = -1; left !== this.#left && before - this.#left < CHUNKS_IN_A_TURN; ) {
      left = this.#left;
      for (let i = 0; i < queues.length; i++) this.#advance(queues[i]!);
    }
    progress.count += before - this.#left;
    return this.#left === 0 && this.advance();
  }

  abandon(): void {
    for (const { operations } of this.#queues) for (const operation of operations) operation.abandon?.();
  }

  #beginPhase(): boolean {
    const { rank, chunks, phases } = this.rankSchedule;
    const phase = phases[++this.#phase];
    if (!phase) return false;
    const queues = new Map<P2pChannel | Task, ChunkQueue>();
    for (const [t, task] of phase.tasks.entries()) {
      const { sender, receiver, transport } = task;
      const channel =
        sender === receiver ? undefined : this.backend.channel(sender + receiver - rank, sender === rank, transport);
      queues.getOrInsertComputed(channel ?? task, () => new ChunkQueue(channel)).tasks.push(t);
    }
    this.#startedAt = performance.now();
    this.#tasks = phase.tasks;
    this.#queues = [...queues.values()];
    this.#rounds = phase.stages + chunks - 1;
    this.#finished = new Int32Array(phase.tasks.length);
    this.#left = phase.tasks.length * chunks;
    return true;
  }

  #advance(queue: ChunkQueue): void {
    const { operations, owners } = queue;
    const window = owners.length;
    for (let chunk = this.#nextChunk(queue); chunk >= 0 && queue.started - queue.finished < window; ) {
      const t = queue.tasks[queue.position]!;
      owners[queue.started % window] = t;
      operations[queue.started++ % window] = this.start(queue.channel, this.#tasks[t]!, chunk);
      step(queue);
      chunk = this.#nextChunk(queue);
    }
    for (; queue.finished < queue.started && operations[queue.finished % window]!.advance(); this.#left--)
      this.#finished[owners[queue.finished++ % window]!]!++;
    // The oldest may only be waiting for its last byte, so the next one moves too.
    if (queue.finished + 1 < queue.started) operations[(queue.finished + 1) % window]!.advance();
  }

  /** Moves a queue on to the next chunk that exists. Returns it if it may start, and otherwise -1. */
  #nextChunk(queue: ChunkQueue): number {
    for (; queue.round < this.#rounds; step(queue)) {
      const { stage, waits } = this.#tasks[queue.tasks[queue.position]!]!;
      const chunk = queue.round - stage;
      if (chunk < 0 || chunk >= this.rankSchedule.chunks) continue;
      for (let i = 0; i < waits.length; i++) if (this.#finished[waits[i]!.task]! <= chunk - waits[i]!.lag) return -1;
      return chunk;
    }
    return -1;
  }

  /** Starts one chunk. A trace wraps this. */
  start(channel: P2pChannel | undefined, task: Task, chunk: number): Operation {
    const rankSchedule = this.rankSchedule;
    const bytes = rankSchedule.bytesOf(task, chunk);
    if (bytes === 0) return FINISHED;
    if (!channel) return this.backend.perform(rankSchedule.localOpOf(this.#phase, task, chunk));
    const operand = task.sender === rankSchedule.rank ? task.from[0]! : task.to;
    if (task.sender === rankSchedule.rank) this.backend.sent[channel.peer]! += bytes;
    const address = rankSchedule.addressOf(this.#phase, task, operand, chunk);
    return channel.move(address, bytes, rankSchedule.regionOf(operand));
  }
}

function step(queue: ChunkQueue): void {
  queue.position = (queue.position + 1) % queue.tasks.length;
  if (queue.position === 0) queue.round++;
}
