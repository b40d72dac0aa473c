import { closeSync, fchmodSync, fstatSync, ftruncateSync, openSync, readlinkSync } from "node:fs";
import { LIBC, libc, libcFailure } from "../../ffi/libc";
import { BuncclError, nativeError } from "../core/error";
import { formatBytes } from "../core/size";

/**
 * Memory that processes share: a file with no name, which takes no space in /dev/shm and is gone when the
 * last mapping is, however its users end. Only the same user's processes can open it.
 */
export class SharedFile implements Disposable {
  readonly fd: number;

  private constructor(fd: number) {
    this.fd = fd;
  }

  static create(bytes: number): SharedFile {
    const fd = libc.raw.memfd_create("bunccl", LIBC.MFD_CLOEXEC);
    if (fd < 0) throw nativeError("unavailable", libcFailure("memfd_create"), "Raise the limit with `ulimit -n`.");
    fchmodSync(fd, 0o600);
    ftruncateSync(fd, bytes);
    return new SharedFile(fd);
  }

  /** Opens a file that another process holds open as `fd`. */
  static open(pid: number, fd: number): SharedFile {
    const path = `/proc/${pid}/fd/${fd}`;
    try {
      // The process may have gone, and another taken its number.
      if (!readlinkSync(path).startsWith("/memfd:bunccl")) throw Object.assign(new Error(), { code: "another file" });
      return new SharedFile(openSync(path, "r+"));
    } catch (cause) {
      throw new BuncclError(
        "unavailable",
        `Cannot open the job's shared memory at ${path} (${(cause as NodeJS.ErrnoException).code}). ` +
          "The ranks of one machine must run as one user, in one PID namespace.",
        { cause },
      );
    }
  }

  get bytes(): number {
    return fstatSync(this.fd).size;
  }

  resize(bytes: number): void {
    ftruncateSync(this.fd, bytes);
  }

  /** Claims the pages now, near the calling CPU. Left to first touch, a shortage would be a SIGBUS. */
  commit(offset: number, bytes: number): void {
    let status: number;
    do status = libc.raw.posix_fallocate(this.fd, offset, bytes);
    while (status === LIBC.EINTR);
    if (status === 0) return;
    const advice = `This rank needs ${formatBytes(bytes)} of shared memory.`;
    throw nativeError("unavailable", libcFailure("posix_fallocate", status), advice);
  }

  /** Mappings outlive the file. */
  [Symbol.dispose](): void {
    closeSync(this.fd);
  }
}
