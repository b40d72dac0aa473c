// Exported memory is freed in two moves: importers unmap what has been retired, and then its owner frees it.
import { canFreeAtOnce } from "../release";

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
