// No rank outlives its launcher, even one that is killed outright, and whatever program the rank is.
//
// The launcher alone holds the writing end of a pipe. Each rank has a reading end of its own, on which the kernel is
// asked to send SIGKILL in place of SIGIO. Nothing is ever written, so that signal comes only when the launcher is gone.
import { closeSync, constants, openSync, readdirSync, readlinkSync } from "node:fs";
import { LIBC, libc, libcFailure } from "../../../ffi/libc";
import { nativeError } from "../../core/error";

/** The launcher's end. */
export class ParentPipe implements Disposable {
  /** What a rank needs for `dieWithParent`. */
  readonly environment: Record<string, string>;
  readonly #fd: number;

  constructor() {
    const ends = new Int32Array(2);
    if (libc.raw.pipe2(ends, LIBC.O_CLOEXEC) !== 0)
      throw nativeError("unavailable", libcFailure("pipe2"), "Raise the limit with `ulimit -n`.");
    closeSync(ends[0]!);
    this.#fd = ends[1]!;
    const path = `/proc/${process.pid}/fd/${this.#fd}`;
    this.environment = { BUNCCL_TETHER: `${path} ${readlinkSync(`/proc/self/fd/${this.#fd}`)}` };
  }

  /** `spawn` must let its child inherit the descriptor that it is given. */
  tie<Child extends { readonly pid: number }>(spawn: (fd: number) => Child): Child {
    const fd = openReader(`/proc/self/fd/${this.#fd}`);
    try {
      const child = spawn(fd);
      killOnHangup(fd, child.pid);
      return child;
    } finally {
      closeSync(fd);
    }
  }

  [Symbol.dispose](): void {
    closeSync(this.#fd);
  }
}

/** Ties a rank that the launcher's command started in turn, as a shell script does. */
export function dieWithParent(launcher: number): void {
  if (process.ppid === launcher) return;
  const [path = "", pipe] = process.env.BUNCCL_TETHER?.split(" ") ?? [];
  // From another user or PID namespace the launcher's end is out of reach, but a reading end may have been inherited.
  for (const each of [path, ...readdirSync("/proc/self/fd").map((fd) => `/proc/self/fd/${fd}`)]) {
    try {
      if (readlinkSync(each) !== pipe) continue;
      killOnHangup(openReader(each), process.pid);
      return;
    } catch {}
  }
}

function openReader(path: string): number {
  return openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
}

function killOnHangup(fd: number, pid: number): void {
  libc.raw.fcntl(fd, LIBC.F_SETOWN, pid);
  libc.raw.fcntl(fd, LIBC.F_SETSIG, LIBC.SIGKILL);
  libc.raw.fcntl(fd, LIBC.F_SETFL, LIBC.O_ASYNC | constants.O_NONBLOCK);
}
