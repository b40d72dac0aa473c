import { type Call, describeCall } from "../core/call";
import type { BuncclError } from "../core/error";
import { roundUp } from "../core/size";
import { hostKernels } from "../host/kernels";
import { viewOf } from "../host/memory";
import { sleepOn, wakeAll } from "../host/wait";
import { FAILURE_BYTES, mismatchError, readFailure, writeFailure } from "./failure";

/** How many steps a rank that only sends may be ahead of what it has checked. */
const LEAD = 16;
/** A peer may lag by LEAD steps, and have LEAD more still to check, so a cell is free after twice that. */
const CELLS = 2 * LEAD;

// A cell starts with a line of words, so that a stamp, its call and a little data arrive in one cache miss.
const [STAMP, CODE, COUNT] = [0, 1, 2];
const NOTE_OFFSET = 16;
/** Data up to this size travels in the cell. */
export const NOTE_BYTES = 112;
/** The distance that keeps a line clear of its neighbour's prefetches. */
const APART = 128;
const CELL_WORDS = APART / 4;

// Each rank's part: a line of words (the last two count only in rank 0's), its failure record, its cells, and as
// many buffers for the data that does not fit a cell.
const [CLOSED, CPU, FIRST_FAILURE, SLEEPERS] = [0, 1, 2, 3];
const CELLS_OFFSET = APART + FAILURE_BYTES;
const BUFFERS_OFFSET = CELLS_OFFSET + CELLS * APART;

/** Where a board is: one mapping that holds every rank's part. */
export interface BoardMemory {
  readonly address: number;
  readonly bytes: number;
  readonly parts: ArrayLike<number>;
}

/**
 * The shared memory through which the ranks of one machine keep step. Every collective is a series of steps.
 * In each, every rank posts a cell with the step's number, the call that it is making and some data; a step has
 * arrived once all ranks' cells are there and agree on the call. Nothing here waits: see `Watch`.
 *
 * Data posted with a step may be read from its arrival until the reader posts its next step.
 */
export class Board {
  readonly rank: number;
  readonly size: number;
  /** How long `arrived` spins on a missing cell. It is 0 where that would keep a peer off the CPU. */
  spins = 0;
  readonly #publish = hostKernels().publish;
  readonly #poll = hostKernels().poll;
  readonly #address: number;
  readonly #words: Int32Array;
  readonly #numbers: Float64Array;
  /** These three count in words from the start of the mapping. */
  readonly #parts: Int32Array;
  readonly #common: number;
  readonly #ownCells: number;
  readonly #bufferBytes: number;
  /** The buffer that the next step with data uses, and how many parts along from its own each rank finds it. */
  #buffer = 0;
  #turn = 0;

  /** Step numbers wrap at 32 bits, and are compared only by their difference. */
  #posted: number;
  #checked: number;
  /** The first rank whose cell for the step after `#checked` has not been seen. */
  #awaited = 0;
  #disagreed = false;
  #hasThrown = false;

  #calls = 0;
  #code = 0;
  #count = 0;
  // This rank's side of each cell, kept in private memory because the shared line has moved to a peer's cache.
  readonly #ownCodes = new Int32Array(CELLS);
  readonly #ownCounts = new Float64Array(CELLS);
  readonly #ownCalls = new Float64Array(CELLS);

  static partBytes(payloadBytes: number): number {
    return BUFFERS_OFFSET + CELLS * bufferBytes(payloadBytes);
  }

  /** The memory starts as zeros, so `lastStep` must not be within `CELLS` below 0. */
  constructor(memory: BoardMemory, rank: number, payloadBytes: number, lastStep = 0) {
    this.rank = rank;
    this.size = memory.parts.length;
    this.#address = memory.address;
    this.#words = new Int32Array(viewOf(memory.address, memory.bytes));
    this.#numbers = new Float64Array(this.#words.buffer);
    this.#parts = Int32Array.from(memory.parts, (part) => (part - memory.address) / 4);
    this.#common = this.#parts[0]!;
    this.#ownCells = this.#parts[rank]! + CELLS_OFFSET / 4;
    this.#bufferBytes = bufferBytes(payloadBytes);
    this.#posted = this.#checked = lastStep;
  }

  /** Starts a collective. The steps posted from now on carry its arguments. */
  begin(call: Call): void {
    this.#calls++;
    this.#code = call.code;
    this.#count = call.count;
  }

  /**
   * Where a rank puts `bytes` of data for the next step. This rank may write its own once it `hasRoom`, and read
   * its peers' once the step has `arrived`.
   */
  box(rank: number, bytes: number): number {
    if (bytes <= NOTE_BYTES) return this.#address + 4 * this.#cell(rank, (this.#posted + 1) | 0) + NOTE_OFFSET;
    const part = rank + this.#turn < this.size ? rank + this.#turn : rank + this.#turn - this.size;
    return this.#address + (4 * this.#parts[part]! + BUFFERS_OFFSET + this.#buffer * this.#bufferBytes);
  }

  /** Sends number `i` of six with the next step. They share their place with data that is short enough. */
  setNote(i: number, value: number): void {
    this.#numbers[((this.#cell(this.rank, this.#posted + 1) + NOTE_OFFSET / 4) >> 1) + i] = value;
  }

  note(rank: number, i: number): number {
    return this.#numbers[((this.#cell(rank, this.#posted) + NOTE_OFFSET / 4) >> 1) + i]!;
  }

  /** Whether the next step may be posted. It always may after `arrived`. */
  hasRoom(): boolean {
    return ((this.#posted - this.#checked) | 0) < LEAD || this.#makeRoom();
  }

  /** Every rank passes the `bytes` that it gave to `box`, whether or not it had any to send. */
  post(bytes = 0): void {
    const words = this.#words;
    const step = (this.#posted + 1) | 0;
    const slot = step & (CELLS - 1);
    const cell = this.#ownCells + slot * CELL_WORDS;
    words[cell + CODE] = this.#ownCodes[slot] = this.#code;
    this.#numbers[(cell + COUNT) >> 1] = this.#ownCounts[slot] = this.#count;
    this.#publish(words, cell + STAMP, step);
    this.#ownCalls[slot] = this.#calls;
    this.#posted = step;
    if (bytes > NOTE_BYTES) this.#nextBuffer();
    if (words[this.#common + SLEEPERS] !== 0) wakeAll(this.#address + 4 * cell);
  }

  /** Whether all ranks have posted every step that this one has. Throws `mismatch` if they disagreed on one. */
  arrived(spins = this.spins): boolean {
    const { rank, size } = this;
    const words = this.#words;
    while (this.#checked !== this.#posted) {
      const step = (this.#checked + 1) | 0;
      const code = this.#ownCodes[step & (CELLS - 1)];
      const count = this.#ownCounts[step & (CELLS - 1)];
      for (let peer = this.#awaited; peer < size; peer++) {
        if (peer === rank) continue;
        const cell = this.#cell(peer, step);
        if (this.#poll(words, cell + STAMP, step, spins) === 0) {
          this.#awaited = peer;
          return false;
        }
        if (words[cell + CODE] !== code || this.#numbers[(cell + COUNT) >> 1] !== count) this.#disagreed = true;
      }
      if (this.#disagreed) throw this.fail(this.#mismatch(step));
      this.#awaited = 0;
      this.#checked = step;
    }
    return true;
  }

  /** The step that `arrived` stopped at. The members below serve whoever waits for it. */
  get pendingStep(): number {
    return (this.#checked + 1) | 0;
  }

  /** Spins on the cell that `arrived` stopped at, and returns whether it came. */
  spin(spins: number): boolean {
    const step = this.pendingStep;
    return this.#poll(this.#words, this.#cell(this.#awaited, step) + STAMP, step, spins) !== 0;
  }

  /** Sleeps for a few milliseconds, or until that cell comes. */
  sleep(): void {
    const stamp = this.#cell(this.#awaited, this.pendingStep) + STAMP;
    Atomics.add(this.#words, this.#common + SLEEPERS, 1);
    const seen = Atomics.load(this.#words, stamp);
    if (seen !== this.pendingStep) sleepOn(this.#address + 4 * stamp, seen);
    Atomics.sub(this.#words, this.#common + SLEEPERS, 1);
  }

  /** Notes which CPU this rank waits on, and returns whether the awaited rank last waited on the same. */
  sharesCpu(cpu: number): boolean {
    const own = this.#parts[this.rank]! + CPU;
    if (this.#words[own] !== cpu + 1) this.#words[own] = cpu + 1;
    return this.#words[this.#parts[this.#awaited]! + CPU] === cpu + 1;
  }

  isMissing(rank: number): boolean {
    const step = this.pendingStep;
    return this.#poll(this.#words, this.#cell(rank, step) + STAMP, step, 0) === 0;
  }

  describePending(): string {
    const slot = this.pendingStep & (CELLS - 1);
    return `call ${this.#ownCalls[slot]}, ${describeCall(this.#ownCodes[slot]!, this.#ownCounts[slot]!)}`;
  }

  /** Whether any rank has published a failure. It costs one read of a line that nobody writes. */
  get hasFailed(): boolean {
    return this.#words[this.#common + FIRST_FAILURE] !== 0;
  }

  /** Whether this rank's caller has been told of a failure. */
  get hasThrown(): boolean {
    return this.#hasThrown;
  }

  /** The error for this rank to throw. */
  firstFailure(): BuncclError {
    this.#hasThrown = true;
    return readFailure(this.#failureRecord(Atomics.load(this.#words, this.#common + FIRST_FAILURE) - 1));
  }

  /** Publishes a failure unless another came first, and returns the first. A rank that dies here holds no lock. */
  fail(error: BuncclError): BuncclError {
    if (!this.hasFailed) {
      writeFailure(this.#failureRecord(this.rank), error);
      Atomics.compareExchange(this.#words, this.#common + FIRST_FAILURE, 0, this.rank + 1);
    }
    return this.firstFailure();
  }

  markClosed(): void {
    Atomics.store(this.#words, this.#parts[this.rank]! + CLOSED, 1);
  }

  hasClosed(rank: number): boolean {
    return Atomics.load(this.#words, this.#parts[rank]! + CLOSED) !== 0;
  }

  #cell(rank: number, step: number): number {
    return this.#parts[rank]! + CELLS_OFFSET / 4 + (step & (CELLS - 1)) * CELL_WORDS;
  }

  /** Checks every step that has come, so that their cache misses overlap. */
  #makeRoom(): boolean {
    return this.arrived(0) || ((this.#posted - this.#checked) | 0) < LEAD;
  }

  /** Each lap, ranks pass their buffers on. A rank then writes lines that it read last, and still has in cache. */
  #nextBuffer(): void {
    this.#buffer = (this.#buffer + 1) & (CELLS - 1);
    if (this.#buffer === 0) this.#turn = (this.#turn + 1) % this.size;
  }

  #failureRecord(rank: number): Uint8Array {
    return new Uint8Array(this.#words.buffer, 4 * this.#parts[rank]! + APART, FAILURE_BYTES);
  }

  #mismatch(step: number): BuncclError {
    const calls = new Map<number, string>();
    for (let rank = 0; rank < this.size; rank++) {
      const cell = this.#cell(rank, step);
      calls.set(rank, describeCall(this.#words[cell + CODE]!, this.#numbers[(cell + COUNT) >> 1]!));
    }
    return mismatchError(this.#ownCalls[step & (CELLS - 1)]!, calls);
  }
}

/** The gap keeps the starts of the buffers from sharing cache sets. */
function bufferBytes(payloadBytes: number): number {
  return roundUp(payloadBytes, APART) + APART;
}
