import { CUDART } from "../../ffi/cudart";
import type { BuncclError } from "../core/error";
import { turnIfDue } from "../core/event-loop";
import type { Steps } from "../core/operation";
import { WaitClock } from "../core/wait-clock";
import { yieldCpu } from "../host/wait";
import { cudaError } from "./runtime";

/** A wait that has lasted this long sleeps between polls. */
const AWAKE_MS = 50;
/** A short call ends within this, which is less than a turn of the event loop would add to it. */
const SPIN_MS = 0.05;

/** Watches over GPU work that depends on peers, and so could fail, or never end. */
export interface StreamWatchdog {
  readonly closed: boolean;
  /** Throws if the work has failed, or is overdue after the host has waited this many milliseconds. */
  check(waited: number): void;
  /** Whether work that has ended may yet turn out to be of a call that the peers did not make. It may throw as `check` does. */
  isAhead?(): boolean;
  /** What has cut the work short, if it may let later waits pass. */
  readonly failure?: BuncclError | undefined;
  /** Whether it does so, because the caller knows. */
  readonly isSurfaced?: boolean;
}

/** The waits under way whose failure does not reach the caller there and then: before freeing, and behind a promise. */
export const unreported = { drains: 0, polls: 0 };

/** Polls until GPU work is ready. CUDA's own blocking waits cannot be given a deadline. */
export function* untilReady(isReady: () => boolean, watchdogs: Set<StreamWatchdog>): Steps {
  for (const clock = new WaitClock(); ; yield) {
    const ready = isReady();
    const waited = ready ? 0 : clock.read();
    for (const watchdog of watchdogs) {
      if (watchdog.closed) watchdogs.delete(watchdog);
      else watchdog.check(waited);
    }
    if (ready) return;
  }
}

/** Whether the results of work that has ended may be read. */
export function isConfirmed(watchdogs: Set<StreamWatchdog>): boolean {
  for (const watchdog of watchdogs) if (!watchdog.closed && watchdog.isAhead?.()) return false;
  return true;
}

export function block(wait: Steps): void {
  const start = performance.now();
  while (!wait.next().done) {
    if (performance.now() - start < AWAKE_MS) yieldCpu();
    else Bun.sleepSync(1);
  }
}

/** The same, with the event loop running. It throws a failure that came meanwhile, even if another wait has too. */
export async function poll(wait: Steps, watchdogs: Set<StreamWatchdog>): Promise<void> {
  const concerned = [...watchdogs].filter(({ closed, isSurfaced }) => !closed && !isSurfaced);
  const isDone = (): boolean | undefined => {
    unreported.polls++;
    try {
      return wait.next().done;
    } finally {
      unreported.polls--;
    }
  };
  const start = performance.now();
  // The caller's own code goes first.
  await undefined;
  while (!isDone()) {
    const waited = performance.now() - start;
    if (waited > SPIN_MS) await (waited < AWAKE_MS ? new Promise(setImmediate) : Bun.sleep(1));
  }
  for (const { failure } of concerned) if (failure) throw failure;
  await turnIfDue();
}

export function isReady(name: string, status: number): boolean {
  if (status !== 0 && status !== CUDART.cudaErrorNotReady) throw cudaError(name, status);
  return status === 0;
}
