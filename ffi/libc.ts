import { type Pointer, read } from "bun:ffi";
import type { NativeFailure } from "../src/core/error";
import { bind } from "./bind";
import { Library } from "./library";
import { fn } from "./signature";
import { readString, struct } from "./struct";

/** The glibc that Bun is linked with, so nothing is searched for. Calls report failure as in C, through `errno`. */
export const libc = new Library({
  name: "libc",
  functions: {
    __errno_location: fn("int*"),
    strerror: fn("char*", "int"),
    setenv: fn("int", "const char*", "const char*", "int"),
    unsetenv: fn("int", "const char*"),
    free: fn("void", "void*"),
    memcpy: { ...fn("void*", "void*", "const void*", "size_t"), discards: true },

    open: { ...fn("int", "const char*", "int"), fixed: 2 },
    flock: fn("int", "int", "int"),
    memfd_create: fn("int", "const char*", "unsigned int"),
    posix_fallocate: fn("int", "int", "off_t", "off_t"),
    mmap: fn("void*", "void*", "size_t", "int", "int", "int", "off_t"),
    munmap: fn("int", "void*", "size_t"),
    mprotect: fn("int", "void*", "size_t", "int"),
    madvise: fn("int", "void*", "size_t", "int"),
    process_vm_readv: fn(
      "ssize_t",
      "pid_t",
      "const struct iovec*",
      "size_t",
      "const struct iovec*",
      "size_t",
      "size_t",
    ),
    getpagesize: fn("int"),

    clock_gettime: fn("int", "int", "struct timespec*"),
    usleep: fn("int", "unsigned int"),
    sched_yield: fn("int"),
    sched_getcpu: fn("int"),
    sched_getaffinity: fn("int", "pid_t", "size_t", "cpu_set_t*"),
    sched_setaffinity: fn("int", "pid_t", "size_t", "const cpu_set_t*"),
    prctl: { ...fn("int", "int", "long"), fixed: 1 },
    // Declared with futex's arguments, its only use.
    syscall: { ...fn("long", "long", "void*", "int", "int", "const struct timespec*"), fixed: 1 },

    getaddrinfo: fn("int", "const char*", "const char*", "const struct addrinfo*", "struct addrinfo**"),
    freeaddrinfo: fn("void", "struct addrinfo*"),
    gai_strerror: fn("const char*", "int"),
    getnameinfo: fn("int", "const struct sockaddr*", "socklen_t", "char*", "socklen_t", "char*", "socklen_t", "int"),
    socket: fn("int", "int", "int", "int"),
    setsockopt: fn("int", "int", "int", "int", "const void*", "socklen_t"),
    getsockname: fn("int", "int", "struct sockaddr*", "socklen_t*"),
    getsockopt: fn("int", "int", "int", "int", "void*", "socklen_t*"),
    bind: fn("int", "int", "const struct sockaddr*", "socklen_t"),
    listen: fn("int", "int", "int"),
    accept4: fn("int", "int", "struct sockaddr*", "socklen_t*", "int"),
    connect: fn("int", "int", "const struct sockaddr*", "socklen_t"),
    poll: fn("int", "struct pollfd*", "nfds_t", "int"),
    send: fn("ssize_t", "int", "const void*", "size_t", "int"),
    recv: fn("ssize_t", "int", "void*", "size_t", "int"),
    sendmsg: fn("ssize_t", "int", "const struct msghdr*", "int"),
    recvmsg: fn("ssize_t", "int", "struct msghdr*", "int"),
    shutdown: fn("int", "int", "int"),
    close: fn("int", "int"),
    pipe2: fn("int", "int*", "int"),
    // Its last argument is a number or a lock.
    fcntl: { ...fn("int", "int", "int", "void*"), fixed: 2 },

    pthread_create: fn("int", "pthread_t*", "const pthread_attr_t*", "std::add_pointer_t<void*(void*)>", "void*"),
    pthread_join: fn("int", "pthread_t", "void**"),
    pthread_tryjoin_np: fn("int", "pthread_t", "void**"),
    pthread_mutexattr_init: fn("int", "pthread_mutexattr_t*"),
    pthread_mutexattr_setpshared: fn("int", "pthread_mutexattr_t*", "int"),
    pthread_mutexattr_setrobust: fn("int", "pthread_mutexattr_t*", "int"),
    pthread_mutex_init: fn("int", "pthread_mutex_t*", "const pthread_mutexattr_t*"),
    pthread_mutex_lock: fn("int", "pthread_mutex_t*"),
    pthread_mutex_unlock: fn("int", "pthread_mutex_t*"),
  },
});

/** Linux's values for the macros that bunccl uses, on x86-64 and arm64. */
export const LIBC = {
  PROT_NONE: 0,
  PROT_READ: 1,
  PROT_WRITE: 2,
  PROT_EXEC: 4,
  MAP_SHARED: 1,
  MAP_PRIVATE: 2,
  MAP_FIXED: 0x10,
  MAP_ANONYMOUS: 0x20,
  MAP_NORESERVE: 0x4000,
  MADV_DONTNEED: 4,
  MADV_REMOVE: 9,
  MADV_HUGEPAGE: 14,
  MADV_DONTDUMP: 16,
  MADV_COLLAPSE: 25,
  CLOCK_MONOTONIC: 1,
  MFD_CLOEXEC: 1,
  PR_SET_PDEATHSIG: 1,
  SIGKILL: 9,
  O_ASYNC: 0x2000,
  O_CLOEXEC: 0x80000,
  LOCK_SH: 1,
  LOCK_EX: 2,
  LOCK_UN: 8,
  LOCK_NB: 4,
  F_SETFL: 4,
  F_SETOWN: 8,
  F_SETSIG: 10,
  SYS_futex: process.arch === "arm64" ? 98 : 202,
  SYS_sched_yield: process.arch === "arm64" ? 124 : 24,
  FUTEX_WAIT: 0,
  FUTEX_WAKE: 1,
  PTHREAD_PROCESS_SHARED: 1,
  PTHREAD_MUTEX_ROBUST: 1,
  FUTEX_OWNER_DIED: 0x40000000,
  F_OFD_GETLK: 36,
  F_OFD_SETLK: 37,
  F_WRLCK: 1,
  F_UNLCK: 2,
  AF_UNIX: 1,
  SOCK_STREAM: 1,
  SOCK_SEQPACKET: 5,
  SOCK_NONBLOCK: 0x800,
  SOCK_CLOEXEC: 0x80000,
  SOL_SOCKET: 1,
  SO_KEEPALIVE: 9,
  SO_PEERCRED: 17,
  SCM_RIGHTS: 1,
  IPPROTO_TCP: 6,
  TCP_NODELAY: 1,
  TCP_KEEPIDLE: 4,
  TCP_KEEPINTVL: 5,
  TCP_KEEPCNT: 6,
  MSG_NOSIGNAL: 0x4000,
  MSG_CMSG_CLOEXEC: 0x40000000,
  SHUT_WR: 1,
  NI_NUMERICHOST: 1,
  POLLIN: 1,
  POLLOUT: 4,
  EINTR: 4,
  EAGAIN: 11,
  EINPROGRESS: 115,
} as const;

/** Enough room for each opaque type, on both architectures. */
export const LIBC_ROOM = {
  pthread_mutex_t: 48,
  pthread_mutexattr_t: 8,
  pthread_cond_t: 48,
  cpu_set_t: 128,
  sockaddr_storage: 128,
} as const;

export const timespec = struct("struct timespec", { tv_sec: 8, tv_nsec: 8 });

export const addrinfo = struct("struct addrinfo", {
  ai_flags: 4,
  ai_family: 4,
  ai_socktype: 4,
  ai_protocol: 4,
  ai_addrlen: 4,
  ai_addr: 8,
  ai_canonname: 8,
  ai_next: 8,
});

export const msghdr = struct("struct msghdr", {
  msg_name: 8,
  msg_namelen: 4,
  msg_iov: 8,
  msg_iovlen: 8,
  msg_control: 8,
  msg_controllen: 8,
  msg_flags: 4,
});
export const iovec = struct("struct iovec", { iov_base: 8, iov_len: 8 });
export const cmsghdr = struct("struct cmsghdr", { cmsg_len: 8, cmsg_level: 4, cmsg_type: 4 });
export const ucred = struct("struct ucred", { pid: 4, uid: 4, gid: 4 });
export const flock = struct("struct flock", { l_type: 2, l_whence: 2, l_start: 8, l_len: 8, l_pid: 4 });

/** Describes the call that just failed, from `errno` unless it returned its own status. */
export function libcFailure(name: string, status: number = errno()): NativeFailure {
  return { function: name, status, text: readString(libc.raw.strerror(status)) };
}

export function errno(): number {
  return read.i32(libc.raw.__errno_location() as Pointer);
}

/** Writes to `process.env` never reach C's `getenv`. This copies over the variables that start with `prefix`. */
export function exportEnvironment(prefix: string): void {
  for (const [name, value] of Object.entries(process.env)) {
    if (name.startsWith(prefix) && value !== undefined) libc.raw.setenv(name, String(value), 1);
  }
}

/** Has a C function called when this thread ends in any way, ahead of those that were given earlier. */
export function atThreadExit(action: number, argument: number): void {
  // It is what C++ uses for a thread's destructors, and no header declares it.
  bind(libc.addressOf("__cxa_thread_atexit_impl"), fn("int", "void*", "void*", "void*"))(action, argument, action);
}

/** A descriptor for reading, which is closed when this thread ends in any way. Bun leaves a terminated Worker's open. */
export function openForThread(path: string): number {
  const fd = libc.raw.open(path, LIBC.O_CLOEXEC);
  if (fd >= 0) atThreadExit(libc.addressOf("close"), fd);
  return fd;
}
