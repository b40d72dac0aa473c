// A TCP connection that is polled. Bun's own sockets need the event loop, which a blocking collective holds up.
import { type Pointer, read } from "bun:ffi";
import { constants } from "node:os";
import { addrinfo, errno, LIBC, LIBC_ROOM, libc, libcFailure } from "../../../../ffi/libc";
import { readAddress, textOf } from "../../../../ffi/struct";
import { KiB } from "../../../core/size";
import { WaitClock } from "../../../core/wait-clock";
import { viewOf } from "../../../host/memory";

/** An address that a host name stands for. */
export interface Endpoint {
  readonly family: number;
  readonly sockaddr: Uint8Array;
  readonly address: string;
}

/** Throws a plain error that has the resolver's reason. */
export function resolveHost(host: string, port: number): Endpoint[] {
  let status = 0;
  const hints = addrinfo.pack({ ai_socktype: LIBC.SOCK_STREAM });
  const list = readAddress((out) => (status = libc.raw.getaddrinfo(host, String(port), hints, out)));
  if (status !== 0) throw new Error(libc.raw.gai_strerror(status) ?? "");
  const { ai_family, ai_addr, ai_addrlen, ai_next } = addrinfo.offsets;
  const found: Endpoint[] = [];
  for (let entry = list as Pointer; entry; entry = read.ptr(entry, ai_next) as Pointer) {
    const sockaddr = new Uint8Array(viewOf(read.ptr(entry, ai_addr), read.u32(entry, ai_addrlen))).slice();
    found.push({ family: read.i32(entry, ai_family), sockaddr, address: addressIn(sockaddr, sockaddr.length) });
  }
  libc.raw.freeaddrinfo(list);
  return found;
}

function addressIn(sockaddr: Uint8Array, bytes: number): string {
  const text = new Uint8Array(128);
  libc.raw.getnameinfo(sockaddr, bytes, text, text.length, null, 0, LIBC.NI_NUMERICHOST);
  return textOf(text);
}

/** How often a connection with nothing to report looks at its keepalive connection. */
const CHECK_MS = 50;

const inbox = Buffer.alloc(256 * KiB);

export class PolledSocket implements Disposable {
  /** Why the connection is over, once it is. */
  problem: string | undefined;
  /**
   * A second connection to the same place, which carries nothing. The kernel sends keepalives only on an idle connection,
   * and retries data for a quarter of an hour. TCP_USER_TIMEOUT would also give up a peer that is just not reading.
   */
  keepalive: PolledSocket | undefined;
  #fd: number;
  #isSilent = false;
  #checkedAt = 0;

  /** Starts to connect. */
  constructor({ family, sockaddr }: Endpoint) {
    this.#fd = libc.raw.socket(family, LIBC.SOCK_STREAM | LIBC.SOCK_NONBLOCK | LIBC.SOCK_CLOEXEC, 0);
    if (this.#fd < 0) this.#failWith(errno());
    else if (libc.raw.connect(this.#fd, sockaddr, sockaddr.length) !== 0) this.#failWith(errno());
    for (const [level, option, value] of [
      [LIBC.IPPROTO_TCP, LIBC.TCP_NODELAY, 1],
      // A machine that loses power says nothing. The kernel then gives it up after 20 s, as it does at the server.
      [LIBC.SOL_SOCKET, LIBC.SO_KEEPALIVE, 1],
      [LIBC.IPPROTO_TCP, LIBC.TCP_KEEPIDLE, 10],
      [LIBC.IPPROTO_TCP, LIBC.TCP_KEEPINTVL, 1],
      [LIBC.IPPROTO_TCP, LIBC.TCP_KEEPCNT, 10],
    ] as const)
      libc.raw.setsockopt(this.#fd, level, option, Int32Array.of(value), Int32Array.BYTES_PER_ELEMENT);
  }

  get fd(): number {
    return this.#fd;
  }

  /** The address that the system chose for this end. */
  get localAddress(): string {
    const [sockaddr, bytes] = [new Uint8Array(LIBC_ROOM.sockaddr_storage), Uint32Array.of(LIBC_ROOM.sockaddr_storage)];
    return libc.raw.getsockname(this.#fd, sockaddr, bytes) === 0 ? addressIn(sockaddr, bytes[0]!) : "";
  }

  /** What has come, if anything. It never waits. */
  read(): Buffer | undefined {
    if (this.problem) return undefined;
    const bytes = libc.raw.recv(this.#fd, inbox, inbox.length, 0);
    if (bytes > 0) return Buffer.from(inbox.subarray(0, bytes));
    if (bytes === 0) this.problem = "it closed the connection";
    else this.#failWith(errno());
    return undefined;
  }

  /** Blocks until the system has taken it all. The other end always reads, so that is soon or never. */
  write(data: Uint8Array, patienceMs: number): void {
    for (let rest = data, clock = new WaitClock(); rest.length > 0 && !this.problem; ) {
      const bytes = libc.raw.send(this.#fd, rest, rest.length, LIBC.MSG_NOSIGNAL);
      if (bytes > 0) [rest, clock] = [rest.subarray(bytes), new WaitClock()];
      else this.#failWith(errno());
      if (bytes <= 0) this.#waitUntil(LIBC.POLLOUT);
      if (clock.read() > patienceMs) this.problem ??= `it took nothing for ${patienceMs} ms`;
    }
  }

  /** Closes once the other end has read everything. Closing with data unread would reset the connection instead. */
  part(patienceMs: number): void {
    libc.raw.shutdown(this.#fd, LIBC.SHUT_WR);
    for (const clock = new WaitClock(); !this.problem && clock.read() < patienceMs; ) {
      if (!this.read()) this.#waitUntil(LIBC.POLLIN);
    }
    this[Symbol.dispose]();
  }

  [Symbol.dispose](): void {
    if (this.#fd >= 0) libc.raw.close(this.#fd);
    this.#fd = -1;
    this.keepalive?.[Symbol.dispose]();
    this.problem ??= "it was closed";
  }

  #waitUntil(events: number): void {
    // A struct pollfd: the descriptor, then the events in the low half of a word.
    if (!this.problem) libc.raw.poll(Int32Array.of(this.#fd, events), 1, 50);
  }

  #failWith(status: number): void {
    const isPassing = status === LIBC.EAGAIN || status === LIBC.EINTR || status === LIBC.EINPROGRESS;
    if (isPassing) this.#checkKeepalive();
    else this.problem ??= libcFailure("", status).text;
    this.#isSilent = !isPassing && status !== constants.errno.ECONNRESET;
  }

  /** If the other end closes it, that means nothing: this one may still have that end's last words to deliver. */
  #checkKeepalive(): void {
    if (!this.keepalive || performance.now() - this.#checkedAt < CHECK_MS) return;
    this.#checkedAt = performance.now();
    this.keepalive.read();
    if (this.keepalive.#isSilent) this.problem ??= this.keepalive.problem;
  }
}
