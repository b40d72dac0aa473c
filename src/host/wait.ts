// How a thread gives up its CPU while it waits for another process.
import { LIBC, libc, timespec } from "../../ffi/libc";
import { LONGEST_GAP_MS } from "../core/wait-clock";
import { hasSignal } from "./signals";

/** An ordinary sleep. It bounds how late a waiter sees a dead peer, or a wake-up that raced with its sleep. */
const NAP_MS = 4;
/** Waking with cold caches costs up to 0.2 ms, so a long wait sleeps for nearly the longest gap that its clock counts. */
const DOZE_MS = 0.9 * LONGEST_GAP_MS;
/** A peer's death wakes nobody, and a collective that is only late should hear of one within 50 ms. */
const WATCHFUL_DOZE_MS = 32;
const shortSleep = timespec.pack({ tv_nsec: NAP_MS * 1e6 });

/** How long a wait may sleep once it has been idle for that many milliseconds, if its peer would wake it. */
export function dozeFor(idle: number, isWatchful = false): number {
  return hasSignal() ? NAP_MS : Math.min(isWatchful ? WATCHFUL_DOZE_MS : DOZE_MS, Math.max(NAP_MS, idle / 10));
}

/** The same if nothing would. */
export function pollAfter(idle: number): number {
  return Math.min(10, Math.max(1, idle / 100));
}

/** Sleeps while the shared word at `address` holds `value`, for under a second. */
export function sleepOn(address: number, value: number, milliseconds = NAP_MS): void {
  const longest = milliseconds === NAP_MS ? shortSleep : timespec.pack({ tv_nsec: Math.ceil(milliseconds * 1e6) });
  libc.raw.syscall(LIBC.SYS_futex, address, LIBC.FUTEX_WAIT, value, longest);
}

export function wakeAll(address: number): void {
  libc.raw.syscall(LIBC.SYS_futex, address, LIBC.FUTEX_WAKE, 2 ** 31 - 1, null);
}

/** A short sleep, for a wait that nothing can wake. */
export function nap(): void {
  libc.raw.usleep(100);
}

export function yieldCpu(): void {
  libc.raw.sched_yield();
}
