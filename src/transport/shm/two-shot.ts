import { clip, KiB } from "../../core/size";
import { struct } from "../../host/struct";
import { type ShmContext, shareOf } from "./common";
import type { RankCall } from "./rank-call";
import { BUFFERS, type Slices } from "./slices";

/** A reduction asks in advance for all of a slice but this much of its start. */
const HEAD_BYTES = KiB;
/** Up to here, the peers' results are asked for together, because one alone has too few misses to overlap. */
const SHORT_SLICE_BYTES = 2 * KiB;

const [OFFER, STAGED, CHOOSE, FINISH, DONE] = [0, 1, 2, 3, 4];

/**
 * Each rank reduces one slice of every round, so all ranks get the same bits.
 *
 * Ordinary arrays go through staging, in a pipeline. In one step a rank stages its peers' slices of round k, reduces
 * its own slice of round k - 1, and collects the peers' results of round k - 2.
 *
 * A rank writes only lines that it has just fetched, which saves a trip between cores for each. With more than two
 * ranks, it stages its next slice for a peer where it read that peer's last; its result is written once, and all read
 * it there. With two, the result goes over the slice that it was made from, and the next slice over that.
 *
 * If all ranks pass `comm.alloc` arrays, each reduces its share straight from all inputs to all outputs.
 *
 * With more than two ranks it also serves `reduce`, where only the root collects.
 */
export class TwoShotAllReduce extends struct({
  slice: "int",
  rounds: "int",
  /** The next round to stage. */
  round: "int",
  phase: "int",
}) {
  private readonly shm: ShmContext;
  private readonly slices: Slices;
  private readonly call: RankCall;
  private readonly isPair: boolean;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.slices = shm.slices;
    this.call = call;
    this.isPair = shm.ring.size === 2;
  }

  /** Whether peers may write to this rank's output. */
  get mayBeWritten(): boolean {
    return this.phase >= CHOOSE;
  }

  start(): void {
    const { size } = this.shm.ring;
    this.slice = Math.min(this.slices.bytes, shareOf(this.call.bytes, size));
    this.rounds = Math.ceil(this.call.bytes / (size * this.slice));
    this.round = 0;
    this.phase = OFFER;
  }

  advance(): boolean {
    const { ring, windows } = this.shm;
    if (this.phase === OFFER) {
      if (!ring.hasRoom()) return false;
      if (!windows.offer(this.call.input, this.call.output, true)) this.#stageFirst();
      ring.post();
      this.phase = CHOOSE;
    }
    while (ring.arrived()) {
      if (this.phase === DONE) return true;
      if (this.phase === FINISH) {
        windows.finish();
        this.phase = DONE;
      } else if (this.phase === CHOOSE && windows.sharedByAll()) {
        this.phase = FINISH;
        this.#reduceDirectly();
      } else if (this.phase === CHOOSE && windows.offeredByAny()) {
        this.phase = STAGED;
        // Those who hoped to go direct catch up.
        if (this.round === 0) this.#stageFirst();
        ring.post();
      } else {
        this.phase = STAGED;
        const { round } = this;
        this.round++;
        if (round > this.rounds) {
          this.#finish();
          return true;
        }
        this.#reduceSlice(round - 1);
        if (this.isPair && round >= 2) this.#collectAndStage(round);
        else this.#stage(round);
        ring.post();
        // This fills the time that the step takes to arrive.
        if (!this.isPair && round >= 2) this.#collect(round - 2);
      }
    }
    return false;
  }

  #stageFirst(): void {
    this.#stage(0);
    this.round = 1;
  }

  #finish(): void {
    const { shm } = this;
    const { ring } = shm;
    if (!this.isPair) shm.claim(this.#resultAt(this.rounds, ring.rank), Math.min(this.slice, 4 * KiB));
    this.#collect(this.rounds - 1);
    this.slices.earlier = (this.slices.earlier + this.rounds) % (2 * BUFFERS);
  }

  #stage(round: number): void {
    const { shm } = this;
    const { ring } = shm;
    for (let owner = 0; owner < ring.size && round < this.rounds; owner++) {
      if (owner === ring.rank) continue;
      const offset = this.#offsetOf(round, owner);
      shm.copy(this.#stagedAt(ring.rank, round, owner), this.call.input + offset, this.#sizeAt(offset));
    }
  }

  #reduceSlice(round: number): void {
    const { shm, call } = this;
    const { ring, table } = shm;
    const { rank, size } = ring;
    const offset = this.#offsetOf(round, rank);
    const bytes = this.#sizeAt(offset);
    for (let r = 0; r < size; r++) {
      table[r] = r === rank ? this.call.input + offset : this.#stagedAt(r, round, rank);
      if (r !== rank && bytes > 0 && !this.isPair) shm.claim(table[r]!, Math.min(bytes, HEAD_BYTES));
    }
    table[size] = this.#resultAt(round, rank);
    table[size + 1] = this.call.output + offset;
    call.reduceClaiming(table, size, call.receives(rank) ? 2 : 1, bytes);
  }

  #collect(round: number): void {
    const { shm } = this;
    const { ring } = shm;
    if (!this.call.receives(ring.rank)) return;
    for (let owner = 0; owner < ring.size && this.slice <= SHORT_SLICE_BYTES; owner++) {
      shm.fetch(this.#resultAt(round, owner), this.slice);
    }
    // Each rank starts with a different owner, so that they do not all ask one core at once.
    for (let i = 1; i < ring.size; i++) {
      const owner = (ring.rank + i) % ring.size;
      const offset = this.#offsetOf(round, owner);
      shm.copy(this.call.output + offset, this.#resultAt(round, owner), this.#sizeAt(offset));
    }
  }

  /** For a pair: collects the round before last, and stages this one in its place, in one pass. */
  #collectAndStage(round: number): void {
    const { shm } = this;
    const { ring } = shm;
    const { call } = this;
    const peer = 1 - ring.rank;
    const staged = this.#stagedAt(ring.rank, round, peer);
    const output = call.output + this.#offsetOf(round - 2, peer);
    const next = this.#offsetOf(round, peer);
    const both = this.#sizeAt(next);
    shm.relay(output, staged, call.input + next, both);
    // Only the last round can be short.
    if (both < this.slice) shm.copy(output + both, staged + both, this.slice - both);
  }

  #reduceDirectly(): void {
    const { ring, table, windows } = this.shm;
    const { rank, size } = ring;
    const share = shareOf(this.call.bytes, size);
    const offset = rank * share;
    let outputs = 0;
    for (let r = 0; r < size; r++) {
      table[r] = (r === rank ? this.call.input : windows.inputOf(r)) + offset;
      if (!this.call.receives(r)) continue;
      outputs++;
      table[size + outputs - 1] = (r === rank ? this.call.output : windows.outputOf(r)) + offset;
    }
    this.call.reduce(table, size, outputs, clip(offset, share, this.call.bytes));
  }

  /** Where in the message the slice of a round is that `owner` reduces. */
  #offsetOf(round: number, owner: number): number {
    return (round * this.shm.ring.size + owner) * this.slice;
  }

  #sizeAt(offset: number): number {
    return clip(offset, this.slice, this.call.bytes);
  }

  /** Where `rank` stages its input for that slice. With more than two ranks, buffer 0 is left to `Swap`. */
  #stagedAt(rank: number, round: number, owner: number): number {
    if (this.isPair) return this.slices.at(rank, round % 2, owner);
    return (this.slices.earlier + round) % 2 === 0 ? this.slices.at(rank, 1, owner) : this.slices.at(owner, 1, rank);
  }

  #resultAt(round: number, owner: number): number {
    if (this.isPair) return this.#stagedAt(1 - owner, round, owner);
    return this.slices.at(owner, (this.slices.earlier + round) % BUFFERS, owner);
  }
}
