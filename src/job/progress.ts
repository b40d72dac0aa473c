// How operations make progress: spun by a blocking call, polled between turns of the event loop, or lent to a thread.

import { noFTL } from "bun:jsc";
import type { TypedArray } from "../core/element";
import { noteTurn } from "../core/event-loop";
import { type NativeOperation, type Operation, progress } from "../core/operation";
import { WaitClock } from "../core/wait-clock";
import { hasSignal, heedSignalsInWait, refuseInListener } from "../host/signals";
import { dozeFor, nap, pollAfter, yieldCpu } from "../host/wait";
import type { Expected, SharedState } from "./control/shared-state";
import type { WaitInfo, Watchdog } from "./health/watchdog";
import { countPending, forget, lend, recall } from "./lending";
import type { Lendable, LendingQueue } from "./progress-thread";

/** After this long without progress, a wait that nothing can wake takes naps. */
const AWAKE_MS = 2;
/** A helper may wait for hours, and must leave the CPU to those that work. */
export const DORMANT_MS = 100;
/** How often a stalled operation looks at its peers. */
const INSPECT_MS = 1;
/** How long asynchronous work may keep the event loop waiting, if its operations allow. */
const TURN_MS = 0.5;
/** A shorter stall is not worth a turn of the event loop. */
const STALL_MS = 0.1;
/** Rounds of polling between visits to the scheduler, while several queues are blocked on. */
const SPIN_ROUNDS = 64;
/** The same for one operation that polls a network. */
const POLLS = 6;
/** Each alarm takes a thread, so more queues than this are polled. */
const MOST_ALARMS = 16;

/** One call's place in a queue. */
export abstract class QueuedOp implements Lendable {
  done = true;
  error: unknown;
  /** An operation in another queue that must finish before this one starts. */
  after: QueuedOp | undefined;
  onDone: (() => void) | undefined;
  /** Its own deadline, in place of the communicator's. */
  timeout: number | undefined;
  /** For such a one, the time that it has spent behind others that were stalled. */
  heldUp: WaitClock | undefined;
  /** Whether the fast path has begun it, or the progress thread may have. Its queue then has to take the rest, if only to abandon that. */
  hasBegun = false;
  native: NativeOperation | undefined;
  isDetached = false;
  lendableBytes = 0;

  /** Of its data, if that is on the host. */
  abstract get hostBytes(): number;

  abstract get hostArrays(): readonly TypedArray[] | undefined;

  /** Notes its buffers' sizes, unless it has already. */
  abstract measureBuffers(): void;

  /** Throws if its buffers have been taken away while it waited. */
  abstract checkBuffers(): void;
}

/** The queues that are not empty, in every communicator of this process. */
const active: OpQueue<QueuedOp>[] = [];
let isProgressing = false;
let isDriven = false;
/** While asynchronous calls are idle: the timer for the next turn, and what brings that forward. */
let timer: Timer | undefined;
let alarms: Disposable | undefined;
/** How many queued operations have ended. */
let ended = 0;
/** The operation whose code is running. It may itself wait, as for a GPU. */
let running: QueuedOp | undefined;

/** Things to do whenever a wait has gone on for a while. A peer may be waiting for one of them. */
export const idleHooks = new Set<() => void>();

/** Operations that run one after another: a communicator's collectives, or its transfers to or from one peer. */
export abstract class OpQueue<T extends QueuedOp> implements LendingQueue<T> {
  /** What it last waited for in shared memory, once it is dormant. */
  expected: Expected | undefined;
  /** Whether its last long wait had a deadline. One that has none is expected to be idle, and sleeps for longer. */
  hasDeadline = true;
  protected readonly watchdog: Watchdog;
  readonly #shared: SharedState;
  readonly #ops: T[] = [];
  #operation: Operation | undefined;
  #lastPosition = Number.NaN;
  /** The part of `progress` that this queue's operations made. Another's must not put off its deadline. */
  #ownProgress = 0;
  readonly #stalled = new WaitClock();
  #inspectedAt = 0;

  protected constructor(watchdog: Watchdog, shared: SharedState) {
    this.watchdog = watchdog;
    this.#shared = shared;
    // A wait gains nothing from the JIT's last tier, whose work takes a core from some rank that is waited for.
    for (const method of [this.#wait, this.#inspect, this.#advance]) noFTL(method);
  }

  protected abstract start(op: T): Operation;

  /** A number that changes whenever the current operation has moved in shared memory. */
  protected abstract get position(): number;

  protected abstract get waitInfo(): WaitInfo;

  /** The rest of a call as machine code, if there is such a thing. It has not been started unless it is the first. */
  protected toNative?(op: T, started: Operation | undefined): NativeOperation | undefined;

  get ops(): readonly T[] {
    return this.#ops;
  }

  nativeOf(op: T): NativeOperation | undefined {
    if (op.native || op.after) return op.native;
    const started = op === this.#ops[0] ? this.#operation : undefined;
    if (op.hasBegun && !started) return undefined;
    op.native = this.toNative?.(op, started);
    if (op.native && started) this.#operation = op.native;
    op.hasBegun ||= op.native !== undefined;
    return op.native;
  }

  get queued(): number {
    return this.#ops.length;
  }

  /** Blocks the thread until the operation, and all before it, have finished. */
  run(op: T): void {
    if (active.length > 0) {
      this.add(op);
      waitFor(op);
      if (op.error) throw this.watchdog.surface(op.error);
      return;
    }
    op.after = undefined;
    let operation: Operation | undefined;
    running = op;
    try {
      operation = this.start(op);
      if (!operation.advance()) this.#wait(operation);
    } catch (error) {
      running = undefined;
      throw this.watchdog.surface(this.#giveUp(operation, error));
    }
    running = undefined;
  }

  /** Queues the operation. It moves during `waitFor`, or once `drive` has been called. */
  add(op: T): void {
    op.done = false;
    op.error = op.heldUp = undefined;
    op.lendableBytes = op.onDone ? op.hostBytes : 0;
    countPending(op.lendableBytes, 1);
    if (this.#ops.push(op) === 1) active.push(this as OpQueue<QueuedOp>);
  }

  /** Gives up the CPU for a moment, if the operation waits for a word in shared memory. */
  rest(): boolean {
    return this.#shared.rest(false);
  }

  measureBuffers(): void {
    for (const op of this.#ops) op.measureBuffers();
  }

  /** Ends every queued operation with this error. */
  cancel(error: unknown): void {
    recall();
    this.#operation?.abandon?.();
    while (this.#ops.length > 0) this.#end(error);
  }

  /** Does what can be done without waiting, and returns the milliseconds for which nothing has moved. */
  progress(paced: boolean, looks: boolean, skipsLent: boolean): number {
    const shared = this.#shared;
    const { spins } = shared;
    if (active.length > 1) shared.spins = 0;
    shared.isPaced = paced;
    try {
      while (this.#ops.length > 0) {
        const op = this.#ops[0]!;
        if (op.after?.done === false) return Number.POSITIVE_INFINITY;
        if (skipsLent && op.native?.isDone === false) return 0;
        running = op;
        op.checkBuffers();
        if (!this.#operation && !op.hasBegun) this.watchdog.check();
        this.#operation ??= this.start(op);
        if (!this.#advance(this.#operation)) {
          const idle = looks ? this.#inspect() : 0;
          this.expected = idle > DORMANT_MS ? shared.takeExpected() : undefined;
          return idle;
        }
        this.#end(undefined);
      }
    } catch (error) {
      this.#end(this.#giveUp(this.#operation, error));
    } finally {
      running = undefined;
      shared.spins = spins;
      shared.isPaced = false;
    }
    return 0;
  }

  #wait(operation: Operation): void {
    this.#lastPosition = Number.NaN;
    do {
      const idle = this.#inspect();
      const isTired = 1000 * idle > this.#shared.awakeMicroseconds;
      if (this.#shared.rest(isTired, dozeFor(idle, this.hasDeadline))) continue;
      const { isSlow } = this.waitInfo;
      for (let polls = isTired || isSlow || this.#shared.spins === 0 ? 0 : POLLS; polls > 0; polls--)
        if (this.#advance(operation)) return;
      rest(idle, isSlow);
    } while (!this.#advance(operation));
  }

  #advance(operation: Operation): boolean {
    const before = progress.count;
    const isDone = operation.advance();
    this.#ownProgress += progress.count - before;
    return isDone;
  }

  /** Returns the milliseconds for which the operation has not moved, and throws if it never will. */
  #inspect(): number {
    this.#shared.keepApart();
    const position = this.position + this.#ownProgress;
    if (position !== this.#lastPosition) {
      const isFirst = Number.isNaN(this.#lastPosition);
      this.#lastPosition = position;
      const isTired = this.#shared.isTired && isFirst;
      this.#stalled.restart(isTired ? AWAKE_MS : 0);
      this.#inspectedAt = 0;
      if (!isTired) return 0;
    }
    const idle = this.#stalled.read();
    if (idle - this.#inspectedAt > INSPECT_MS) {
      this.#inspectedAt = idle;
      for (const hook of idleHooks) hook();
      heedSignalsInCall();
      const { waitInfo } = this;
      const watchdog = waitInfo.watchdog ?? this.watchdog;
      const deadline = this.#deadline(running?.timeout ?? watchdog.timeout);
      this.hasDeadline = Number.isFinite(deadline);
      watchdog.inspect(waitInfo, idle, deadline);
    }
    return idle;
  }

  /** A call's own deadline holds while it waits behind others, too. */
  #deadline(ofFirst: number): number {
    let deadline = ofFirst;
    for (const op of this.#ops) {
      if (op.timeout === undefined || op.timeout >= deadline) continue;
      op.heldUp ??= new WaitClock();
      if (op.heldUp.read() > op.timeout) deadline = op.timeout;
    }
    return deadline;
  }

  #giveUp(operation: Operation | undefined, error: unknown): unknown {
    const failure = this.watchdog.fail(error);
    operation?.abandon?.();
    return failure;
  }

  #end(error: unknown): void {
    const op = this.#ops.shift()!;
    if (this.#ops.length === 0) {
      active.copyWithin(active.indexOf(this as OpQueue<QueuedOp>), active.indexOf(this as OpQueue<QueuedOp>) + 1);
      active.pop();
    }
    this.#operation = undefined;
    this.#lastPosition = Number.NaN;
    ended++;
    if (alarms) wake();
    op.done = true;
    op.error = error;
    op.after = undefined;
    countPending(op.lendableBytes, -1);
    forget(op);
    op.onDone?.();
  }
}

/** For every wait within a call. A listener is the script's own code, which may take away even a blocking call's buffers. */
export function heedSignalsInCall(): void {
  if (!hasSignal()) return;
  const op = running;
  op?.measureBuffers();
  for (const queue of active) queue.measureBuffers();
  heedSignalsInWait();
  op?.checkBuffers();
}

/** Whether the code that runs is a queued operation's, whose errors may wait long in a promise. */
export function isInQueuedOp(): boolean {
  return isProgressing;
}

/** Whether the call that runs has a deadline of its own, which only a wait on the host can keep. */
export function hasOwnDeadline(): boolean {
  return running?.timeout !== undefined;
}

export function hasQueuedOps(): boolean {
  return active.length > 0;
}

/** Gives every queue a turn. Returns the milliseconds for which none has moved. */
export function progressAll(paced = false, looks = true, skipsLent = false): number {
  // An operation may itself wait for a GPU, and that wait must not re-enter it.
  if (isProgressing) return 0;
  isProgressing = true;
  recall();
  let idle = Number.POSITIVE_INFINITY;
  try {
    for (let i = 0; i < active.length; ) {
      const queue = active[i]!;
      idle = Math.min(idle, queue.progress(paced, looks, skipsLent));
      if (active[i] === queue) i++;
    }
  } finally {
    isProgressing = false;
  }
  return idle;
}

/** Blocks the thread until a queued operation has finished, whether or not it failed. Every other queue moves too. */
export function waitFor(op: QueuedOp, spins = false): void {
  // No queue moves until a listener that has interrupted one returns.
  if (isProgressing && !op.done) refuseInListener();
  for (let round = 1; !op.done; round++) {
    const looks = !spins || round % SPIN_ROUNDS === 0;
    const idle = progressAll(false, looks);
    if (looks && !op.done) rest(idle);
  }
  if (!isProgressing) lend(active);
}

/** Starts the queued operations, and keeps them moving between turns of the event loop until none is left. */
export function drive(): void {
  progressAll(true, true, true);
  if (!isProgressing) lend(active);
  if (timer) wake();
  if (isDriven || active.length === 0) return;
  isDriven = true;
  setImmediate(turn);
}

function wake(): void {
  alarms?.[Symbol.dispose]();
  if (timer) setImmediate(turn);
  clearTimeout(timer);
  alarms = timer = undefined;
}

/** Returns whether a peer's next move would wake the event loop. */
function setAlarms(): boolean {
  const all = active.map(({ expected }) => expected).filter((expected) => expected !== undefined);
  if (all.length < active.length || all.length > MOST_ALARMS) return false;
  alarms ??= (require("./dozing") as typeof import("./dozing")).wakeOnAny(all, wake);
  return alarms !== undefined;
}

const hasDeadline = (queue: OpQueue<QueuedOp>): boolean => queue.hasDeadline;

function turn(): void {
  timer = undefined;
  noteTurn();
  const [end, endedBefore] = [performance.now() + TURN_MS, ended];
  let [idle, goesOn] = [0, true];
  while (goesOn && active.length > 0 && performance.now() < end) {
    const before = progress.count;
    idle = progressAll(true);
    if (idle === 0 || progress.count !== before || active.length === 0) continue;
    // What the script does about a call that has ended may be what the others wait for.
    goesOn = ended === endedBefore && idle < STALL_MS;
    if (idle <= AWAKE_MS && !(active.length === 1 && active[0]!.rest())) yieldCpu();
  }
  isDriven = active.length > 0;
  if (!isDriven) return;
  if (idle <= DORMANT_MS && alarms) wake();
  if (idle <= AWAKE_MS) setImmediate(turn);
  else if (!Number.isFinite(idle)) timer = setTimeout(turn, 1);
  else timer = setTimeout(turn, setAlarms() ? dozeFor(idle, active.some(hasDeadline)) : pollAfter(idle));
  lend(active);
}

/** After `idle` milliseconds without progress. */
function rest(idle: number, isSlow = false): void {
  if (idle > DORMANT_MS && Number.isFinite(idle)) Bun.sleepSync(pollAfter(idle));
  else if (idle > AWAKE_MS || (isSlow && idle > 0)) nap();
  else yieldCpu();
}
