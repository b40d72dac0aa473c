import { WaitClock } from "../../core/wait-clock";
import type { Inlet, Outlet } from "../../transport/messages/lane";
import type { Tag } from "./codec";
import { FrameReader, type FrameWriter } from "./frames";
import { type Message, Unclaimed } from "./unclaimed";

/** A call that may have to wait. */
export class Waiter<T> {
  /** It is undefined for a receive from any rank. */
  readonly peer: Peer | undefined;
  readonly timeout: number;
  isDone = false;
  result: T | undefined;
  error: unknown;
  hasFailed = false;
  /** Whether it is bunccl's own, and not the script's. */
  isNote = false;
  /** Only an asynchronous call has it. */
  onDone: (() => void) | undefined;
  #clock: WaitClock | undefined;

  constructor(peer: Peer | undefined, timeout: number) {
    this.peer = peer;
    this.timeout = timeout;
  }

  /** The milliseconds since it last moved, as far as they have been watched. */
  get waited(): number {
    this.#clock ??= new WaitClock();
    return this.#clock.read();
  }

  noteProgress(): void {
    this.#clock = undefined;
  }
}

export class Send extends Waiter<void> {
  declare readonly peer: Peer;
  readonly writer: FrameWriter;

  constructor(peer: Peer, writer: FrameWriter, timeout: number) {
    super(peer, timeout);
    this.writer = writer;
  }
}

export class Receive extends Waiter<Message> {
  readonly tag: Tag | null | undefined;
  /** Whether it has yet to look at the messages, and the ends of ranks, that came before it. */
  isNew = true;

  constructor(peer: Peer | undefined, tag: Tag | null | undefined, timeout: number) {
    super(peer, timeout);
    this.tag = tag;
  }

  takes(tag: Tag | null | undefined): boolean {
    return this.tag === undefined ? tag !== null : this.tag === tag;
  }
}

/** What passes between this rank and one other, or itself. */
export class Peer {
  readonly rank: number;
  readonly outlet: Outlet;
  readonly reader: FrameReader;
  readonly unclaimed = new Unclaimed();
  readonly notes = new Unclaimed();
  /** The first of them is under way. */
  readonly sends: Send[] = [];
  /** How many pending receives name it. */
  receives = 0;
  /** How it left, once all that it sent has been read. */
  end: string | undefined;
  /** A rank that closes and then fails has died too. */
  hasDied = false;
  /** Whether a receive from any rank has thrown for that. */
  isReported = false;

  constructor(rank: number, outlet: Outlet, inlet: Inlet) {
    this.rank = rank;
    this.outlet = outlet;
    this.reader = new FrameReader(inlet);
  }

  /** Where the messages that a receive may match wait for it. */
  heldFor(tag: Tag | null | undefined): Unclaimed {
    return tag === null ? this.notes : this.unclaimed;
  }

  get isBusy(): boolean {
    return this.outlet.isBusy() || this.reader.inlet.isBusy();
  }

  close(): void {
    this.outlet.close();
    this.reader.inlet.close();
  }
}
