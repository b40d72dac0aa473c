// When pending calls go to the progress thread. A job that leaves no long call pending never loads that.
import { KiB, MiB } from "../core/size";
import type { Lendable, LendingQueue, ProgressThread } from "./progress-thread";

/** A shorter call is over in about the time that it takes to lend it. */
const LONG_BYTES = 512 * KiB;
/** From here on that time hardly counts, even if the script only awaits the call. */
const VERY_LONG_BYTES = 16 * MiB;
/** Between the two, calls are lent until the script has only awaited them so many times in a row. */
const CREDIT = 4;
/** It must have been away this long at a stretch, for the thread to have repaid its cost. */
const AWAY_MS = 2;

let thread: ProgressThread | undefined;
let [long, veryLong, credit] = [0, 0, CREDIT];
let haveChanged = true;
let leftAt = Number.POSITIVE_INFINITY;

/** Counts a queued call's `lendableBytes` in, with 1, or out, with -1. */
export function countPending(bytes: number, change: 1 | -1): void {
  haveChanged = true;
  if (bytes < LONG_BYTES) return;
  long += change;
  if (bytes >= VERY_LONG_BYTES) veryLong += change;
  if (long === 0 && credit > 0) credit--;
}

/** Call before the script's own code runs. A Worker's memory can go at any moment, so only the main thread lends. */
export function lend(queues: readonly LendingQueue[]): void {
  if (long === 0 || !Bun.isMainThread) return;
  if (veryLong > 0 || credit > 0) {
    thread ??= new (require("./progress-thread") as typeof import("./progress-thread")).ProgressThread(LONG_BYTES);
    thread.lend(queues, haveChanged);
    haveChanged = false;
  }
  leftAt = performance.now();
}

/** Call before anything touches a pending call. */
export function recall(): void {
  if (leftAt === Number.POSITIVE_INFINITY) return;
  if (performance.now() - leftAt > AWAY_MS) credit = CREDIT;
  leftAt = Number.POSITIVE_INFINITY;
  thread?.recall();
}

export function forget(op: Lendable): void {
  thread?.forget(op);
}

/** What a call that has ended waits for, if anything, before its buffers are wholly the script's again. */
export function buffersReleased(): Promise<unknown> | undefined {
  return thread?.released;
}
