// Short messages, in one step.
import type { Buffers } from "../../core/bind";
import { type Call, JOINS, REDUCES, SPLITS } from "../../core/call";
import type { Operation } from "../../core/operation";
import type { Reducer } from "../../host/kernels";
import { NOTE_BYTES } from "../../job/control/step-ring";
import type { ShmContext } from "./common";

/** An all-gather, reduce-scatter or all-to-all of even blocks. Every rank posts all that the others need from it. */
export class WholeExchange implements Operation {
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
    const { board, table, memcpy } = this.#shm;
    if (!this.#posted) {
      if (!board.hasRoom()) return false;
      this.#post();
    }
    if (!board.arrived()) return false;
    const { rank, size } = board;
    const bytes = this.#bytes;
    if (this.#traits & REDUCES) this.#reduce(table, size, 1, bytes);
    else
      for (let from = 0; from < size; from++)
        if (from !== rank) memcpy(this.#output + from * bytes, table[from]!, bytes);
    return true;
  }

  /** A rank leaves its own block out of what it posts, so that more fits the cell. */
  #post(): void {
    const { board, table, memcpy } = this.#shm;
    const { rank, size } = board;
    const bytes = this.#bytes;
    const stride = this.#traits & SPLITS ? bytes : 0;
    const boxBytes = stride === 0 ? bytes : (size - 1) * bytes;
    const own = this.#input + rank * stride;
    const before = rank * stride;
    const box = board.box(rank, boxBytes);
    if (before > 0) memcpy(box, this.#input, before);
    if (before < boxBytes) memcpy(box + before, own + stride, boxBytes - before);
    for (let from = 0; from < size; from++) {
      table[from] = from === rank ? own : board.box(from, boxBytes) + (rank < from ? before : before - stride);
    }
    board.post(boxBytes);
    this.#posted = true;

    // The rest fills the time that the step takes to arrive.
    const target = this.#output + rank * bytes;
    table[size] = this.#output;
    if (this.#traits & JOINS && target !== own) memcpy(target, own, bytes);
    if (boxBytes > NOTE_BYTES) this.#shm.kernels.claim(board.box(rank, boxBytes), boxBytes);
  }
}

/** Every rank posts its whole input, and every rank reduces them all. */
export class WholeAllReduce implements Operation {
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
    const { board, table, memcpy } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const bytes = this.#bytes;
    if (!this.#posted) {
      if (!board.hasRoom()) return false;
      const { rank, size } = board;
      for (let r = 0; r < size; r++) table[r] = board.box(r, bytes);
      memcpy(table[rank]!, inputAddress, bytes);
      board.post(bytes);
      this.#posted = true;
      // The posted copy is on its way to the peers' caches, and the input is still in this one.
      table[rank] = inputAddress;
      table[size] = outputAddress;
      if (bytes > NOTE_BYTES) this.#shm.kernels.claim(board.box(rank, bytes), bytes);
    }
    if (!board.arrived()) return false;
    this.#reduce(table, board.size, 1, bytes);
    return true;
  }
}

/** The root posts its whole input, and does not wait for it to arrive. */
export class WholeBroadcast implements Operation {
  readonly #shm: ShmContext;
  #buffers!: Buffers;
  #root = 0;
  #bytes = 0;
  /** Where the data will be, once this rank has posted. */
  #box = 0;

  constructor(shm: ShmContext) {
    this.#shm = shm;
  }

  start(call: Call, buffers: Buffers): this {
    this.#buffers = buffers;
    this.#root = call.root;
    this.#bytes = call.bytes;
    this.#box = 0;
    return this;
  }

  advance(): boolean {
    const { board, memcpy } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const bytes = this.#bytes;
    if (this.#box === 0) {
      if (!board.hasRoom()) return false;
      const isRoot = board.rank === this.#root;
      this.#box = board.box(this.#root, bytes);
      if (isRoot) memcpy(this.#box, inputAddress, bytes);
      board.post(bytes);
      if (isRoot) {
        if (outputAddress !== inputAddress) memcpy(outputAddress, inputAddress, bytes);
        // While the others read, the root takes back the lines that the next broadcast will write.
        if (bytes > NOTE_BYTES) this.#shm.kernels.claim(board.box(this.#root, bytes), bytes);
        return true;
      }
    }
    if (!board.arrived()) return false;
    memcpy(outputAddress, this.#box, bytes);
    return true;
  }
}
