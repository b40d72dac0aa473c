import type { Call } from "../../core/call";
import type { Operation } from "../../core/operation";
import { KiB, MiB } from "../../core/size";
import type { Reducer } from "../../host/kernels";
import { clip, LINE, type ShmContext, shareOf } from "./common";
import type { HostBuffers } from "./windows";

/** One step: every rank posts its whole input, and every rank reduces them all. */
export class WholeAllReduce implements Operation {
  readonly #shm: ShmContext;
  #reduce!: Reducer;
  #buffers!: HostBuffers;
  #bytes = 0;
  #posted = false;

  constructor(shm: ShmContext) {
    this.#shm = shm;
  }

  start(call: Call, buffers: HostBuffers): this {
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
    }
    if (!board.arrived()) return false;
    this.#reduce(table, board.size, 1, bytes);
    return true;
  }
}

/** The most that one rank stages in one round. Two rounds of it, with the input, fit a core's cache. */
const ROUND_BYTES = Number(process.env.T_ROUND ?? 128) * KiB;
const MIN_SLICE_BYTES = Number(process.env.T_MINSLICE ?? 16) * KiB;

/** The size of a slice when `size` ranks have a long message. */
function fullSliceBytes(size: number): number {
  return Math.min(Math.max(shareOf(ROUND_BYTES, size), MIN_SLICE_BYTES), Math.floor(MiB / size / LINE) * LINE);
}

/** The staging that each rank needs for `SlicedAllReduce`. */
export function sliceStagingBytes(size: number): number {
  return 2 * size * fullSliceBytes(size);
}

const [OFFER, CHOOSE, STAGED, DONE] = [0, 1, 2, 3];

/**
 * Each rank reduces one slice of every round, so all ranks get the same bits.
 *
 * Ordinary arrays go through two staging buffers a rank, used in turn. A rank stages its peers' slices of round k.
 * One step later each peer reduces its slice, and writes the result over what it read. One more step, and the rank
 * takes the results out as it puts round k + 2 in. So a line crosses between cores only with useful data, and is
 * written only by the core that has just fetched it.
 *
 * If all ranks pass `comm.alloc` arrays, each reduces its share straight from all inputs to all outputs.
 */
export class SlicedAllReduce implements Operation {
  readonly #shm: ShmContext;
  readonly #staging: Float64Array;
  readonly #stride: number;
  #reduce!: Reducer;
  #buffers!: HostBuffers;
  #bytes = 0;
  #slice = 0;
  #rounds = 0;
  /** The next round to stage. */
  #round = 0;
  #phase = OFFER;

  /** `staging` has the address of each rank's `sliceStagingBytes`. */
  constructor(shm: ShmContext, staging: Float64Array) {
    this.#shm = shm;
    this.#staging = staging;
    this.#stride = fullSliceBytes(shm.board.size);
  }

  start(call: Call, buffers: HostBuffers): this {
    const { size } = this.#shm.board;
    this.#reduce = this.#shm.kernels.reducer(call.type, call.op);
    this.#buffers = buffers;
    this.#bytes = call.bytes;
    this.#slice = Math.min(this.#stride, shareOf(call.bytes, size));
    this.#rounds = Math.ceil(call.bytes / (size * this.#slice));
    this.#round = 0;
    this.#phase = OFFER;
    return this;
  }

  advance(): boolean {
    const { board, windows } = this.#shm;
    if (this.#phase === OFFER) {
      if (!board.hasRoom()) return false;
      if (!windows.offer(this.#buffers)) this.#turnOver();
      board.post();
      this.#phase = CHOOSE;
    }
    while (board.arrived()) {
      if (this.#phase === DONE) return true;
      if (this.#phase === CHOOSE && windows.offeredByAny()) {
        this.#phase = windows.sharedByAll() ? DONE : STAGED;
        if (this.#phase === DONE) this.#reduceDirectly();
        // Those who hoped to go direct catch up.
        else if (this.#round === 0) this.#turnOver();
      } else {
        this.#phase = STAGED;
        if (this.#round <= this.#rounds) this.#reduceSlice(this.#round - 1);
        this.#turnOver();
        if (this.#round === this.#rounds + 2) return true;
      }
      board.post();
    }
    return false;
  }

  /** Takes the results of the round before last out of a staging buffer, and puts the next round in. */
  #turnOver(): void {
    const { board, kernels, memcpy } = this.#shm;
    const { inputAddress, outputAddress } = this.#buffers;
    const round = this.#round++;
    for (let owner = 0; owner < board.size; owner++) {
      if (owner === board.rank) continue;
      const staged = this.#stagedAt(board.rank, round, owner);
      const next = (round * board.size + owner) * this.#slice;
      const ready = next - 2 * board.size * this.#slice;
      const incoming = clip(next, this.#slice, this.#bytes);
      const outgoing = round < 2 ? 0 : clip(ready, this.#slice, this.#bytes);
      const both = Math.min(incoming, outgoing);
      if (both > 0) kernels.relay(outputAddress + ready, staged, inputAddress + next, both);
      if (outgoing > both) memcpy(outputAddress + ready + both, staged + both, outgoing - both);
      else if (incoming > both) memcpy(staged, inputAddress + next, incoming);
    }
  }

  #reduceSlice(round: number): void {
    const { board, table } = this.#shm;
    const { rank, size } = board;
    const offset = (round * size + rank) * this.#slice;
    for (let r = 0; r < size; r++) {
      table[r] = r === rank ? this.#buffers.inputAddress + offset : this.#stagedAt(r, round, rank);
      table[size + r] = r === rank ? this.#buffers.outputAddress + offset : this.#stagedAt(r, round, rank);
    }
    this.#reduce(table, size, size, clip(offset, this.#slice, this.#bytes));
  }

  #reduceDirectly(): void {
    const { board, table, windows } = this.#shm;
    const { rank, size } = board;
    const share = shareOf(this.#bytes, size);
    const offset = rank * share;
    for (let r = 0; r < size; r++) {
      table[r] = (r === rank ? this.#buffers.inputAddress : windows.inputOf(r)) + offset;
      table[size + r] = (r === rank ? this.#buffers.outputAddress : windows.outputOf(r)) + offset;
    }
    this.#reduce(table, size, size, clip(offset, share, this.#bytes));
  }

  /** Where `rank` stages the slice of a round that `owner` reduces. */
  #stagedAt(rank: number, round: number, owner: number): number {
    return this.#staging[rank]! + ((round % 2) * this.#shm.board.size + owner) * this.#stride;
  }
}
