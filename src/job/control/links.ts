// A communicator's short messages from one rank to another: through its network, or out of band if it has none.
import { libc } from "../../../ffi/libc";
import { stableAddressOf } from "../../../ffi/struct";
import { type Network, type Pending, TAG } from "../../core/network";
import { KiB } from "../../core/size";
import { returnBlock, takeBlock } from "../../host/blocks";
import { KIND, type OobChannel } from "../bootstrap/oob";
import type { Members } from "./members";

export type LinkKind = "step" | "forward" | "back";

/** A body of up to this size goes in one message with its head. */
export const INLINE_BODY_BYTES = 128 * KiB;

const [CODE, COUNT, BYTES] = [0, 1, 2];
const HEAD_BYTES = 24;
const NOTHING = new Uint8Array();

/** The messages of one kind to and from one rank, in order. Each has two numbers and a body. Nothing here waits. */
export abstract class Link {
  sent = 0;
  taken = 0;
  protected readonly head = new Float64Array(new ArrayBuffer(HEAD_BYTES));

  abstract put(code: number, count: number, body?: Uint8Array): void;
  /** Whether what was put will arrive without more help from this process. */
  abstract isFlushed(): boolean;
  abstract arrived(): boolean;
  /** Returns the body of the message that has arrived. */
  abstract take(): Uint8Array;

  get code(): number {
    return this.head[CODE]!;
  }

  get count(): number {
    return this.head[COUNT]!;
  }
}

class OobLink extends Link {
  readonly #oob: OobChannel;
  readonly #kind: number;
  readonly #peer: number;
  #message: Uint8Array | undefined;

  /** `peer` is a rank of the job. */
  constructor(oob: OobChannel, kind: number, peer: number) {
    super();
    this.#oob = oob;
    this.#kind = kind;
    this.#peer = peer;
  }

  put(code: number, count: number, body = NOTHING): void {
    const head = new Uint8Array(Float64Array.of(code, count, body.length).buffer);
    this.#oob.send(this.#kind, [this.#peer], Buffer.concat([head, body]));
    this.sent++;
  }

  isFlushed(): boolean {
    return this.#oob.transport.isFlushed();
  }

  arrived(): boolean {
    if (this.#message) return true;
    this.#oob.collect();
    this.#message = this.#oob.take(this.#kind, this.#peer);
    if (this.#message) libc.raw.memcpy(this.head, this.#message, HEAD_BYTES);
    return this.#message !== undefined;
  }

  take(): Uint8Array {
    const body = this.#message!.subarray(HEAD_BYTES);
    this.#message = undefined;
    this.taken++;
    return body;
  }
}

/** Memory that the network has been given: a block of this size, or a long body. */
interface Given {
  readonly pending: Pending;
  readonly block: number;
  readonly bytes: number;
  readonly body?: Uint8Array | undefined;
}

const outgoingHead = new Float64Array(new ArrayBuffer(HEAD_BYTES));
/** The long bodies that a network may use until the process ends. */
const parked: unknown[] = [];

export class NetworkLink extends Link {
  readonly #network: Network;
  readonly #tag: number;
  readonly #peer: number;
  readonly #sending: Given[] = [];
  #receiving: Given | undefined;
  #hasHead = false;

  constructor(network: Network, tag: number, peer: number) {
    super();
    this.#network = network;
    this.#tag = tag;
    this.#peer = peer;
  }

  /** A long body must stay as it is until the link `isFlushed`. */
  put(code: number, count: number, body = NOTHING): void {
    this.putInline(code, count, body, body.length);
    if (body.length <= INLINE_BODY_BYTES) return;
    const pending = this.#network.send(stableAddressOf(body), body.length, this.#peer, this.#tag);
    this.#sending.push({ pending, block: 0, bytes: 0, body });
  }

  putInline(code: number, count: number, body: number | Uint8Array, bodyBytes: number): void {
    const bytes = HEAD_BYTES + (bodyBytes > INLINE_BODY_BYTES ? 0 : bodyBytes);
    const block = takeBlock(bytes);
    outgoingHead[CODE] = code;
    outgoingHead[COUNT] = count;
    outgoingHead[BYTES] = bodyBytes;
    libc.raw.memcpy(block, outgoingHead, HEAD_BYTES);
    if (bytes > HEAD_BYTES) libc.raw.memcpy(block + HEAD_BYTES, body, bodyBytes);
    this.#sending.push({ pending: this.#network.send(block, bytes, this.#peer, this.#tag), block, bytes });
    this.sent++;
  }

  isFlushed(): boolean {
    const sending = this.#sending;
    while (sending.length > 0 && this.#isDone(sending[0]!)) release(sending.shift()!);
    return sending.length === 0;
  }

  arrived(): boolean {
    if (!this.#receiving) {
      const bytes = HEAD_BYTES + INLINE_BODY_BYTES;
      const block = takeBlock(bytes);
      this.#receiving = { pending: this.#network.receive(block, bytes, this.#peer, this.#tag), block, bytes };
    }
    if (!this.#isDone(this.#receiving)) return false;
    if (this.#hasHead) return true;
    libc.raw.memcpy(this.head, this.#receiving.block, HEAD_BYTES);
    this.#hasHead = true;
    if (this.head[BYTES]! <= INLINE_BODY_BYTES) return true;
    release(this.#receiving);
    const body = new Uint8Array(this.head[BYTES]!);
    const pending = this.#network.receive(stableAddressOf(body), body.length, this.#peer, this.#tag);
    this.#receiving = { pending, block: 0, bytes: 0, body };
    return this.#isDone(this.#receiving);
  }

  take(): Uint8Array {
    const body = this.#receiving!.body ?? (this.head[BYTES] === 0 ? NOTHING : new Uint8Array(this.head[BYTES]!));
    this.takeInline(body);
    return body;
  }

  takeInline(to: number | Uint8Array): void {
    const given = this.#receiving!;
    if (!given.body && this.head[BYTES]! > 0) libc.raw.memcpy(to, given.block + HEAD_BYTES, this.head[BYTES]!);
    release(given);
    this.#receiving = undefined;
    this.#hasHead = false;
    this.taken++;
  }

  /** Call once its network has been abandoned, with what that returned. */
  close(isInUse: boolean): void {
    for (const given of [...this.#sending.splice(0), this.#receiving]) {
      if (given && isInUse && !given.pending.isDone) parked.push(given.body);
      else if (given) release(given);
    }
    this.#receiving = undefined;
  }

  #isDone({ pending }: Given): boolean {
    if (!pending.isDone) this.#network.poll();
    return pending.isDone;
  }
}

function release({ block, bytes }: Given): void {
  if (block !== 0) returnBlock(block, bytes);
}

/** All of one rank's links. */
export class Links {
  readonly network: Network | undefined;
  readonly #members: Members;
  readonly #oob: OobChannel;
  readonly #links = { step: new Map<number, Link>(), forward: new Map<number, Link>(), back: new Map<number, Link>() };

  constructor(members: Members, oob: OobChannel, network: Network | undefined) {
    this.network = network;
    this.#members = members;
    this.#oob = oob;
  }

  to(peer: number, kind: LinkKind): Link {
    return this.#links[kind].get(peer) ?? this.#open(peer, kind);
  }

  /** By peer, how many messages of a kind it has been sent. */
  sentCounts(kind: LinkKind): Record<number, number> {
    return Object.fromEntries(Array.from(this.#links[kind], ([peer, { sent }]) => [peer, sent]));
  }

  close(): void {
    const isInUse = this.network?.abandon() ?? false;
    for (const links of Object.values(this.#links))
      for (const link of links.values()) if (link instanceof NetworkLink) link.close(isInUse);
  }

  #open(peer: number, kind: LinkKind): Link {
    const { network } = this;
    const link = network
      ? new NetworkLink(network, TAG[kind], peer)
      : new OobLink(this.#oob, KIND[kind], this.#members.jobRanks[peer]!);
    this.#links[kind].set(peer, link);
    return link;
  }
}
