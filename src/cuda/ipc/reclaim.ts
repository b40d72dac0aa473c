// Exported memory is freed in two moves: importers unmap what has been retired, and then its owner frees it.
import { canFreeAtOnce } from "../release";

/** A process that makes no more calls still does its part, if its event loop runs. */
const IDLE_SWEEP_MS = 500;

export interface Sweeper {
  /** Whether there is anything to release now. It is cheap. */
  isDue(): boolean;
  sweep(): void;
}

const sweepers: Sweeper[] = [];
let timer: Timer | undefined;

/** Importers go first, because they may be in this process. */
export function addSweeper(sweeper: Sweeper, isImporter: boolean): void {
  if (sweepers.includes(sweeper)) return;
  if (isImporter) sweepers.unshift(sweeper);
  else sweepers.push(sweeper);
  timer ??= setInterval(sweep, IDLE_SWEEP_MS).unref();
}

export function removeSweeper(sweeper: Sweeper): void {
  if (sweepers.includes(sweeper)) sweepers.splice(sweepers.indexOf(sweeper), 1);
  if (sweepers.length > 0) return;
  clearInterval(timer);
  timer = undefined;
}

/** Releases what can be. Unless it `mayWait`, it does nothing while a stream is waiting for a peer. */
export function sweep(mayWait = false): void {
  for (let i = 0; i < sweepers.length; i++) {
    if (sweepers[i]!.isDue() && (mayWait || canFreeAtOnce())) sweepers[i]!.sweep();
  }
}
