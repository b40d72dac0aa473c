import { describeCall } from "../../core/call";
import type { BuncclError } from "../../core/error";
import { roundUp } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { struct } from "../../host/struct";
import { mismatchError } from "../health/failure";
import { APART, SHARED_STATE_BYTES, type SharedState } from "./shared-state";

/** How many steps a rank that only sends, or only launches, may be ahead of what it has checked. */
export const LEAD = 16;
/** The same for a step whose data rides in its slot. Checking takes several trips between cores, which cost more than such steps. */
export const INLINE_LEAD = 64;
/** A peer may lag by a lead, and have as many steps still to check, so a slot is free after twice that. A buffer is free sooner. */
const [SLOTS, BUFFERS] = [2 * INLINE_LEAD, 2 * LEAD];

// A slot starts with a line of words, so that a stamp, its call and a little data arrive in one cache miss.
const [STAMP, CODE, COUNT] = [0, 1, 2];
const INLINE_OFFSET = 16;
/** Data up to this size travels in the slot. */
export const INLINE_BYTES = 112;
const SLOT_WORDS = APART / 4;

// Each rank's part goes on with its `changedAt`, its slots, and buffers for the data that does not fit a slot.
const CHANGED_AT = SHARED_STATE_BYTES / 4;
const SLOTS_OFFSET = SHARED_STATE_BYTES + APART;
const BUFFERS_OFFSET = SLOTS_OFFSET + SLOTS * APART;

/**
 * The shared memory through which the ranks of one machine keep step. Every collective is a series of steps.
 * In each, every rank posts a slot with the step's number, the call that it is making and some data; a step has
 * arrived once all ranks' slots are there and agree on the call. Nothing here waits: see `OpQueue`.
 *
 * A rank that reads from one source waits for that one alone, and compares the rest within its lead.
 * Data posted with a step may be read from its arrival until the reader posts its next step.
 *
 * The stamp is the only word that orders anything. `publish` puts it after all of a rank's reads and writes of slots,
 * buffers, staging and peers' arrays, and `poll` puts a peer's after it. So the algorithms need no barriers of their own.
 */
export class StepRing extends struct({
  /** The number of the current call, and what its steps carry. */
  calls: "number",
  code: "int",
  count: "number",
  /** Step numbers wrap at 32 bits, and are compared only by their difference. */
  posted: "int",
  /** The last step on which all ranks are known to agree. */
  checked: "int",
  /** The first step of the run of equal calls that ends with the last. */
  changedAt: "int",
  /** The buffer that the next step with data uses, and how many parts along from its own each rank finds it. */
  buffer: "int",
  turn: "int",
}) {
  readonly rank: number;
  readonly size: number;
  readonly shared: SharedState;
  /** The most data that one step can carry. */
  readonly payloadBytes: number;
  private readonly publish = hostKernels().publish;
  private readonly fetch = hostKernels().fetch;
  private readonly poll = hostKernels().poll;
  private readonly load = hostKernels().load;
  private readonly address: number;
  private readonly words: Int32Array;
  private readonly numbers: Float64Array;
  /** These two count in words from the start of the mapping. */
  private readonly parts: Int32Array;
  private readonly ownSlots: number;
  private readonly bufferBytes: number;
  /** For each rank, the last step up to which it is known to agree with this one. */
  private readonly agreed: Int32Array;
  // This rank's side of each slot, kept in private memory because the shared line has moved to a peer's cache.
  private readonly ownCodes = new Int32Array(SLOTS);
  private readonly ownCounts = new Float64Array(SLOTS);
  private readonly ownCalls = new Float64Array(SLOTS);

  static partBytes(payloadBytes: number): number {
    return BUFFERS_OFFSET + BUFFERS * bufferBytes(payloadBytes);
  }

  /** The memory starts as zeros, so `lastStep` must not be within `SLOTS` below 0. */
  constructor(shared: SharedState, payloadBytes: number, lastStep = 0) {
    super();
    const { rank } = shared;
    this.rank = rank;
    this.size = shared.size;
    this.shared = shared;
    this.payloadBytes = payloadBytes;
    this.address = shared.address;
    this.words = shared.words;
    this.numbers = shared.numbers;
    this.parts = shared.parts;
    this.ownSlots = this.parts[rank]! + SLOTS_OFFSET / 4;
    this.bufferBytes = bufferBytes(payloadBytes);
    this.posted = this.checked = this.changedAt = lastStep;
    this.agreed = new Int32Array(this.size).fill(lastStep);
  }

  /** Starts a collective. The steps posted from now on carry its code and signature. */
  begin(callNumber: number, code: number, signature: number): void {
    this.calls = callNumber;
    this.code = code;
    this.count = signature;
  }

  /**
   * Where a rank puts `bytes` of data for the next step. This rank may write its own once it `hasRoom`, and read
   * its peers' once the step has `arrived`.
   */
  payload(rank: number, bytes: number): number {
    if (bytes <= INLINE_BYTES) return this.address + 4 * this.#slot(rank, (this.posted + 1) | 0) + INLINE_OFFSET;
    const part = rank + this.turn < this.size ? rank + this.turn : rank + this.turn - this.size;
    return this.address + (4 * this.parts[part]! + BUFFERS_OFFSET + this.buffer * this.bufferBytes);
  }

  /** Sends number `i` of six with the next step. They share their place with data that is short enough. */
  setInline(i: number, value: number): void {
    this.numbers[((this.#slot(this.rank, this.posted + 1) + INLINE_OFFSET / 4) >> 1) + i] = value;
  }

  inline(rank: number, i: number): number {
    return this.numbers[((this.#slot(rank, this.posted) + INLINE_OFFSET / 4) >> 1) + i]!;
  }

  /** Whether the next step may be posted now. It always may after `arrived`. */
  hasRoom(lead = LEAD): boolean {
    return (((this.posted - this.checked) | 0) < lead || this.#makeRoom(lead)) && this.shared.mayStep();
  }

  /** Every rank passes the `bytes` that it gave to `payload`, whether or not it had any to send. */
  post(bytes = 0): void {
    const { words, code, count } = this;
    const step = (this.posted + 1) | 0;
    const index = step & (SLOTS - 1);
    const slot = this.ownSlots + index * SLOT_WORDS;
    const before = (index - 1) & (SLOTS - 1);
    if (code !== this.ownCodes[before] || count !== this.ownCounts[before]) {
      this.changedAt = step;
      words[this.parts[this.rank]! + CHANGED_AT] = step;
    }
    words[slot + CODE] = code;
    this.numbers[(slot + COUNT) >> 1] = count;
    this.publish(words, slot + STAMP, step, this.ownSlots + ((index + 1) & (SLOTS - 1)) * SLOT_WORDS);
    this.ownCodes[index] = code;
    this.ownCounts[index] = count;
    this.ownCalls[index] = this.calls;
    this.posted = step;
    if (bytes > INLINE_BYTES) this.#nextBuffer();
    this.shared.wake(slot + STAMP);
  }

  /** Whether all ranks have posted every step that this one has. Throws `mismatch` if they disagreed on one. */
  arrived(spins = this.shared.spins): boolean {
    return this.#check(this.posted, spins) && this.shared.mayStep();
  }

  /** The same for one rank, whose data alone may then be read. The others are compared later. */
  arrivedFrom(source: number): boolean {
    if (this.#follow(source, this.posted, this.shared.spins)) return this.shared.mayStep();
    // Whoever waits, or finds a mismatch, needs to know where all ranks are.
    return this.arrived(0) || this.#follow(source, this.posted, 0);
  }

  /** The step that `arrived` stopped at. The members below serve whoever waits for it. */
  get pendingStep(): number {
    return (this.checked + 1) | 0;
  }

  /** The ranks that have yet to post it. There are none if this rank is not waiting for a step. */
  missing(): number[] {
    const step = this.pendingStep;
    if (this.checked === this.posted) return [];
    const isMissing = (rank: number): boolean => this.poll(this.words, this.#slot(rank, step) + STAMP, step, 0) === 0;
    return Array.from({ length: this.size }, (_, rank) => rank).filter(isMissing);
  }

  /** The call of that step or, if every step has arrived, of the last. */
  describePending(): string {
    const index = (this.checked === this.posted ? this.posted : this.pendingStep) & (SLOTS - 1);
    return `call ${this.ownCalls[index]}, ${describeCall(this.ownCodes[index]!, this.ownCounts[index]!)}`;
  }

  /** Compares every rank's steps up to `last`, as far as they have come. */
  #check(last: number, spins: number): boolean {
    const { rank, size, agreed, posted } = this;
    let lag = 0;
    let hasAll = true;
    for (let peer = 0; peer < size; peer++) {
      if (peer === rank) continue;
      if (!this.#follow(peer, last, hasAll ? spins : 0)) hasAll = false;
      if (size > 2 && hasAll && peer === (rank === 0 ? 1 : 0)) this.#fetchSlots(last);
      lag = Math.max(lag, (posted - agreed[peer]!) | 0);
    }
    this.checked = (posted - lag) | 0;
    if (!hasAll) this.#refuseMismatch();
    return hasAll;
  }

  /** The same for one rank. If both have repeated one call since they last agreed, its last step stands for all. */
  #follow(peer: number, last: number, spins: number): boolean {
    const { words, agreed } = this;
    while (((last - agreed[peer]!) | 0) > 0) {
      let step = (agreed[peer]! + 1) | 0;
      if (step !== last && this.#repeats(peer, step, last, spins)) step = last;
      const slot = this.#slot(peer, step);
      if (this.poll(words, slot + STAMP, step, spins) === 0) return this.shared.expect(slot + STAMP, step, peer);
      if (!this.#agrees(slot, step)) return false;
      agreed[peer] = step;
    }
    return true;
  }

  #repeats(peer: number, first: number, last: number, spins: number): boolean {
    const { words } = this;
    if (((first - this.changedAt) | 0) < 0 || this.poll(words, this.#slot(peer, last) + STAMP, last, spins) === 0)
      return false;
    // The peer wrote this before it posted the step that it names.
    return ((first - this.load(words, this.parts[peer]! + CHANGED_AT)) | 0) >= 0;
  }

  #agrees(slot: number, step: number): boolean {
    const index = step & (SLOTS - 1);
    return (
      this.words[slot + CODE] === this.ownCodes[index] && this.numbers[(slot + COUNT) >> 1] === this.ownCounts[index]
    );
  }

  /** The error names every rank's call, so it waits until all have posted the first step on which some disagree. */
  #refuseMismatch(): void {
    const step = this.pendingStep;
    let agrees = true;
    for (let peer = 0; peer < this.size; peer++) {
      const slot = this.#slot(peer, step);
      if (this.poll(this.words, slot + STAMP, step, 0) === 0) return;
      if (!this.#agrees(slot, step)) agrees = false;
    }
    if (!agrees) throw this.#mismatch(step);
  }

  /** Once one peer has posted, the rest probably have too, and their misses can overlap. */
  #fetchSlots(step: number): void {
    for (let peer = 1; peer < this.size; peer++) this.fetch(this.address + 4 * this.#slot(peer, step), 1);
  }

  #slot(rank: number, step: number): number {
    return this.parts[rank]! + SLOTS_OFFSET / 4 + (step & (SLOTS - 1)) * SLOT_WORDS;
  }

  /** It tries for half of the lead at once, so that a peer's line is seldom read. */
  #makeRoom(lead: number): boolean {
    return this.#check((this.posted - (lead >> 1)) | 0, this.shared.spins) || ((this.posted - this.checked) | 0) < lead;
  }

  /** Each lap, ranks pass their buffers on. A rank then writes lines that it read last, and still has in cache. */
  #nextBuffer(): void {
    this.buffer = (this.buffer + 1) & (BUFFERS - 1);
    if (this.buffer === 0) this.turn = (this.turn + 1) % this.size;
  }

  #mismatch(step: number): BuncclError {
    const calls = new Map<number, string>();
    for (let rank = 0; rank < this.size; rank++) {
      const slot = this.#slot(rank, step);
      calls.set(rank, describeCall(this.words[slot + CODE]!, this.numbers[(slot + COUNT) >> 1]!));
    }
    return mismatchError(this.ownCalls[step & (SLOTS - 1)]!, calls);
  }
}

/** The gap keeps the starts of the buffers from sharing cache sets. */
function bufferBytes(payloadBytes: number): number {
  return roundUp(payloadBytes, APART) + APART;
}
