// How a thread gives up its CPU while it waits for another process.
import { LIBC, libc, timespec } from "../../ffi/libc";

/** An ordinary sleep. It bounds how late a waiter sees a dead peer, or a wake-up that raced with its sleep. */
const NAP_MS = 4;
/** Waking costs tens of microseconds, so a wait that has lasted for seconds sleeps for this long. */
const DOZE_MS = 50;
const shortSleep = timespec.pack({ tv_nsec: NAP_MS * 1e6 });

/** How long a wait may sleep once it has been idle for that many milliseconds, if its peer would wake it. */
export function dozeFor(idle: number): number {
  return Math.min(DOZE_MS, Math.max(NAP_MS, idle / 20));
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
