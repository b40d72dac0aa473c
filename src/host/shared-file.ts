import { closeSync, fchmodSync, fstatSync, ftruncateSync, openSync, readdirSync, readlinkSync } from "node:fs";
import { flock, LIBC, libc, libcFailure } from "../../ffi/libc";
import { resolveTimeout } from "../core/environment";
import { BuncclError, nativeError } from "../core/error";
import { formatBytes } from "../core/size";
import { requestDescriptor, serveDescriptors } from "./descriptor-socket";

/** Where a file's maker holds it open. The numbers are hints, since they mean something else in another PID namespace. */
export interface FilePlace {
  readonly pid: number;
  readonly fd: number;
  /** Random bytes in hex, which are the file's name. The first name its maker's socket, and the rest are secret. */
  readonly id: string;
}

export const ID_BYTES = 16;
const MAKER_BYTES = 6;

const randomHex = (bytes: number): string => crypto.getRandomValues(new Uint8Array(bytes)).toHex();
const socketOf = (id: string): string => `bunccl-${id.slice(0, 2 * MAKER_BYTES)}`;
const linkOf = (id: string): string => `/memfd:bunccl:${id} (deleted)`;

let maker: string | undefined;
let isServing = false;

/**
 * Memory that processes share: a file in no folder, which takes no space in /dev/shm and is gone when the
 * last mapping is, however its users end. Only the same user's processes can open it.
 */
export class SharedFile implements Disposable {
  readonly fd: number;
  readonly place: FilePlace;

  private constructor(fd: number, place: FilePlace) {
    this.fd = fd;
    this.place = place;
  }

  static create(bytes: number): SharedFile {
    maker ??= randomHex(MAKER_BYTES);
    const id = maker + randomHex(ID_BYTES - MAKER_BYTES);
    const fd = libc.raw.memfd_create(`bunccl:${id}`, LIBC.MFD_CLOEXEC);
    if (fd < 0) throw nativeError("unavailable", libcFailure("memfd_create"), "Raise the limit with `ulimit -n`.");
    fchmodSync(fd, 0o600);
    ftruncateSync(fd, bytes);
    return new SharedFile(fd, { pid: process.pid, fd, id });
  }

  /** Lets processes that cannot see this one in /proc open the files that it has made, or will. It starts a thread. */
  static serve(): void {
    maker ??= randomHex(MAKER_BYTES);
    if (!isServing) serveDescriptors(socketOf(maker));
    isServing = true;
  }

  /**
   * Opens that very file, or throws `unavailable`. It looks in its maker's /proc, then among the descriptors that this
   * process has inherited, and then asks the maker, who may take `timeout` to answer.
   */
  static open({ pid, fd, id }: FilePlace, timeout?: number): SharedFile {
    const [path, link] = [`/proc/${pid}/fd/${fd}`, linkOf(id)];
    let cause: NodeJS.ErrnoException | undefined;
    const openIfRight = (path: string): number | undefined => {
      try {
        if (readlinkSync(path) !== link) return undefined;
        const opened = openSync(path, "r+");
        if (readlinkSync(`/proc/self/fd/${opened}`) === link) return opened;
        closeSync(opened);
      } catch (error) {
        cause ??= error as NodeJS.ErrnoException;
      }
      return undefined;
    };
    let opened = openIfRight(path);
    const problem = cause?.code ?? "another file";
    if (opened === undefined && problem !== "EMFILE")
      for (const own of readdirSync("/proc/self/fd")) opened ??= openIfRight(`/proc/self/fd/${own}`);
    opened ??= requestDescriptor(socketOf(id), fd, link, resolveTimeout(timeout));
    if (opened !== undefined) return new SharedFile(opened, { pid, fd, id });
    const advice =
      problem === "EMFILE"
        ? "Raise the limit with `ulimit -n`."
        : "The ranks of one machine must run as one user. Containers under `bunccl run` must share a network namespace, " +
          "and keep the descriptors that they inherit.";
    throw new BuncclError("unavailable", `Cannot open the job's shared memory at ${path} (${problem}). ${advice}`, {
      cause,
    });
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

  /** Locks one byte, which may lie past the end, until this descriptor and its mappings have gone. False if another has. */
  lock(byte: number): boolean {
    const range = flock.pack({ l_type: LIBC.F_WRLCK, l_start: byte, l_len: 1 });
    if (libc.raw.fcntl(this.fd, LIBC.F_OFD_SETLK, range) === 0) return true;
    const failure = libcFailure("fcntl");
    if (failure.status === LIBC.EAGAIN) return false;
    throw nativeError("unavailable", failure, "Sharing needs the file locks of Linux 3.15 or later.");
  }

  /** Whether it is locked through another opening of the file, in any process. */
  isLocked(byte: number): boolean {
    const range = flock.pack({ l_type: LIBC.F_WRLCK, l_start: byte, l_len: 1 });
    libc.raw.fcntl(this.fd, LIBC.F_OFD_GETLK, range);
    return range[flock.offsets.l_type] !== LIBC.F_UNLCK;
  }

  /** Mappings outlive the file. */
  [Symbol.dispose](): void {
    closeSync(this.fd);
  }
}
