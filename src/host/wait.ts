// How a thread gives up its CPU while it waits for another process.
import { LIBC, libc, timespec } from "../../ffi/libc";

/** The longest sleep. It bounds how late a waiter sees a dead peer, or a wake-up that raced with its sleep. */
const NAP_MS = 4;
const longestSleep = timespec.pack({ tv_nsec: NAP_MS * 1e6 });

/** Sleeps while the shared word at `address` holds `value`, for one nap at most. */
export function sleepOn(address: number, value: number): void {
  libc.raw.syscall(LIBC.SYS_futex, address, LIBC.FUTEX_WAIT, value, longestSleep);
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
