// Freeing memory and loading a kernel wait for all running kernels, and meanwhile keep every thread from launching. So
// they must not start while one thread's kernel waits for another's that is yet to be launched.
import { closeSync, openSync } from "node:fs";
import { errno, LIBC, libc, openForThread } from "../../ffi/libc";
import { yieldCpu } from "../host/wait";

/** All of a process's threads find this file. A lock on it goes with a Worker that is terminated, which a flag would not. */
const FILE = "/proc/self/cmdline";

let shared: number | undefined;
let launches = 0;
let isHeld = false;

/** What a thread does while it waits for the lock. Another may be waiting for it to launch. */
export const whileLocked = new Set<() => void>();

const tryLock = (fd: number, kind: number): boolean =>
  libc.raw.flock(fd, kind | LIBC.LOCK_NB) === 0 || errno() !== LIBC.EAGAIN;

/** If it returns true, this thread may launch a kernel that waits for the others', and must call `endLaunch` once they have. */
export function beginLaunch(): boolean {
  shared ??= openForThread(FILE);
  if (launches === 0 && !tryLock(shared, LIBC.LOCK_SH)) return false;
  launches++;
  return true;
}

export function endLaunch(): void {
  if (--launches === 0) libc.raw.flock(shared!, LIBC.LOCK_UN);
}

/** Keeps threads from beginning a launch until it is disposed. There is none if that takes over some milliseconds. */
export function holdLaunches(patience: number): Disposable | undefined {
  if (isHeld) return { [Symbol.dispose]() {} };
  const fd = openSync(FILE, "r");
  for (const end = performance.now() + patience; !tryLock(fd, LIBC.LOCK_EX); yieldCpu()) {
    if (performance.now() > end) return void closeSync(fd);
    for (const hook of whileLocked) hook();
  }
  isHeld = true;
  return {
    [Symbol.dispose]() {
      isHeld = false;
      closeSync(fd);
    },
  };
}
