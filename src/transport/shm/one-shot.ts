// Short messages, in one step.
import type { Buffers } from "../../core/bind";
import { type Call, GATHERS, REDUCES, SCATTERS } from "../../core/call";
import type { Operation } from "../../core/operation";
import type { Reducer } from "../../host/kernels";
import { INLINE_BYTES } from "../../job/control/step-ring";
import type { ShmContext } from "./common";

/** An all-gather, reduce-scatter or all-to-all of even blocks. Every rank posts all that the others need from it. */
export class OneShotExchange implements Operation {
  readonly #shm: ShmContext;
  #reduce!: Reducer;
  #traits = 0;
  #input = 0;
  #output = 0;
  #bytes = 0;
  #posted = false;

  constructor(shm: ShmContext) {
    this.#shm = shm;
  }

  start(call: Call, buffers: Buffers): this {
    if (call.traits & REDUCES) this.#reduce = this.#shm.kernels.reducer(call.type, call.op);
    this.#traits = call.traits;
    this.#input = buffers.inputAddress;
    this.#output = buffers.outputAddress;
    this.#bytes = call.bytes;
    this.#posted = false;
    return this;
  }

  advance(): boolean {
    const { ring, table, memcpy } = this.#shm;
    if (!this.#posted) {
      if (!ring.hasRoom()) return false;
      this.#post();
    }
    if (!ring.arrived()) return false;
    const { rank, size } = ring;
    const bytes = this.#bytes;
    if (this.#traits & REDUCES) this.#reduce(table, size, 1, bytes);
    else
      for (let from = 0; from < size; from++)
        if (from !== rank) memcpy(this.#output + from * bytes, table[from]!, bytes);
    return true;
  }

  /** A rank leaves its own block out of what it posts, so that more fits the slot. */
  #post(): void {
    const { ring, table, memcpy } = this.#shm;
    const { rank, size } = ring;
    const bytes = this.#bytes;
    const stride = this.#traits & SCATTERS ? bytes : 0;
    const payloadBytes = stride === 0 ? bytes : (size - 1) * bytes;
    const own = this.#input + rank * stride;
    const before = rank * stride;
    const payload = ring.payload(rank, payloadBytes);
    if (before > 0) memcpy(payload, this.#input, before);
    if (before < payloadBytes) memcpy(payload + before, own + stride, payloadBytes - before);
    for (let from = 0; from < size; from++) {
      table[from] = from === rank ? own : ring.payload(from, payloadBytes) + (rank < from ? before : before - stride);
    }
    ring.post(payloadBytes);
    this.#posted = true;

    // The rest fills the time that the step takes to arrive.
    const target = this.#output + rank * bytes;
    table[size] = this.#output;
    if (this.#traits & GATHERS && target !== own) memcpy(target, own, bytes);
    if (payloadBytes > INLINE_BYTES) this.#shm.kernels.claim(ring.payload(rank, payloadBytes), payloadBytes);
  }
}

/** Every rank posts its whole input, and every rank reduces them all. */
export class OneShotAllReduce implements Operation {
  readonly #shm: ShmContext;
  #reduce!: Reducer;
  #buffers!: Buffers;
  #bytes = 0;
  #posted = false;

  constructor(shm: ShmContext) {
    this.#shm = shm;
  }

  start(call: Call, buffers: Buffers): this {
    this.#reduce = this.#shm.kernels.reducer(call.type, call.op);
    this.#buffers = buffers;
    this.#bytes = call.bytes;
    this.#posted = false;
    return this;
  }

  advance(): boolean {
    const { ring, table, memcpy } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const bytes = this.#bytes;
    if (!this.#posted) {
      if (!ring.hasRoom()) return false;
      const { rank, size } = ring;
      for (let r = 0; r < size; r++) table[r] = ring.payload(r, bytes);
      memcpy(table[rank]!, inputAddress, bytes);
      ring.post(bytes);
      this.#posted = true;
      // The posted copy is on its way to the peers' caches, and the input is still in this one.
      table[rank] = inputAddress;
      table[size] = outputAddress;
      if (bytes > INLINE_BYTES) this.#shm.kernels.claim(ring.payload(rank, bytes), bytes);
    }
    if (!ring.arrived()) return false;
    this.#reduce(table, ring.size, 1, bytes);
    return true;
  }
}

/** The root posts its whole input, and does not wait for it to arrive. */
export class OneShotBroadcast implements Operation {
  readonly #shm: ShmContext;
  #buffers!: Buffers;
  #root = 0;
  #bytes = 0;
  /** Where the data will be, once this rank has posted. */
  #payload = 0;

  constructor(shm: ShmContext) {
    this.#shm = shm;
  }

  start(call: Call, buffers: Buffers): this {
    this.#buffers = buffers;
    this.#root = call.root;
    this.#bytes = call.bytes;
    this.#payload = 0;
    return this;
  }

  advance(): boolean {
    const { ring, memcpy } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const bytes = this.#bytes;
    if (this.#payload === 0) {
      if (!ring.hasRoom()) return false;
      const isRoot = ring.rank === this.#root;
      this.#payload = ring.payload(this.#root, bytes);
      if (isRoot) memcpy(this.#payload, inputAddress, bytes);
      ring.post(bytes);
      if (isRoot) {
        if (outputAddress !== inputAddress) memcpy(outputAddress, inputAddress, bytes);
        // While the others read, the root takes back the lines that the next broadcast will write.
        if (bytes > INLINE_BYTES) this.#shm.kernels.claim(ring.payload(this.#root, bytes), bytes);
        return true;
      }
    }
    if (!ring.arrived()) return false;
    memcpy(outputAddress, this.#payload, bytes);
    return true;
  }
}
