// How operations make progress: spun by a blocking call, or polled between turns of the event loop.

import { noteTurn } from "../core/event-loop";
import { type Operation, progress } from "../core/operation";
import { WaitClock } from "../core/wait-clock";
import { hasSignal, heedSignalsInWait } from "../host/signals";
import { nap, yieldCpu } from "../host/wait";
import type { Commons } from "./control/shared-state";
import type { Stall, Watch } from "./health/watchdog";

/** Waking from a sleep takes tens of microseconds, so a waiter stays awake for many times that. */
const AWAKE_MS = 2;
/** A helper may wait for hours, and must leave the CPU to those that work. */
const DORMANT_MS = 100;
/** How often a stalled operation looks at its peers. */
const INSPECT_MS = 1;
/** How long asynchronous work may keep the event loop waiting, if its operations allow. */
const TURN_MS = 0.5;
/** Rounds of polling between visits to the scheduler, while several tracks are blocked on. */
const SPIN_ROUNDS = 64;

/** One call's place on a track. */
export abstract class Task {
  done = true;
  error: unknown;
  /** A task on another track that must finish before this one starts. */
  after: Task | undefined;
  onDone: (() => void) | undefined;

  abstract measureBuffers(): void;

  /** Throws if its buffers have been taken away while it waited. */
  abstract checkBuffers(): void;
}

/** The tracks that have tasks queued, in every communicator of this process. */
const active: Track<Task>[] = [];
let isPumping = false;
let isDriven = false;

/** Things to do whenever a wait has gone on for a while. A peer may be waiting for one of them. */
export const chores = new Set<() => void>();

/** A queue of tasks that run one after another: a communicator's collectives, or its transfers to or from one peer. */
export abstract class Track<T extends Task> {
  protected readonly watch: Watch;
  readonly #commons: Commons;
  readonly #queue: T[] = [];
  #operation: Operation | undefined;
  #lastPosition = Number.NaN;
  /** The part of `progress` that this track's operations made. Another's must not put off its deadline. */
  #ownProgress = 0;
  readonly #stalled = new WaitClock();
  #inspectedAt = 0;

  protected constructor(watch: Watch, commons: Commons) {
    this.watch = watch;
    this.#commons = commons;
  }

  protected abstract start(task: T): Operation;

  /** A number that changes whenever the current operation has moved in shared memory. */
  protected abstract get position(): number;

  protected abstract get stall(): Stall;

  get queued(): number {
    return this.#queue.length;
  }

  /** Blocks the thread until the task, and all before it, have finished. */
  run(task: T): void {
    if (active.length > 0) {
      this.add(task);
      waitFor(task);
      if (task.error) throw this.watch.tell(task.error);
      return;
    }
    task.after = undefined;
    let operation: Operation | undefined;
    try {
      operation = this.start(task);
      if (!operation.advance()) this.#wait(task, operation);
    } catch (error) {
      throw this.watch.tell(this.#giveUp(operation, error));
    }
  }

  /** Queues the task. It moves during `waitFor`, or once `drive` has been called. */
  add(task: T): void {
    task.done = false;
    task.error = undefined;
    if (this.#queue.push(task) === 1) active.push(this as Track<Task>);
  }

  /** Ends every queued task with this error. */
  cancel(error: unknown): void {
    this.#operation?.abandon?.();
    while (this.#queue.length > 0) this.#end(error);
  }

  /** Does what can be done without waiting, and returns the milliseconds for which nothing has moved. */
  pump(paced: boolean, looks: boolean): number {
    const commons = this.#commons;
    const { spins } = commons;
    commons.spins = 0;
    commons.isPaced = paced;
    try {
      while (this.#queue.length > 0) {
        const task = this.#queue[0]!;
        if (task.after?.done === false) return Number.POSITIVE_INFINITY;
        task.checkBuffers();
        if (!this.#operation) this.watch.check();
        this.#operation ??= this.start(task);
        if (!this.#advance(this.#operation)) return looks ? this.#inspect(task) : 0;
        this.#end(undefined);
      }
    } catch (error) {
      this.#end(this.#giveUp(this.#operation, error));
    } finally {
      commons.spins = spins;
      commons.isPaced = false;
    }
    return 0;
  }

  #wait(task: T, operation: Operation): void {
    this.#lastPosition = Number.NaN;
    do {
      const idle = this.#inspect(task);
      if (!this.#commons.rest(idle > AWAKE_MS)) rest(idle, this.stall.isSlow);
    } while (!this.#advance(operation));
  }

  #advance(operation: Operation): boolean {
    const before = progress.count;
    const isDone = operation.advance();
    this.#ownProgress += progress.count - before;
    return isDone;
  }

  /** Returns the milliseconds for which the operation has not moved, and throws if it never will. */
  #inspect(task: T): number {
    const position = this.position + this.#ownProgress;
    if (position !== this.#lastPosition) {
      this.#lastPosition = position;
      this.#stalled.restart();
      this.#inspectedAt = 0;
      return 0;
    }
    const idle = this.#stalled.read();
    if (idle - this.#inspectedAt > INSPECT_MS) {
      this.#inspectedAt = idle;
      for (const chore of chores) chore();
      if (hasSignal()) this.#heedSignals(task);
      const { stall } = this;
      (stall.watch ?? this.watch).inspect(stall, idle);
    }
    return idle;
  }

  /** A listener is the script's own code, which may take away the buffers even of a blocking call. */
  #heedSignals(task: T): void {
    for (const each of [task, ...active.flatMap((track) => track.#queue)]) {
      each.checkBuffers();
      each.measureBuffers();
    }
    heedSignalsInWait();
    task.checkBuffers();
  }

  #giveUp(operation: Operation | undefined, error: unknown): unknown {
    const failure = this.watch.fail(error);
    operation?.abandon?.();
    return failure;
  }

  #end(error: unknown): void {
    const task = this.#queue.shift()!;
    if (this.#queue.length === 0) {
      active.copyWithin(active.indexOf(this as Track<Task>), active.indexOf(this as Track<Task>) + 1);
      active.pop();
    }
    this.#operation = undefined;
    this.#lastPosition = Number.NaN;
    task.done = true;
    task.error = error;
    task.after = undefined;
    task.onDone?.();
  }
}

/** Whether the code that runs is a queued task's, whose errors may wait long in a promise. */
export function isInQueuedTask(): boolean {
  return isPumping;
}

export function hasQueuedTasks(): boolean {
  return active.length > 0;
}

/** Gives every track a turn. Returns the milliseconds for which none has moved. */
export function pumpAll(paced = false, looks = true): number {
  // An operation may itself wait for a GPU, and that wait must not re-enter it.
  if (isPumping) return 0;
  isPumping = true;
  let idle = Number.POSITIVE_INFINITY;
  try {
    for (let i = 0; i < active.length; ) {
      const track = active[i]!;
      idle = Math.min(idle, track.pump(paced, looks));
      if (active[i] === track) i++;
    }
  } finally {
    isPumping = false;
  }
  return idle;
}

/** Blocks the thread until a queued task has finished, whether or not it failed. Every other track moves too. */
export function waitFor(task: Task, spins = false): void {
  for (let round = 1; !task.done; round++) {
    const looks = !spins || round % SPIN_ROUNDS === 0;
    const idle = pumpAll(false, looks);
    if (looks && !task.done) rest(idle);
  }
}

/** Starts the queued tasks, and keeps them moving between turns of the event loop until none is left. */
export function drive(): void {
  pumpAll(true);
  if (isDriven || active.length === 0) return;
  isDriven = true;
  setImmediate(turn);
}

function turn(): void {
  noteTurn();
  const end = performance.now() + TURN_MS;
  let [idle, before] = [0, 0];
  do {
    before = progress.count;
    idle = pumpAll(true);
  } while (active.length > 0 && (idle === 0 || progress.count !== before) && performance.now() < end);
  isDriven = active.length > 0;
  if (!isDriven) return;
  if (idle > AWAKE_MS) {
    setTimeout(turn, 1);
  } else {
    yieldCpu();
    setImmediate(turn);
  }
}

/** After `idle` milliseconds without progress. */
function rest(idle: number, isSlow = false): void {
  if (idle > DORMANT_MS && Number.isFinite(idle)) Bun.sleepSync(1);
  else if (idle > AWAKE_MS || (isSlow && idle > 0)) nap();
  else yieldCpu();
}
