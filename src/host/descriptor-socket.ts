// Passes shared files over a Unix socket, for processes whose PID or user namespaces hide them from each other in /proc.
// The socket's name is abstract, so it leaves nothing behind, and any process in the network namespace can connect.
import { cmsghdr, errno, iovec, LIBC, libc, libcFailure, msghdr, ucred } from "../../ffi/libc";
import { stableAddressOf } from "../../ffi/struct";
import { BuncclError, nativeError } from "../core/error";
import { WaitClock } from "../core/wait-clock";
import { startThread } from "./thread";

const SOCKET_TYPE = LIBC.SOCK_SEQPACKET | LIBC.SOCK_NONBLOCK | LIBC.SOCK_CLOEXEC;
/** Connections that have not asked yet. Past this many, the oldest is dropped. */
const MAX_WAITING = 1024;
const POLL_MS = 50;

/**
 * The thread. A request is a descriptor's number and the digest of its file's name. The user is checked too, but where a
 * namespace maps no users all look alike, and the name is the only key. Each answer is opened afresh, so that it shares
 * no locks. The poll has a limit only so that the thread can be ended.
 */
const SERVE = `
  const { CFunction } = require("bun:ffi");
  const { closeSync, openSync, readlinkSync } = require("node:fs");
  const { listener, functions, header, carried } = shared;
  const [poll, accept4, getsockopt, recv, sendmsg, close] = functions.map((ptr) =>
    CFunction({ ptr, args: Array(5).fill("ptr"), returns: "i32" }));
  const [peer, request] = [new Uint32Array(3), Buffer.alloc(128)];
  const isOwnUser = (socket) =>
    getsockopt(socket, ${LIBC.SOL_SOCKET}, ${LIBC.SO_PEERCRED}, peer, Uint32Array.of(peer.byteLength)) === 0 &&
    peer[${ucred.offsets.uid / 4}] === process.geteuid();
  const answer = (socket) => {
    const [fd, digest] = request.toString("latin1", 0, Math.max(0, recv(socket, request, request.length, 0, 0))).split(" ");
    const isAsked = (fd) => Bun.SHA256.hash(readlinkSync("/proc/self/fd/" + fd), "hex") === digest;
    if (!/^\\d+$/.test(fd) || !isAsked(fd)) return;
    carried[0] = openSync("/proc/self/fd/" + fd, "r+");
    // Its owner may have closed it meanwhile, and another file taken its number.
    if (isAsked(carried[0])) sendmsg(socket, header, ${LIBC.MSG_NOSIGNAL}, 0, 0);
    closeSync(carried[0]);
  };
  ready();
  for (const waiting = new Set(); ; ) {
    const sockets = [listener, ...waiting];
    const polled = Int32Array.from(sockets.flatMap((socket) => [socket, ${LIBC.POLLIN}]));
    poll(polled, sockets.length, 1000, 0, 0);
    for (const [i, socket] of sockets.entries()) {
      if (i === 0 || (polled[2 * i + 1] >> 16 === 0 && waiting.size < ${MAX_WAITING})) continue;
      try { answer(socket); } catch {}
      waiting.delete(socket);
      close(socket, 0, 0, 0, 0);
    }
    if (polled[1] >> 16 === 0) continue;
    const socket = accept4(listener, 0, 0, ${LIBC.SOCK_NONBLOCK | LIBC.SOCK_CLOEXEC}, 0);
    if (socket < 0) Bun.sleepSync(${POLL_MS});
    else if (isOwnUser(socket)) waiting.add(socket);
    else close(socket, 0, 0, 0, 0);
  }`;

/** From now on, a thread hands any file of this process to those of its user who know the file's name in /proc. */
export function serveDescriptors(socketName: string): void {
  const address = addressOf(socketName);
  const listener = libc.raw.socket(LIBC.AF_UNIX, SOCKET_TYPE, 0);
  if (listener < 0 || libc.raw.bind(listener, address, address.length) !== 0 || libc.raw.listen(listener, 4096) !== 0)
    throw nativeError("unavailable", libcFailure("listen"), "Ranks in containers share memory through a Unix socket.");
  const functions = (["poll", "accept4", "getsockopt", "recv", "sendmsg", "close"] as const).map((name) =>
    libc.addressOf(name),
  );
  startThread(SERVE, { listener, functions, ...newMessage() });
}

/** Asks for the file that a process holds as `fd`, and calls `link` in /proc. There is none if it is not served. */
export function requestDescriptor(socketName: string, fd: number, link: string, timeout: number): number | undefined {
  const address = addressOf(socketName);
  const socket = libc.raw.socket(LIBC.AF_UNIX, SOCKET_TYPE, 0);
  if (socket < 0) return undefined;
  using cleanup = new DisposableStack();
  cleanup.defer(() => void libc.raw.close(socket));
  if (libc.raw.connect(socket, address, address.length) !== 0 || userAt(socket) !== process.geteuid!())
    return undefined;

  // Whoever has taken the name of a socket that has closed learns too little from this to forge the file.
  const request = Buffer.from(`${fd} ${Bun.SHA256.hash(link, "hex")}`);
  libc.raw.send(socket, request, request.length, LIBC.MSG_NOSIGNAL);
  const { header, carried } = newMessage();
  for (const clock = new WaitClock(); clock.read() <= timeout; ) {
    libc.raw.poll(Int32Array.of(socket, LIBC.POLLIN), 1, POLL_MS);
    if (libc.raw.recvmsg(socket, header, LIBC.MSG_CMSG_CLOEXEC) >= 0) return carried[0]! < 0 ? undefined : carried[0];
    if (errno() !== LIBC.EAGAIN) return undefined;
  }
  throw new BuncclError("timeout", `Waited ${timeout} ms for a process to pass its shared memory. It may be stopped.`);
}

/** A `struct sockaddr_un`, whose path starts with a zero. */
function addressOf(name: string): Uint8Array {
  return Buffer.concat([new Uint8Array(Uint16Array.of(LIBC.AF_UNIX).buffer), Buffer.from(`\0${name}`)]);
}

function userAt(socket: number): number | undefined {
  const peer = new Uint32Array(3);
  const status = libc.raw.getsockopt(socket, LIBC.SOL_SOCKET, LIBC.SO_PEERCRED, peer, Uint32Array.of(peer.byteLength));
  return status === 0 ? peer[ucred.offsets.uid / 4] : undefined;
}

/** A `struct msghdr` for one byte and one descriptor, followed by all that it points at. */
function newMessage(): { header: Uint8Array; carried: Int32Array } {
  const [vector, control] = [msghdr.size, msghdr.size + iovec.size];
  const byte = control + cmsghdr.size + 8;
  const header = new Uint8Array(new SharedArrayBuffer(byte + 1));
  const base = stableAddressOf(header);
  const cmsg_len = cmsghdr.size + 4;
  header.set(
    msghdr.pack({ msg_iov: base + vector, msg_iovlen: 1, msg_control: base + control, msg_controllen: cmsg_len }),
  );
  header.set(iovec.pack({ iov_base: base + byte, iov_len: 1 }), vector);
  header.set(cmsghdr.pack({ cmsg_len, cmsg_level: LIBC.SOL_SOCKET, cmsg_type: LIBC.SCM_RIGHTS }), control);
  return { header, carried: new Int32Array(header.buffer, control + cmsghdr.size, 1).fill(-1) };
}
