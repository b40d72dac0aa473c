import { clip } from "../../core/size";
import { struct } from "../../host/struct";
import { type ShmContext, shareOf } from "./common";
import type { RankCall } from "./rank-call";

/**
 * Long blocks that each have one reader. A pair of ranks has two slots, which trade directions at every step: a rank
 * takes a piece out of a slot and puts its own next piece in, so it writes only lines that it has just fetched.
 *
 * There is an even number of rounds. A rank then starts and ends in its own staging, as `TwoShotAllReduce` expects.
 */
export class Swap extends struct({ piece: "int", rounds: "int", round: "int" }) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
  }

  /** The last step must have arrived. */
  start(): void {
    const { bytes } = this.call;
    this.rounds = 2 * Math.ceil(bytes / (2 * this.shm.slices.bytes));
    this.piece = shareOf(bytes, this.rounds);
    this.round = 0;
  }

  advance(): boolean {
    const { ring } = this.shm;
    const { rank, size } = ring;
    while (ring.arrived()) {
      const { round } = this;
      this.round++;
      // Each rank starts with a different peer, so that they do not all ask one core at once.
      for (let i = 1; i < size; i++) this.#trade((rank + i) % size, round);
      if (round === this.rounds) return true;
      ring.post();
      this.#keepOwn(round * this.piece);
    }
    return false;
  }

  /** Takes the peer's piece of the round before, and leaves this round's in its place. */
  #trade(peer: number, round: number): void {
    const { shm, call, piece } = this;
    const { rank } = shm.ring;
    const slot = round % 2 === 0 ? shm.slices.at(rank, 0, peer) : shm.slices.at(peer, 0, rank);
    const from = call.inputFor(peer) + round * piece;
    const to = call.outputFor(peer) + (round - 1) * piece;
    const given = clip(round * piece, piece, call.bytesTo(peer));
    const taken = round === 0 ? 0 : clip((round - 1) * piece, piece, call.bytesFrom(peer));
    const both = Math.min(given, taken);
    if (both > 0) shm.relay(to, slot, from, both);
    if (taken > both) shm.copy(to + both, slot + both, taken - both);
    if (given > both) shm.copy(slot + both, from + both, given - both);
  }

  #keepOwn(offset: number): void {
    const { shm, call } = this;
    const { rank, size } = shm.ring;
    const from = call.inputFor(rank) + offset;
    const to = call.outputFor(rank) + offset;
    if (to !== from) shm.deliver(to, from, clip(offset, this.piece, call.bytesTo(rank)), call.bytes * size);
  }
}
