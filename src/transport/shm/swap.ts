import type { Buffers } from "../../core/bind";
import type { Call } from "../../core/call";
import type { Operation } from "../../core/operation";
import { clip, roundUp } from "../../core/size";
import { LINE, type ShmContext } from "./common";
import type { Slices } from "./slices";

/**
 * Long blocks that each have one reader. A pair of ranks has two slots, which trade directions at every step: a rank
 * takes a piece out of a slot and puts its own next piece in, so it writes only lines that it has just fetched.
 *
 * There is an even number of rounds. A rank then starts and ends in its own staging, as `TwoShotAllReduce` expects.
 */
export class Swap implements Operation {
  readonly #shm: ShmContext;
  readonly #slices: Slices;
  #call!: Call;
  #buffers!: Buffers;
  #piece = 0;
  #rounds = 0;
  #round = 0;

  constructor(shm: ShmContext, slices: Slices) {
    this.#shm = shm;
    this.#slices = slices;
  }

  /** The last step must have arrived. */
  start(call: Call, buffers: Buffers): this {
    this.#call = call;
    this.#buffers = buffers;
    this.#rounds = roundUp(call.bytes / this.#slices.bytes, 2);
    this.#piece = roundUp(call.bytes / this.#rounds, LINE);
    this.#round = 0;
    return this;
  }

  advance(): boolean {
    const { ring } = this.#shm;
    const { rank, size } = ring;
    while (ring.arrived()) {
      const round = this.#round++;
      // Each rank starts with a different peer, so that they do not all ask one core at once.
      for (let i = 1; i < size; i++) this.#trade((rank + i) % size, round);
      if (round === this.#rounds) return true;
      ring.post();
      this.#keepOwn(round * this.#piece);
    }
    return false;
  }

  /** Takes the peer's piece of the round before, and leaves this round's in its place. */
  #trade(peer: number, round: number): void {
    const { ring, kernels } = this.#shm;
    const { rank } = ring;
    const call = this.#call;
    const piece = this.#piece;
    const slot = round % 2 === 0 ? this.#slices.at(rank, 0, peer) : this.#slices.at(peer, 0, rank);
    const from = this.#buffers.inputAddress + call.inputOffset(rank, peer) + round * piece;
    const to = this.#buffers.outputAddress + call.outputOffset(peer, rank) + (round - 1) * piece;
    const given = clip(round * piece, piece, call.bytesBetween(rank, peer));
    const taken = round === 0 ? 0 : clip((round - 1) * piece, piece, call.bytesBetween(peer, rank));
    const both = Math.min(given, taken);
    if (both > 0) kernels.relay(to, slot, from, both);
    if (taken > both) kernels.copy(to + both, slot + both, taken - both);
    if (given > both) kernels.copy(slot + both, from + both, given - both);
  }

  #keepOwn(offset: number): void {
    const { rank, size } = this.#shm.ring;
    const call = this.#call;
    const from = this.#buffers.inputAddress + call.inputOffset(rank, rank) + offset;
    const to = this.#buffers.outputAddress + call.outputOffset(rank, rank) + offset;
    if (to !== from)
      this.#shm.deliver(to, from, clip(offset, this.#piece, call.bytesBetween(rank, rank)), call.bytes * size);
  }
}
