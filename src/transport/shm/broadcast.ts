import type { Buffers } from "../../core/bind";
import type { Call } from "../../core/call";
import type { Operation } from "../../core/operation";
import { clip } from "../../core/size";
import { PAYLOAD_BYTES, type ShmContext, SMALL_BYTES, shareOf } from "./common";
import { OneWayWriter } from "./one-way";

const [SEND, RECEIVE, CHOOSE, DONE] = [0, 1, 2, 3];
/** A short message still goes in a few pieces, so that the root's copy overlaps the others'. */
const PIECES = 4;

/**
 * The root posts its data a piece to a step, and the others copy each piece out. The root waits only when it runs
 * out of slots, so it may return before the others have called.
 *
 * If all ranks pass `comm.alloc` arrays, they share the copying, straight from the root's array.
 */
export class PipelinedBroadcast implements Operation {
  readonly #shm: ShmContext;
  readonly #writer: OneWayWriter;
  #buffers!: Buffers;
  #root = 0;
  #bytes = 0;
  #piece = 0;
  #offset = 0;
  #payload = 0;
  #phase = SEND;
  /** True while the first step, which carries the offers of windows, is under way. */
  #offering = false;

  constructor(shm: ShmContext) {
    this.#shm = shm;
    this.#writer = new OneWayWriter(shm.kernels);
  }

  start(call: Call, buffers: Buffers): this {
    this.#buffers = buffers;
    this.#root = call.root;
    this.#bytes = call.bytes;
    this.#piece = Math.min(PAYLOAD_BYTES, Math.max(SMALL_BYTES, shareOf(call.bytes, PIECES)));
    this.#offset = 0;
    this.#phase = SEND;
    this.#offering = true;
    return this;
  }

  advance(): boolean {
    const { ring, windows } = this.#shm;
    const isRoot = ring.rank === this.#root;
    for (;;) {
      if (this.#phase === SEND) {
        if (!ring.hasRoom()) return false;
        this.#payload = ring.payload(this.#root, PAYLOAD_BYTES);
        const offered = this.#offering && windows.offer(this.#buffers);
        if (isRoot && !offered) {
          this.#offering = false;
          if (this.#send()) return true;
          continue;
        }
        ring.post(PAYLOAD_BYTES);
        this.#phase = this.#offering ? CHOOSE : RECEIVE;
      }
      if (!ring.arrived()) return false;
      if (this.#phase === DONE) return true;

      const carriesData = this.#phase === RECEIVE || !windows.offeredBy(this.#root);
      this.#offering = false;
      this.#phase = SEND;
      if (carriesData) {
        if (this.#receive()) return true;
      } else if (windows.sharedByAll()) {
        this.#phase = DONE;
        this.#copyDirectly();
        windows.finish();
      }
    }
  }

  abandon(): void {
    if (this.#phase === CHOOSE || this.#phase === DONE) this.#shm.windows.withdraw(this.#buffers, this.#bytes);
  }

  /** Posts the next piece, and returns whether it was the last. */
  #send(): boolean {
    const { ring, kernels } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const bytes = clip(this.#offset, this.#piece, this.#bytes);
    const from = inputAddress + this.#offset;
    if (bytes === PAYLOAD_BYTES) this.#writer.write(this.#payload, from, bytes);
    else kernels.copy(this.#payload, from, bytes);
    ring.post(PAYLOAD_BYTES);
    if (outputAddress !== inputAddress) this.#shm.deliver(outputAddress + this.#offset, from, bytes, this.#bytes);
    this.#offset += bytes;
    return this.#offset === this.#bytes;
  }

  #receive(): boolean {
    const bytes = clip(this.#offset, this.#piece, this.#bytes);
    this.#shm.deliver(this.#buffers.outputAddress + this.#offset, this.#payload, bytes, this.#bytes);
    this.#offset += bytes;
    return this.#offset === this.#bytes;
  }

  /** Each rank copies its share of the root's input to every output. */
  #copyDirectly(): void {
    const { ring, windows } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const source = ring.rank === this.#root ? inputAddress : windows.inputOf(this.#root);
    const share = shareOf(this.#bytes, ring.size);
    const end = Math.min(this.#bytes, (ring.rank + 1) * share);
    // A piece stays in cache while it goes to one output after another.
    for (let offset = ring.rank * share; offset < end; offset += PAYLOAD_BYTES) {
      for (let r = 0; r < ring.size; r++) {
        const output = r === ring.rank ? outputAddress : windows.outputOf(r);
        if (output === source) continue;
        this.#shm.deliver(output + offset, source + offset, clip(offset, PAYLOAD_BYTES, end), this.#bytes);
      }
    }
  }
}
