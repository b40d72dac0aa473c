import { CUDART } from "../../ffi/cudart";
import type { Steps } from "../core/operation";
import { yieldCpu } from "../host/wait";
import { cudaError } from "./runtime";

/** A wait that has lasted this long sleeps between polls. */
const AWAKE_MS = 50;

/** Watches over GPU work that depends on peers, and so could fail, or never end. */
export interface Supervisor {
  readonly closed: boolean;
  /** Throws if the work has failed, or is overdue after the host has waited this many milliseconds. */
  check(waited: number): void;
}

/** While this is above 0, a wait is one before freeing, whose failure does not reach the caller. */
export const draining = { depth: 0 };

/** Polls until GPU work is ready. CUDA's own blocking waits cannot be given a deadline. */
export function* untilReady(isReady: () => boolean, supervisors: Set<Supervisor>): Steps {
  for (const start = performance.now(); ; yield) {
    const ready = isReady();
    const waited = ready ? 0 : performance.now() - start;
    for (const supervisor of supervisors) {
      if (supervisor.closed) supervisors.delete(supervisor);
      else supervisor.check(waited);
    }
    if (ready) return;
  }
}

export function block(wait: Steps): void {
  const start = performance.now();
  while (!wait.next().done) {
    if (performance.now() - start < AWAKE_MS) yieldCpu();
    else Bun.sleepSync(1);
  }
}

/** The same, with the event loop running. */
export async function poll(wait: Steps): Promise<void> {
  const start = performance.now();
  while (!wait.next().done) await (performance.now() - start < AWAKE_MS ? new Promise(setImmediate) : Bun.sleep(1));
}

export function isReady(name: string, status: number): boolean {
  if (status !== 0 && status !== CUDART.cudaErrorNotReady) throw cudaError(name, status);
  return status === 0;
}
