// Bun runs a signal's listeners from the event loop, which a script that makes blocking calls may never reach. So the
// signals that it listens for are noted natively, and a blocking call runs the listeners if the event loop is late.
import { constants } from "node:os";
import { BuncclError, hasCode, note, usageError } from "../core/error";
import type { SignalHook } from "./signal-hook";

const ENDING: readonly NodeJS.Signals[] = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"];
const SIGNALS: readonly NodeJS.Signals[] = [...ENDING, "SIGUSR1", "SIGUSR2"];
/** It is ignored by default, so a listener of ours changes nothing. */
const WAKE = "SIGURG";

/** How long the event loop has to run the listeners. Open MPI 5's launcher kills a rank 250 ms after SIGTERM. */
const patienceMs = (): number => (process.env.OMPI_COMM_WORLD_SIZE ? 20 : 2000);
/** After SIGTERM, how long blocking calls may keep a listener's work from the event loop. Schedulers allow 30 s. */
const LAST_CALL_MS = 15_000;
/** A signal for the whole job may end one rank before it reaches another. */
const SKEW_MS = 200;
/** How long the listeners' work may outlast the script. */
const SAVE_MS = 60_000;

/**
 * A byte for each of `SIGNALS` that has come, and then one that stays set while anything else here is to be done. A call
 * reads them as two words. The handler may run on any thread, but nothing here depends on the order of two bytes.
 */
let pending: Int32Array = new Int32Array(2);
let pendingBytes: Uint8Array;
const BUSY = SIGNALS.length;
const hooked = new Set<NodeJS.Signals>();
let native: SignalHook | undefined;
let isWatching = false;
let isInListener = false;
let listenerRuns = 0;
let isInOperator = false;
let isHolding = false;
let noticedAt: number | undefined;
let interruption: { readonly signal: NodeJS.Signals; at: number } | undefined;
let awaitedFor: unknown;

/** Hooks the signals that the script listens for, now or later. One that has no listeners pays nothing. */
export function watchSignals(): void {
  if (isWatching || !Bun.isMainThread) return;
  isWatching = true;
  for (const signal of SIGNALS) if (process.listenerCount(signal) > 0) hook(signal);
  process.on("newListener", (name, listener) => {
    const signal = name as NodeJS.Signals;
    if (!SIGNALS.includes(signal) || listener === placeholder || process.listenerCount(signal) > 0) return;
    // This event comes before Bun installs its handler for a first listener, which would replace the hook.
    process.on(signal, placeholder);
    queueMicrotask(() => process.off(signal, placeholder));
    hook(signal);
  });
}

function placeholder(): void {}

function hook(signal: NodeJS.Signals): void {
  if (!native) {
    try {
      native = (require("./signal-hook") as typeof import("./signal-hook")).openSignalHook(constants.signals[WAKE]);
    } catch (error) {
      note(`Listeners for ${signal} cannot run during blocking calls: ${(error as Error).message}`);
      return;
    }
    pending = native.pending;
    pendingBytes = new Uint8Array(pending.buffer);
    process.on(WAKE, fromEventLoop);
    // Bun neither emits `removeListener` here, nor removes a handler that is not its own.
    for (const name of ["off", "removeListener", "removeAllListeners"] as const) {
      const remove = process[name];
      process[name] = (...args: unknown[]) => {
        Reflect.apply(remove, process, args);
        unhookUnheard();
        return process;
      };
    }
  }
  native.hook(constants.signals[signal], SIGNALS.indexOf(signal));
  hooked.add(signal);
}

/** A signal whose last listener has gone ends the process again, even if it came a moment ago. */
function unhookUnheard(): void {
  for (const signal of hooked) {
    if (process.listenerCount(signal) > 0) continue;
    hooked.delete(signal);
    native!.unhook(constants.signals[signal]);
    if (take(signal)) process.kill(process.pid, signal);
  }
}

function fromEventLoop(): void {
  noticedAt = interruption = undefined;
  pendingBytes[BUSY] = 0;
  for (const signal of SIGNALS) if (take(signal)) emit(signal);
}

export function hasSignal(): boolean {
  return (pending[0]! | pending[1]!) !== 0;
}

/** A number for this run of a listener that has interrupted a call, or 0 outside one. */
export function listenerRun(): number {
  return isInListener ? listenerRuns : 0;
}

/** Call before a blocking call starts. It may run the script's listeners, and throw. */
export function heedSignals(): void {
  if (!hasSignal()) return;
  refuseInListener();
  heedSignalsInWait();
}

/** The same for a wait, which a listener may be the one to make, as when it reads an array from a GPU. */
export function heedSignalsInWait(): void {
  if (!hasSignal() || isInListener) return;
  const now = performance.now();
  noticedAt ??= now;
  if (now - noticedAt < patienceMs()) return;
  runListeners();
  if (!interruption || now < interruption.at) return;
  // The script may make more calls as it unwinds.
  interruption.at = now + LAST_CALL_MS;
  const message = `${interruption.signal} ended a blocking call, so that its listener can finish on the event loop.`;
  throw new BuncclError("interrupted", message);
}

/** Call before a blocking call throws a failure, which may end the process. */
export function heedSignalsBefore(failure: unknown): void {
  if (!native || isInListener) return;
  const mayBeComing =
    failure !== awaitedFor && followsFromSignal(failure) && ENDING.some((signal) => process.listenerCount(signal) > 0);
  awaitedFor = failure;
  for (let waited = 0; mayBeComing && !isHolding && !hasSignal() && waited < SKEW_MS; waited++) Bun.sleepSync(1);
  if (hasSignal()) runListeners();
}

/** The call that a listener has interrupted still has its request and its place in the order of calls. */
export function refuseInListener(): void {
  if (!isInListener) return;
  if (isInOperator) throw usageError("An operator runs in the middle of a call, so it cannot make calls itself.");
  throw usageError(
    "This signal's listener has interrupted a blocking call, so it cannot make calls itself. " +
      "Let it set a flag, and act on that between calls.",
  );
}

/** A defined operator interrupts a call as a listener does, and the same things are refused or put off. */
export function runAsOperator(action: () => void): void {
  const wasInListener = isInListener;
  isInListener = isInOperator = true;
  listenerRuns++;
  try {
    action();
  } finally {
    [isInListener, isInOperator] = [wasInListener, false];
  }
}

/** Whether `close` was put off, because the call that a listener has interrupted still needs what it would release. */
export function isPutOff(close: () => void): boolean {
  if (isInListener) setImmediate(close);
  return isInListener;
}

function runListeners(): void {
  pendingBytes[BUSY] = 1;
  for (const signal of SIGNALS) {
    if (!take(signal)) continue;
    const asyncs = process.listeners(signal).filter(({ constructor: kind }) => kind.name === "AsyncFunction");
    const mayInterrupt = signal === "SIGTERM" || (asyncs.length > 0 && ENDING.includes(signal));
    const awaits = asyncs.some((listener) => /\bawait\b|\[native code]/.test(String(listener)));
    const before = mayInterrupt && !awaits ? countWork() : undefined;
    isInListener = true;
    listenerRuns++;
    try {
      emit(signal);
    } finally {
      isInListener = false;
    }
    // Listeners that have finished, as one that sets a flag has, leave the script to stop in its own time.
    if (!mayInterrupt || (before !== undefined && countWork() === before + asyncs.length)) continue;
    if (asyncs.length > 0) interruption = { signal, at: 0 };
    else interruption ??= { signal, at: performance.now() + LAST_CALL_MS };
  }
  if (interruption) return;
  noticedAt = undefined;
  pendingBytes[BUSY] = 0;
}

/** Promises and timers, of which an async function makes one itself. Bun tells of no other work for the event loop. */
function countWork(): number {
  const counts = (require("bun:jsc") as typeof import("bun:jsc")).heapStats().objectTypeCounts;
  return (counts.Promise ?? 0) + (counts.Timeout ?? 0) + (counts.Immediate ?? 0);
}

function take(signal: NodeJS.Signals): boolean {
  return Atomics.exchange(pendingBytes, SIGNALS.indexOf(signal), 0) !== 0;
}

function emit(signal: NodeJS.Signals): void {
  process.off(signal, placeholder);
  if (ENDING.includes(signal)) holdExit(signal);
  const emitter: NodeJS.EventEmitter = process;
  if (!emitter.emit(signal, signal, constants.signals[signal])) process.kill(process.pid, signal);
  unhookUnheard();
}

/** As ranks leave, the others' calls fail. Left uncaught, that would end a process whose listener is still saving. */
function holdExit(signal: NodeJS.Signals): void {
  if (isHolding) return;
  isHolding = true;
  const emitter: NodeJS.EventEmitter = process;
  for (const event of ["uncaughtException", "unhandledRejection"]) {
    if (emitter.listenerCount(event) > 0) continue;
    emitter.on(event, (error: Error) => {
      if (emitter.listenerCount(event) > 1) return;
      if (!followsFromSignal(error)) {
        console.error(error);
        process.exit(1);
      }
      if (!hasCode(error, "interrupted")) note(error.message);
      process.exitCode = 128 + constants.signals[signal];
      setTimeout(() => process.exit(), SAVE_MS).unref();
    });
  }
}

function followsFromSignal(error: unknown): boolean {
  if (error instanceof SuppressedError) return followsFromSignal(error.suppressed);
  return hasCode(error, "peer-lost", "interrupted") || (error instanceof Error && followsFromSignal(error.cause));
}
