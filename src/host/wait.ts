// How a thread gives up its CPU while it waits for another process.
import { LIBC, LIBC_ROOM, libc, timespec } from "../../ffi/libc";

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

export function currentCpu(): number {
  return libc.raw.sched_getcpu();
}

/** The CPUs that this thread may run on, one bit each. */
export function cpuMask(): Uint8Array {
  const mask = new Uint8Array(LIBC_ROOM.cpu_set_t);
  // It fails only past 1,024 CPUs, where there are enough for everyone.
  return libc.raw.sched_getaffinity(0, mask.length, mask) === 0 ? mask : mask.fill(0xff);
}

export function cpusIn(mask: Uint8Array): number[] {
  return Array.from({ length: 8 * mask.length }, (_, cpu) => cpu).filter((cpu) => (mask[cpu >> 3]! >> (cpu & 7)) & 1);
}
