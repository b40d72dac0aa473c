// Releasing GPU resources without hanging. CUDA's own frees wait for all running kernels, with no deadline.
import { CUDART, libcudart } from "../../ffi/cudart";
import { checkRelease } from "./runtime";

/** How long a stream gets to run dry after a collective on it has failed. */
const GRACE_MS = 1000;

/** Streams that were still running after that. They are not destroyed while they are here. */
const stuck = new Set<number>();
const postponed: { readonly name: string; readonly free: () => number }[] = [];

function isRunning(stream: number): boolean {
  return libcudart.raw.cudaStreamQuery(stream) === CUDART.cudaErrorNotReady;
}

export function isStuck(stream: number): boolean {
  return stuck.has(stream);
}

/** Gives a failed stream a moment to finish. If it does not, nothing is freed until it has. */
export function waitOrMarkStuck(stream: number): void {
  const deadline = performance.now() + GRACE_MS;
  while (isRunning(stream) && performance.now() < deadline) Bun.sleepSync(1);
  if (isRunning(stream)) stuck.add(stream);
}

/** Runs a CUDA call that frees something: now, or with the first one that finds no stream stuck. */
export function freeSafely(name: string, free: () => number): void {
  postponed.push({ name, free });
  for (const stream of stuck) if (!isRunning(stream)) stuck.delete(stream);
  while (stuck.size === 0 && postponed.length > 0) {
    const next = postponed.shift()!;
    checkRelease(next.name, next.free());
  }
}
