import { type Operation, progress } from "../../core/operation";
import { clip, KiB } from "../../core/size";
import { INLINE_BYTES } from "../../job/control/step-ring";
import type { Channel } from "./channel";
import { type ShmContext, SMALL_BYTES, shareOf } from "./common";

/** A short message still goes in a few pieces, so that the sender's copy overlaps the receiver's. */
const PIECES = 4;
const SHORTEST_PIECE = 4 * KiB;

/** Moves host bytes through one end of a channel. The sender has finished once the last piece is in it. */
export class Pipe implements Operation {
  readonly #shm: ShmContext;
  readonly #channel: Channel;
  readonly #sends: boolean;
  readonly #mismatch: (code: number, count: number) => Error;
  #code = 0;
  #count = 0;
  #address = 0;
  #bytes = 0;
  #piece = 0;
  #offset = 0;

  /** `mismatch` makes the error for a receiver that finds another call than its own. */
  constructor(shm: ShmContext, channel: Channel, sends: boolean, mismatch: (code: number, count: number) => Error) {
    this.#shm = shm;
    this.#channel = channel;
    this.#sends = sends;
    this.#mismatch = mismatch;
  }

  start(code: number, count: number, address: number, bytes: number): this {
    this.#code = code;
    this.#count = count;
    this.#address = address;
    this.#bytes = bytes;
    this.#piece = Math.min(
      this.#channel.chunkBytes,
      bytes <= SHORTEST_PIECE ? bytes : Math.max(SHORTEST_PIECE, shareOf(bytes, PIECES)),
    );
    this.#offset = 0;
    return this;
  }

  advance(): boolean {
    const channel = this.#channel;
    const shm = this.#shm;
    do {
      const bytes = clip(this.#offset, this.#piece, this.#bytes);
      const address = this.#address + this.#offset;
      if (this.#sends) {
        if (!channel.hasRoom()) return false;
        if (bytes > SMALL_BYTES) shm.kernels.copy(channel.payload(bytes), address, bytes);
        else shm.memcpy(channel.payload(bytes), address, bytes);
        channel.post(this.#code, this.#count);
      } else {
        if (!channel.arrived()) {
          channel.want(this.#code, this.#count);
          return false;
        }
        if (channel.code !== this.#code || channel.count !== this.#count)
          throw this.#mismatch(channel.code, channel.count);
        if (bytes > SMALL_BYTES) shm.deliver(address, channel.payload(bytes), bytes, this.#bytes);
        else shm.memcpy(address, channel.payload(bytes), bytes);
        channel.release();
      }
      progress.count++;
      this.#offset += bytes;
      if (this.#offset === this.#bytes) {
        // While the peer reads, the sender takes back the lines that its next message will write.
        if (this.#sends && bytes > INLINE_BYTES && channel.hasRoom(0))
          shm.kernels.claim(channel.payload(bytes), Math.min(bytes, SMALL_BYTES));
        return true;
      }
    } while (shm.ring.shared.mayStep());
    return false;
  }
}
