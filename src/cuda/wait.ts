import { CUDART } from "../../ffi/cudart";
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

/** Polls a CUDA query until it is ready. CUDA's own blocking waits cannot be given a deadline. */
export function waitUntilReady(name: string, query: () => number, supervisors: Set<Supervisor>): void {
  const start = performance.now();
  for (;;) {
    const ready = isReady(name, query());
    const waited = ready ? 0 : performance.now() - start;
    for (const supervisor of supervisors) {
      if (supervisor.closed) supervisors.delete(supervisor);
      else supervisor.check(waited);
    }
    if (ready) return;
    if (waited < AWAKE_MS) yieldCpu();
    else Bun.sleepSync(1);
  }
}

export function isReady(name: string, status: number): boolean {
  if (status !== 0 && status !== CUDART.cudaErrorNotReady) throw cudaError(name, status);
  return status === 0;
}
