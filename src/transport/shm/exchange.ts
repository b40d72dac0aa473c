import type { Buffers } from "../../core/bind";
import { type Call, FROM_ROOT, REDUCES, SCATTERS, TO_ROOT } from "../../core/call";
import type { Operation } from "../../core/operation";
import { clip, KiB, roundDown, roundUp } from "../../core/size";
import { LINE, PAYLOAD_BYTES, type ShmContext, SMALL_BYTES } from "./common";
import type { Swap } from "./swap";

const [SEND, RECEIVE, CHOOSE, SWAP, DONE] = [0, 1, 2, 3, 4];

/** From here on, a `Swap` repays its extra steps. */
const SWAP_BYTES = 32 * KiB;

/**
 * Any collective, as blocks between pairs of ranks. In each step a rank posts the next piece of every block that it
 * sends, and then copies or combines the pieces that are meant for it. A rank that only sends does not wait.
 *
 * If all ranks both send and receive, and their inputs are `comm.alloc` arrays, they read each other's in place.
 * Otherwise long blocks that are only copied, and have one reader each, are left to `Swap`.
 */
export class Exchange implements Operation {
  readonly #shm: ShmContext;
  readonly #swap: Swap;
  /** Where each rank's piece for this one is. */
  readonly #sources: Float64Array;
  #call!: Call;
  #buffers!: Buffers;
  #piece = 0;
  /** The distance between the pieces for different ranks, or 0 if all read the same one. */
  #stride = 0;
  #payloadBytes = 0;
  #offset = 0;
  #phase = SEND;
  #offering = false;
  #swaps = false;

  constructor(shm: ShmContext, swap: Swap) {
    this.#swap = swap;
    this.#shm = shm;
    this.#sources = new Float64Array(shm.ring.size);
  }

  start(call: Call, buffers: Buffers): this {
    const { bytes } = call;
    const slots = call.has(SCATTERS) ? call.size - 1 : 1;
    this.#call = call;
    this.#buffers = buffers;
    this.#piece = bytes * slots <= SMALL_BYTES ? bytes : Math.min(bytes, roundDown(PAYLOAD_BYTES / slots, LINE));
    this.#stride = slots === 1 ? 0 : roundUp(this.#piece, this.#piece > LINE ? LINE : call.type.bytes);
    this.#payloadBytes = slots === 1 ? this.#piece : slots * this.#stride;
    this.#offset = 0;
    this.#phase = SEND;
    this.#offering = bytes > SMALL_BYTES && !call.has(FROM_ROOT | TO_ROOT);
    this.#swaps =
      this.#offering && bytes >= SWAP_BYTES && !call.has(REDUCES) && (call.has(SCATTERS) || call.size === 2);
    return this;
  }

  advance(): boolean {
    const { ring, windows } = this.#shm;
    const call = this.#call;
    const hearsOthers = call.receives(ring.rank) && !(call.has(FROM_ROOT) && call.root === ring.rank);
    while (this.#phase !== SWAP) {
      if (this.#phase === SEND) {
        if (!ring.hasRoom()) return false;
        this.#send((this.#offering && windows.offer(this.#buffers, false)) || this.#swaps);
        this.#phase = this.#offering ? CHOOSE : RECEIVE;
      }
      if (hearsOthers && !ring.arrived()) return false;
      if (this.#phase === DONE) return true;

      this.#offering = false;
      if (this.#phase === CHOOSE && (this.#swaps || windows.offeredByAny())) {
        this.#phase = windows.sharedByAll() ? DONE : this.#swaps ? SWAP : SEND;
        if (this.#phase === SWAP) this.#swap.start(call, this.#buffers);
        if (this.#phase === DONE) this.#readDirectly();
        continue;
      }
      if (hearsOthers) this.#receive(this.#offset, this.#piece);
      this.#offset += this.#piece;
      if (this.#offset >= call.bytes) return true;
      this.#phase = SEND;
    }
    return this.#swap.advance();
  }

  /** A step that only makes an offer carries no data. */
  #send(isOffer: boolean): void {
    const { ring } = this.#shm;
    const { rank, size } = ring;
    const call = this.#call;
    const offset = this.#offset;
    const input = this.#buffers.inputAddress + offset;
    for (let from = 0; from < size; from++) {
      this.#sources[from] = ring.payload(from, this.#payloadBytes) + (rank < from ? rank : rank - 1) * this.#stride;
    }
    const payload = ring.payload(rank, this.#payloadBytes);
    if (!isOffer && call.has(SCATTERS)) {
      for (let to = 0; to < size; to++) {
        const bytes = to === rank ? 0 : clip(offset, this.#piece, call.bytesBetween(rank, to));
        this.#copy(payload + (to < rank ? to : to - 1) * this.#stride, input + call.inputOffset(rank, to), bytes);
      }
    } else if (!isOffer && !(call.has(TO_ROOT) && rank === call.root)) {
      this.#copy(payload, input, clip(offset, this.#piece, call.bytesBetween(rank, call.root)));
    }
    ring.post(this.#payloadBytes);
    // This fills the time that the step takes to arrive.
    if (!isOffer) this.#keepOwn(offset, this.#piece);
  }

  #keepOwn(offset: number, piece: number): void {
    const { rank } = this.#shm.ring;
    const call = this.#call;
    const from = this.#buffers.inputAddress + call.inputOffset(rank, rank) + offset;
    const to = this.#buffers.outputAddress + call.outputOffset(rank, rank) + offset;
    if (call.has(REDUCES)) this.#sources[rank] = from;
    else if (to !== from) this.#deliver(to, from, clip(offset, piece, call.bytesBetween(rank, rank)));
  }

  #receive(offset: number, piece: number): void {
    const { ring, table, kernels } = this.#shm;
    const { rank, size } = ring;
    const call = this.#call;
    const output = this.#buffers.outputAddress + offset;
    if (call.has(REDUCES)) {
      for (let from = 0; from < size; from++) table[from] = this.#sources[from]!;
      table[size] = output;
      kernels.reducer(call.type, call.op)(table, size, 1, clip(offset, piece, call.bytesBetween(rank, rank)));
      return;
    }
    // Each rank starts with a different sender, so that they do not all ask one core at once.
    for (let i = 1; i < size; i++) {
      const from = rank + i < size ? rank + i : rank + i - size;
      const bytes = clip(offset, piece, call.bytesBetween(from, rank));
      this.#deliver(output + call.outputOffset(from, rank), this.#sources[from]!, bytes);
    }
  }

  /** A last step tells the peers that their inputs are theirs again. */
  #readDirectly(): void {
    const { ring, windows } = this.#shm;
    const call = this.#call;
    for (let from = 0; from < ring.size; from++) {
      if (from !== ring.rank) this.#sources[from] = windows.inputOf(from) + call.inputOffset(from, ring.rank);
    }
    this.#keepOwn(0, call.bytes);
    this.#receive(0, call.bytes);
    windows.finish();
  }

  #copy(to: number, from: number, bytes: number): void {
    if (bytes > SMALL_BYTES) this.#shm.kernels.copy(to, from, bytes);
    else if (bytes > 0) this.#shm.memcpy(to, from, bytes);
  }

  #deliver(to: number, from: number, bytes: number): void {
    if (bytes > SMALL_BYTES) this.#shm.deliver(to, from, bytes, this.#call.bytes * this.#call.size);
    else if (bytes > 0) this.#shm.memcpy(to, from, bytes);
  }
}
