import { KiB, MiB, roundDown } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { APART, type Commons } from "../../job/control/shared-state";
import { NOTE_BYTES } from "../../job/control/step-ring";
import type { Letter, Line } from "../p2p/control-channel";

// A cell is laid out as on the board: a stamp, the call, and data that is short enough.
const [STAMP, CODE, COUNT] = [0, 1, 2];
const NOTE_OFFSET = 16;
const CELL_WORDS = APART / 4;
// The count of messages taken is followed by the stamp that the receiver waits for, and the call that it is making.
const [WANTED_STAMP, WANTED_CODE, WANTED_COUNT] = [1, 2, 4];

export interface ChannelShape {
  /** A power of two. */
  readonly cells: number;
  readonly chunkBytes: number;
}

/** For a receiver's answers, of which one is under way at a time. */
export const BACK_SHAPE: ChannelShape = { cells: 1, chunkBytes: KiB };

/** The channels into one rank share about this much. */
const BUDGET_BYTES = 2 * MiB;

export function forwardShape(size: number): ChannelShape {
  const cells = size <= 4 ? 16 : size <= 64 ? 8 : 2;
  return { cells, chunkBytes: Math.max(KiB, Math.min(32 * KiB, roundDown(BUDGET_BYTES / size / cells, KiB) - KiB)) };
}

/** A line that counts the messages taken, the cells, and a buffer for each. */
export function channelBytes({ cells, chunkBytes }: ChannelShape): number {
  return APART + cells * (APART + chunkBytes + APART);
}

/** One end of a ring of messages from one rank to another, in shared memory. */
export class Channel implements Line {
  readonly chunkBytes: number;
  /** How many messages this end has posted or taken. It wraps at 32 bits. */
  position = 0;
  readonly #commons: Commons;
  readonly #publish = hostKernels().publish;
  readonly #poll = hostKernels().poll;
  readonly #peer: number;
  readonly #cells: number;
  /** These two count in words. */
  readonly #taken: number;
  readonly #firstCell: number;
  readonly #firstBuffer: number;
  /** For the sender, how many messages it knows to have been taken. */
  #knownTaken = 0;

  /** `peer` is the other end's rank on this machine. */
  constructor(commons: Commons, address: number, { cells, chunkBytes }: ChannelShape, peer: number) {
    this.chunkBytes = chunkBytes;
    this.#commons = commons;
    this.#peer = peer;
    this.#cells = cells;
    this.#taken = (address - commons.address) / 4;
    this.#firstCell = this.#taken + CELL_WORDS;
    this.#firstBuffer = address + APART + cells * APART;
  }

  /** Where the next message's `bytes` of data are. */
  box(bytes: number): number {
    const slot = this.position & (this.#cells - 1);
    if (bytes > NOTE_BYTES) return this.#firstBuffer + slot * (this.chunkBytes + APART);
    return this.#commons.address + 4 * (this.#firstCell + slot * CELL_WORDS) + NOTE_OFFSET;
  }

  /** For the sender: whether the next message may be written. */
  hasRoom(spins = this.#commons.spins): boolean {
    if (((this.position - this.#knownTaken) | 0) < this.#cells) return true;
    const { words } = this.#commons;
    const stale = this.#knownTaken;
    if (this.#poll(words, this.#taken, stale, 0) !== 0) this.#poll(words, this.#taken, (stale + 1) | 0, spins);
    if (this.#poll(words, this.#taken, stale, 0) !== 0)
      return this.#commons.expect(this.#taken, (stale + 1) | 0, this.#peer);
    this.#knownTaken = Atomics.load(words, this.#taken);
    return true;
  }

  post(code: number, count: number): void {
    const { words, numbers } = this.#commons;
    const cell = this.#cell;
    words[cell + CODE] = code;
    numbers[(cell + COUNT) >> 1] = count;
    this.position = (this.position + 1) | 0;
    this.#publish(words, cell + STAMP, this.position, this.#cell);
    this.#commons.wake(cell + STAMP);
  }

  /** For the receiver: whether the next message is there. */
  arrived(): boolean {
    const { spins } = this.#commons;
    const stamp = (this.position + 1) | 0;
    const word = this.#cell + STAMP;
    return this.#poll(this.#commons.words, word, stamp, spins) !== 0 || this.#commons.expect(word, stamp, this.#peer);
  }

  get code(): number {
    return this.#commons.words[this.#cell + CODE]!;
  }

  get count(): number {
    return this.#commons.numbers[(this.#cell + COUNT) >> 1]!;
  }

  /** For a receiver that has to wait: says what it expects, so that a sender that leaves at once can tell a mismatch. */
  want(code: number, count: number): void {
    const { words, numbers } = this.#commons;
    const stamp = (this.position + 1) | 0;
    if (words[this.#taken + WANTED_STAMP] === stamp) return;
    words[this.#taken + WANTED_CODE] = code;
    numbers[(this.#taken + WANTED_COUNT) >> 1] = count;
    this.#publish(words, this.#taken + WANTED_STAMP, stamp, this.#taken);
  }

  /** For the sender: the oldest message that has not been taken, if the receiver waits for a different one. */
  unwanted(): { sent: Letter; wanted: Letter } | undefined {
    const { words, numbers } = this.#commons;
    const stamp = Atomics.load(words, this.#taken + WANTED_STAMP);
    const wanted = { code: words[this.#taken + WANTED_CODE]!, count: numbers[(this.#taken + WANTED_COUNT) >> 1]! };
    // The receiver takes a message before it wants the next, so these belong to `stamp` if that is still not taken.
    const taken = Atomics.load(words, this.#taken);
    if (taken === this.position || stamp !== ((taken + 1) | 0)) return undefined;
    const cell = this.#firstCell + (taken & (this.#cells - 1)) * CELL_WORDS;
    const sent = { code: words[cell + CODE]!, count: numbers[(cell + COUNT) >> 1]! };
    return sent.code === wanted.code && sent.count === wanted.count ? undefined : { sent, wanted };
  }

  /** Gives the message's cell back. */
  release(): void {
    this.position = (this.position + 1) | 0;
    this.#publish(this.#commons.words, this.#taken, this.position, this.#taken);
    this.#commons.wake(this.#taken);
  }

  put({ code, count, note }: Letter): void {
    new TextEncoder().encodeInto(`${JSON.stringify(note ?? null)}\0`, this.#text);
    this.post(code, count);
  }

  isFlushed(): boolean {
    return true;
  }

  take(): unknown {
    const text = this.#text;
    const note = JSON.parse(new TextDecoder().decode(text.subarray(0, text.indexOf(0))));
    this.release();
    return note;
  }

  get #cell(): number {
    return this.#firstCell + (this.position & (this.#cells - 1)) * CELL_WORDS;
  }

  get #text(): Uint8Array {
    return new Uint8Array(viewOf(this.box(this.chunkBytes), this.chunkBytes));
  }
}
