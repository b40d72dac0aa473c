// Releasing GPU resources without hanging. CUDA's own frees wait for all running work, with no deadline.
import { CUDART, libcudart } from "../../ffi/cudart";
import { holdLaunches } from "./launch-lock";
import { checkRelease } from "./runtime";

/** How long a stream gets to run dry after a collective on it has failed. */
const GRACE_MS = 1000;
/** How long a free waits for other threads to end their launches. */
const FREE_PATIENCE_MS = 20;

/** The streams that may wait for a peer, by handle, each with a wait of its own that has a deadline. */
export const dependentStreams = new Map<number, () => void>();

/** The handles of all of this thread's streams. */
export const openStreams = new Set<number>();

/** Captures and NCCL groups, whose work has its addresses but is not on a stream yet. Nothing is freed meanwhile. */
export const openScopes = new Set<object>();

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

/** Whether no work of this thread can still touch memory that was closed, even through another array or from another GPU. */
export function isAllWorkDone(): boolean {
  if (openScopes.size > 0) return false;
  for (const stream of openStreams) if (libcudart.raw.cudaStreamQuery(stream) !== 0) return false;
  return !stuck.values().some(isRunning);
}

/** Gives a failed stream a moment to finish. If it does not, nothing is freed until it has. */
export function waitOrMarkStuck(stream: number): void {
  const deadline = performance.now() + GRACE_MS;
  while (isRunning(stream) && performance.now() < deadline) Bun.sleepSync(1);
  if (isRunning(stream)) stuck.add(stream);
}

/** For a CUDA call that will wait for all running kernels, where no deadline reaches. */
export function drainDependents(): void {
  if (openScopes.size === 0) for (const [stream, drain] of dependentStreams) if (isRunning(stream)) drain();
}

/**
 * Runs a CUDA call that frees something: now, or with the first one that finds no stream stuck, no scope open and no
 * threads in the middle of a launch.
 */
export function freeSafely(name: string, free: () => number): void {
  postponed.push({ name, free });
  freePostponed();
}

export function freePostponed(): void {
  if (openScopes.size > 0 || postponed.length === 0) return;
  drainDependents();
  for (const stream of stuck) if (!isRunning(stream)) stuck.delete(stream);
  using lock = holdLaunches(FREE_PATIENCE_MS);
  while (lock && stuck.size === 0 && postponed.length > 0) {
    const next = postponed.shift()!;
    checkRelease(next.name, next.free());
  }
}

// Exported memory is freed in two moves: importers unmap what has been retired, and then its owner frees it.

/** A process that makes no more calls still does its part, if its event loop runs. */
const IDLE_RECLAIM_MS = 500;

export interface Reclaimer {
  /** Whether there is anything to release now. It is cheap. */
  isDue(): boolean;
  reclaim(): void;
}

const reclaimers: Reclaimer[] = [];
let timer: Timer | undefined;

/** Importers go first, because they may be in this process. */
export function addReclaimer(reclaimer: Reclaimer, isImporter: boolean): void {
  if (reclaimers.includes(reclaimer)) return;
  if (isImporter) reclaimers.unshift(reclaimer);
  else reclaimers.push(reclaimer);
  timer ??= setInterval(reclaim, IDLE_RECLAIM_MS).unref();
}

export function removeReclaimer(reclaimer: Reclaimer): void {
  if (reclaimers.includes(reclaimer)) reclaimers.splice(reclaimers.indexOf(reclaimer), 1);
  if (reclaimers.length > 0) return;
  clearInterval(timer);
  timer = undefined;
}

/** Releases what can be. Unless it `mayWait`, it does nothing while a stream is waiting for a peer. */
export function reclaim(mayWait = false): void {
  for (let i = 0; i < reclaimers.length; i++) {
    if (reclaimers[i]!.isDue() && (mayWait || canFreeAtOnce())) reclaimers[i]!.reclaim();
  }
}
