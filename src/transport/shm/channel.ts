import { KiB, MiB, roundDown } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { struct } from "../../host/struct";
import { APART, type SharedState } from "../../job/control/shared-state";
import { INLINE_BYTES } from "../../job/control/step-ring";
import type { ControlChannel, ControlMessage } from "../p2p/control-channel";

// A slot is laid out as on the step ring: a stamp, the call, and data that is short enough, or a control message's length.
const [STAMP, CODE, COUNT, TEXT_BYTES] = [0, 1, 2, 4];
const INLINE_OFFSET = 16;
const SLOT_WORDS = APART / 4;
// The count of messages taken is followed by the stamp that the receiver waits for, and the call that it is making.
const [WANTED_STAMP, WANTED_CODE, WANTED_COUNT] = [1, 2, 4];
/** A buffer's name is the same for all ranks: that of the rank in whose part it lies, above 16 bits for its place there. */
const PLACES = 65_536;

export interface ChannelShape {
  /** A power of two. */
  readonly slots: number;
  readonly chunkBytes: number;
}

/** For a receiver's answers, of which one is under way at a time. */
export const BACK_SHAPE: ChannelShape = { slots: 1, chunkBytes: KiB };

/** The channels into one rank share about this much. */
const BUDGET_BYTES = 2 * MiB;

export function forwardShape(size: number): ChannelShape {
  const slots = size <= 4 ? 16 : size <= 64 ? 8 : 2;
  return { slots, chunkBytes: Math.max(KiB, Math.min(32 * KiB, roundDown(BUDGET_BYTES / size / slots, KiB) - KiB)) };
}

/** A line that counts the messages taken, one that says which buffer each slot has, the slots, and as many buffers. */
export function channelBytes({ slots, chunkBytes }: ChannelShape): number {
  return 2 * APART + slots * (APART + chunkBytes + APART);
}

/**
 * One end of a ring of messages from one rank to another, in shared memory. A slot and its buffer are read only after a
 * `poll` of the stamp, and written again only after a `load` of the count that the receiver publishes once it has read.
 */
export class Channel
  extends struct({
    /** How many messages this end has posted or taken. */
    position: "int",
    /** For the sender, how many messages it knows to have been taken. */
    knownTaken: "int",
    /** For the sender, how many of its next slots have got their buffers by `trade`. */
    traded: "int",
  })
  implements ControlChannel
{
  readonly chunkBytes: number;
  private readonly shared: SharedState;
  private readonly publish = hostKernels().publish;
  private readonly poll = hostKernels().poll;
  private readonly load = hostKernels().load;
  private readonly peer: number;
  private readonly slots: number;
  /** These three count in words. */
  private readonly taken: number;
  private readonly names: number;
  private readonly firstSlot: number;
  private readonly firstName: number;

  /** It lies `offset` bytes into the part of `owner`. That and `peer`, the other end, are ranks on this machine. */
  constructor(shared: SharedState, owner: number, offset: number, { slots, chunkBytes }: ChannelShape, peer: number) {
    super();
    this.chunkBytes = chunkBytes;
    this.shared = shared;
    this.peer = peer;
    this.slots = slots;
    this.taken = shared.parts[owner]! + offset / 4;
    this.names = this.taken + SLOT_WORDS;
    this.firstSlot = this.names + SLOT_WORDS;
    this.firstName = owner * PLACES + offset / APART + 2 + slots;
  }

  /** Where the next message's `bytes` of data are. */
  payload(bytes: number): number {
    if (bytes <= INLINE_BYTES) return this.shared.address + 4 * this.#slot + INLINE_OFFSET;
    const name = this.bufferOf(0);
    return this.shared.addressIn(name >> 16, (name & (PLACES - 1)) * APART);
  }

  /** The name of the buffer of the slot that is `ahead` of the next. Its word has what to add to that of the slot's first. */
  bufferOf(ahead: number): number {
    const index = (this.position + ahead) & (this.slots - 1);
    return this.firstName + index * (this.chunkBytes / APART + 1) + this.shared.words[this.names + index]!;
  }

  /** Only the end that has the slot may give it another buffer: the receiver until `release`, and then the sender. */
  replaceBuffer(ahead: number, name: number): number {
    const old = this.bufferOf(ahead);
    const word = this.names + ((this.position + ahead) & (this.slots - 1));
    this.shared.words[word] = this.shared.words[word]! + name - old;
    return old;
  }

  /**
   * For the sender: gives a free slot the buffer that this rank has just read in another channel, and returns the one that is left
   * over. It then writes lines that it has in its cache, which saves a trip between cores for each.
   */
  trade(name: number): number {
    const { position, traded, slots } = this;
    if (((position - this.knownTaken) | 0) + traded >= slots)
      this.knownTaken = this.load(this.shared.words, this.taken);
    if (((position - this.knownTaken) | 0) + traded >= slots) return name;
    this.traded = traded + 1;
    return this.replaceBuffer(traded, name);
  }

  /** For the sender: whether the next message may be written. */
  hasRoom(spins = this.shared.spins): boolean {
    if (((this.position - this.knownTaken) | 0) < this.slots) return true;
    const { words } = this.shared;
    const stale = this.knownTaken;
    if (this.poll(words, this.taken, stale, 0) !== 0) this.poll(words, this.taken, (stale + 1) | 0, spins);
    if (this.poll(words, this.taken, stale, 0) !== 0) return this.shared.expect(this.taken, (stale + 1) | 0, this.peer);
    this.knownTaken = this.load(words, this.taken);
    return true;
  }

  post(code: number, count: number): void {
    const { words, numbers } = this.shared;
    const slot = this.#slot;
    words[slot + CODE] = code;
    numbers[(slot + COUNT) >> 1] = count;
    this.position = (this.position + 1) | 0;
    if (this.traded > 0) this.traded--;
    this.publish(words, slot + STAMP, this.position, this.#slot);
    this.shared.wake(slot + STAMP);
  }

  /** For the receiver: whether the next message is there. */
  arrived(spins = this.shared.spins): boolean {
    const stamp = (this.position + 1) | 0;
    const word = this.#slot + STAMP;
    return this.poll(this.shared.words, word, stamp, spins) !== 0 || this.shared.expect(word, stamp, this.peer);
  }

  get code(): number {
    return this.shared.words[this.#slot + CODE]!;
  }

  get count(): number {
    return this.shared.numbers[(this.#slot + COUNT) >> 1]!;
  }

  /** For a receiver that has to wait: says what it expects, so that a sender that leaves at once can tell a mismatch. */
  want(code: number, count: number): void {
    const { words, numbers } = this.shared;
    const stamp = (this.position + 1) | 0;
    if (words[this.taken + WANTED_STAMP] === stamp) return;
    words[this.taken + WANTED_CODE] = code;
    numbers[(this.taken + WANTED_COUNT) >> 1] = count;
    this.publish(words, this.taken + WANTED_STAMP, stamp, this.taken);
  }

  /** For the sender: the oldest message that has not been taken, if the receiver waits for a different one. */
  unwanted(): { sent: ControlMessage; wanted: ControlMessage } | undefined {
    const { words, numbers } = this.shared;
    const stamp = Atomics.load(words, this.taken + WANTED_STAMP);
    const wanted = { code: words[this.taken + WANTED_CODE]!, count: numbers[(this.taken + WANTED_COUNT) >> 1]! };
    // The receiver takes a message before it wants the next, so these belong to `stamp` if that is still not taken.
    // An atomic load could overtake the reads above, but one that also writes cannot.
    const taken = Atomics.or(words, this.taken, 0);
    if (taken === this.position || stamp !== ((taken + 1) | 0)) return undefined;
    const slot = this.firstSlot + (taken & (this.slots - 1)) * SLOT_WORDS;
    const sent = { code: words[slot + CODE]!, count: numbers[(slot + COUNT) >> 1]! };
    return sent.code === wanted.code && sent.count === wanted.count ? undefined : { sent, wanted };
  }

  /** Gives the message's slot back. */
  release(): void {
    this.position = (this.position + 1) | 0;
    this.publish(this.shared.words, this.taken, this.position, this.taken);
    this.shared.wake(this.taken);
  }

  put({ code, count, body }: ControlMessage): void {
    const text = body === null || body === undefined ? "" : JSON.stringify(body);
    this.shared.words[this.#slot + TEXT_BYTES] = text
      ? this.shared.bytes.write(text, this.#textAt, this.chunkBytes)
      : 0;
    this.post(code, count);
  }

  isFlushed(): boolean {
    return true;
  }

  take(): unknown {
    const [start, bytes] = [this.#textAt, this.shared.words[this.#slot + TEXT_BYTES]!];
    const body = bytes === 0 ? null : JSON.parse(this.shared.bytes.toString("utf8", start, start + bytes));
    this.release();
    return body;
  }

  get #slot(): number {
    return this.firstSlot + (this.position & (this.slots - 1)) * SLOT_WORDS;
  }

  get #textAt(): number {
    return this.payload(this.chunkBytes) - this.shared.address;
  }
}
