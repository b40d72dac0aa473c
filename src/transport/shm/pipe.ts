import { type Operation, progress } from "../../core/operation";
import { clip, KiB } from "../../core/size";
import { struct } from "../../host/struct";
import { INLINE_BYTES } from "../../job/control/step-ring";
import type { Channel } from "./channel";
import { type ShmContext, SMALL_BYTES, shareOf } from "./common";
import { OneWayWriter } from "./one-way";

/** A short message still goes in a few pieces, so that the sender's copy overlaps the receiver's. */
const PIECES = 4;
const SHORTEST_PIECE = 16 * KiB;

/** Moves host bytes through one end of a channel. The sender has finished once the last piece is in it. */
export class Pipe
  extends struct({ code: "int", count: "number", address: "number", bytes: "number", piece: "int", offset: "number" })
  implements Operation
{
  readonly shm: ShmContext;
  readonly channel: Channel;
  private readonly writer = new OneWayWriter();
  private readonly sends: boolean;
  readonly #mismatch: (code: number, count: number) => Error;

  /** `mismatch` makes the error for a receiver that finds another call than its own. */
  constructor(shm: ShmContext, channel: Channel, sends: boolean, mismatch: (code: number, count: number) => Error) {
    super();
    this.shm = shm;
    this.channel = channel;
    this.sends = sends;
    this.#mismatch = mismatch;
  }

  start(code: number, count: number, address: number, bytes: number): this {
    this.code = code;
    this.count = count;
    this.address = address;
    this.bytes = bytes;
    this.piece = Math.min(
      this.channel.chunkBytes,
      bytes <= SHORTEST_PIECE ? bytes : Math.max(SHORTEST_PIECE, shareOf(bytes, PIECES)),
    );
    this.offset = 0;
    return this;
  }

  advance(): boolean {
    const { position } = this.channel;
    const isDone = this.move(this.shm.ring.shared.spins);
    progress.count += (this.channel.position - position) | 0;
    return isDone;
  }

  /** Moves pieces until the last, or one that is not ready within some polls. */
  move(spins: number): boolean {
    while (this.copy(spins)) {
      if (this.pass()) {
        this.claimNext();
        return true;
      }
      if (!this.shm.ring.shared.mayStep()) return false;
    }
    return false;
  }

  /** Copies the next piece into its slot, or out of it, if that is ready. `pass` must follow. */
  copy(spins: number): boolean {
    const { channel, code, count } = this;
    const bytes = clip(this.offset, this.piece, this.bytes);
    const address = this.address + this.offset;
    if (this.sends) {
      if (!channel.hasRoom(spins)) return false;
      this.writer.write(channel.payload(bytes), address, bytes);
    } else if (channel.arrived(spins)) {
      if (channel.code !== code || channel.count !== count) throw this.#mismatch(channel.code, channel.count);
      this.shm.deliver(address, channel.payload(bytes), bytes, this.bytes);
    } else {
      channel.want(code, count);
      return false;
    }
    return true;
  }

  /** Hands the slot to the other end, and returns whether that was the last piece. */
  pass(): boolean {
    if (this.sends) this.channel.post(this.code, this.count);
    else this.channel.release();
    this.offset = Math.min(this.bytes, this.offset + this.piece);
    return this.offset === this.bytes;
  }

  /** While the peer reads, a sender takes back the lines that its next message will write. */
  claimNext(): void {
    const { channel, piece } = this;
    if (this.sends && piece > INLINE_BYTES && channel.hasRoom(0))
      this.shm.claim(channel.payload(piece), Math.min(piece, SMALL_BYTES));
  }
}
