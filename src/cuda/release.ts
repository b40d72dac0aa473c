// Releasing GPU resources without hanging. CUDA's own frees wait for all running work, with no deadline.
import { CUDART, libcudart } from "../../ffi/cudart";
import { usageError } from "../core/error";
import { checkRelease } from "./runtime";

/** How long a stream gets to run dry after a collective on it has failed. */
const GRACE_MS = 1000;

/** The streams that may wait for a peer, by handle, each with a wait of its own that has a deadline. */
export const dependentStreams = new Map<number, () => void>();

/** Captures and NCCL groups, whose work has its addresses but is not on a stream yet. Nothing is freed meanwhile. */
export const openScopes = new Set<object>();

/** How many of the caller's NCCL groups are open, and how many asynchronous calls could put their work into one. */
export const ncclGroups = { count: 0, pendingCalls: 0 };

/** NCCL would put off its part of a collective until the group's end, and our kernels around it would not wait. */
export function refuseInNcclGroup(): void {
  if (ncclGroups.count === 0) return;
  throw usageError("bunccl/nccl's group() is for the calls of an NcclCommunicator. To fuse all-reduces, pass a list.");
}

/** Streams that were still running after their grace. They are not destroyed while they are here. */
const stuck = new Set<number>();
const postponed: { readonly name: string; readonly free: () => number }[] = [];

function isRunning(stream: number): boolean {
  return libcudart.raw.cudaStreamQuery(stream) === CUDART.cudaErrorNotReady;
}

export function isStuck(stream: number): boolean {
  return stuck.has(stream);
}

/** Whether a free would not have to wait for any peer. */
export function canFreeAtOnce(): boolean {
  return openScopes.size === 0 && !dependentStreams.keys().some(isRunning);
}

/** Gives a failed stream a moment to finish. If it does not, nothing is freed until it has. */
export function waitOrMarkStuck(stream: number): void {
  const deadline = performance.now() + GRACE_MS;
  while (isRunning(stream) && performance.now() < deadline) Bun.sleepSync(1);
  if (isRunning(stream)) stuck.add(stream);
}

/** Runs a CUDA call that frees something: now, or with the first one that finds no stream stuck and no scope open. */
export function freeSafely(name: string, free: () => number): void {
  postponed.push({ name, free });
  freePostponed();
}

export function freePostponed(): void {
  if (openScopes.size > 0 || postponed.length === 0) return;
  for (const [stream, drain] of dependentStreams) if (isRunning(stream)) drain();
  for (const stream of stuck) if (!isRunning(stream)) stuck.delete(stream);
  while (stuck.size === 0 && postponed.length > 0) {
    const next = postponed.shift()!;
    checkRelease(next.name, next.free());
  }
}
