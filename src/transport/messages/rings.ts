// Lanes in shared memory. Only the pages that messages reach are ever made.
import { libc } from "../../../ffi/libc";
import { KiB } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { wakeAll } from "../../host/wait";
import { APART } from "../../job/control/shared-state";
import { LINE } from "../shm/common";
import { OneWayWriter } from "../shm/one-way";
import type { Inlet, Outlet } from "./lane";
import { capacityOf, FRAME_BYTES, FRAME_HEAD_BYTES, lineBytesOf, strideOf } from "./layout";

const LINE_WORDS = APART / 4;
// Each ring has a line that its sender writes, and one that its receiver does. The count of bytes wraps.
const [REWINDS, TAKEN] = [0, LINE_WORDS];
/** A ring that is found empty starts over once it has got this far, so a pair that keeps up touches no more. */
const REWIND_BYTES = 64 * KiB;

/** Where the data of a frame at `offset` starts. That of a full one starts a cache line. */
const dataAt = (offset: number, bytes: number): number =>
  bytes < FRAME_BYTES ? offset + FRAME_HEAD_BYTES : (offset + FRAME_HEAD_BYTES + LINE - 1) & -LINE;

/** A ring for each pair of a machine's ranks and each direction, and a doorbell for each rank. */
export class Rings {
  readonly #address: number;
  readonly #rank: number;
  readonly #size: number;
  readonly #words: Int32Array;

  constructor(address: number, rank: number, size: number) {
    this.#address = address;
    this.#rank = rank;
    this.#size = size;
    this.#words = new Int32Array(viewOf(address, lineBytesOf(size)));
  }

  /** The address of a word that is 1 from `arm` until a peer has written a frame for this rank, or taken one of its. */
  get doorbell(): number {
    return this.#address + 4 * this.#bellOf(this.#rank);
  }

  /** Look at the rings after this, and before sleeping. A peer looks at the word after it has written, so one sees the other. */
  arm(): void {
    Atomics.store(this.#words, this.#bellOf(this.#rank), 1);
  }

  to(peer: number): Outlet {
    return new RingOutlet(this.#ring(this.#rank, peer, peer));
  }

  from(peer: number): Inlet {
    return new RingInlet(this.#ring(peer, this.#rank, peer));
  }

  #bellOf(rank: number): number {
    return rank * (1 + 2 * this.#size) * LINE_WORDS;
  }

  #ring(sender: number, receiver: number, peer: number): Ring {
    const [size, bell] = [this.#size, this.#bellOf(peer)];
    const address = this.#address + lineBytesOf(size) + (receiver * size + sender) * strideOf(size);
    const lines = this.#bellOf(receiver) + (1 + 2 * sender) * LINE_WORDS;
    return {
      words: this.#words,
      lines,
      bell,
      bellAddress: this.#address + 4 * bell,
      address,
      capacity: capacityOf(size),
      stride: strideOf(size),
    };
  }
}

interface Ring {
  readonly words: Int32Array;
  readonly lines: number;
  /** The other end's. */
  readonly bell: number;
  readonly bellAddress: number;
  readonly address: number;
  readonly capacity: number;
  readonly stride: number;
}

abstract class RingEnd {
  readonly bytes: Buffer;
  protected readonly ring: Ring;
  protected readonly heads: Int32Array;
  /** The bytes that this end has written or taken, and where the next frame starts. */
  protected count = 0;
  protected offset = 0;
  /** It changes with each start, and is 0 before the first, so that a receiver touches no ring that is not in use. */
  protected rewinds = 0;

  constructor(ring: Ring) {
    this.ring = ring;
    this.bytes = Buffer.from(viewOf(ring.address, ring.stride));
    this.heads = new Int32Array(this.bytes.buffer);
  }

  isBusy(): boolean {
    return false;
  }

  close(): void {}

  protected pass(end: number): void {
    const bytes = (end - this.offset + 7) & -8;
    this.count = (this.count + bytes) | 0;
    this.offset = this.offset + bytes < this.ring.capacity ? this.offset + bytes : 0;
  }

  /** The atomic store follows this end's use of the frame, and the other end loads the word atomically before its own. */
  protected publish(to: Int32Array, word: number, value: number): void {
    const { words, bell, bellAddress } = this.ring;
    Atomics.store(to, word, value);
    if (Atomics.load(words, bell) !== 0 && Atomics.exchange(words, bell, 0) !== 0) wakeAll(bellAddress);
  }
}

class RingOutlet extends RingEnd implements Outlet {
  #knownTaken = 0;
  readonly #writer = new OneWayWriter();

  begin(): number {
    return FRAME_BYTES;
  }

  put(kind: number, data: Uint8Array, bytes: number): boolean {
    const { words, lines, address, capacity } = this.ring;
    const most = 2 * LINE + bytes;
    if (this.rewinds === 0 || this.offset > REWIND_BYTES || ((this.count - this.#knownTaken) | 0) + most > capacity) {
      this.#knownTaken = Atomics.load(words, lines + TAKEN);
      if (((this.count - this.#knownTaken) | 0) + most > capacity) return false;
      if (this.count === this.#knownTaken) {
        this.rewinds = 1 + (this.rewinds & 1);
        this.offset = this.heads[0] = 0;
        // As it also reads, no later write can overtake it.
        Atomics.exchange(words, lines + REWINDS, this.rewinds);
      }
    }
    const start = dataAt(this.offset, bytes);
    if (bytes === FRAME_BYTES) this.#writer.write(address + start, hostKernels().addressOf(data), bytes);
    else libc.raw.memcpy(address + start, data, bytes);
    const head = this.offset >> 2;
    this.heads[head + 1] = bytes;
    this.pass(start + bytes);
    // The receiver polls the next frame's kind, so that a short frame reaches it in one trip between cores.
    this.heads[this.offset >> 2] = 0;
    this.publish(this.heads, head, kind);
    return true;
  }

  isSent(): boolean {
    return true;
  }
}

class RingInlet extends RingEnd implements Inlet {
  start = 0;
  end = 0;

  next(): number {
    const { words, lines } = this.ring;
    const kind = this.rewinds && Atomics.load(this.heads, this.offset >> 2);
    // Read second, this tells whether that was a kind. The sender rewinds only an empty ring, and so not again meanwhile.
    const rewinds = Atomics.load(words, lines + REWINDS);
    if (rewinds !== this.rewinds) {
      this.rewinds = rewinds;
      this.offset = 0;
      return this.next();
    }
    if (kind === 0) return 0;
    const bytes = this.heads[(this.offset >> 2) + 1]!;
    this.start = dataAt(this.offset, bytes);
    this.end = this.start + bytes;
    return kind;
  }

  release(): void {
    this.pass(this.end);
    this.publish(this.ring.words, this.ring.lines + TAKEN, this.count);
  }
}
