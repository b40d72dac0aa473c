import type { BuncclError } from "../../core/error";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { struct } from "../../host/struct";
import { currentCpu, sleepOn, yieldCpu } from "../../host/wait";
import { decodeFailure, encodeFailure, FAILURE_BYTES } from "../health/failure";

/** The distance that keeps a line clear of its neighbour's prefetches. */
export const APART = 128;

// Each rank's part starts with a line of words, and then its failure record. Two of the words count only in rank 0's.
const [CLOSED, CPU, FIRST_FAILURE, SLEEPERS, VOTES] = [0, 1, 2, 3, 4];
export const SHARED_STATE_BYTES = APART + FAILURE_BYTES;

/** How many steps an asynchronous operation may take before the event loop gets a turn. */
const PACED_STEPS = 32;

/** One mapping that holds a part for each rank of a machine. */
export interface PartedMemory {
  readonly address: number;
  readonly bytes: number;
  readonly parts: ArrayLike<number>;
}

/**
 * The memory that a communicator's ranks on one machine share, and what its step ring and channels have in common: who
 * has closed, what failed first, and how to sleep until a peer writes. Ranks are numbered within the machine.
 */
export class SharedState extends struct({
  /** How long to spin on a missing word. It is 0 where that would keep a peer, or other work, off the CPU. */
  spins: "int",
  /** The steps left in this turn, or -1 while the caller is blocked anyway. */
  allowance: "int",
  /** What `spins` was before an attempt. */
  usualSpins: "int",
  awaitedWord: "int",
  awaitedValue: "int",
  awaitedRank: "int",
}) {
  readonly rank: number;
  readonly size: number;
  readonly address: number;
  readonly words: Int32Array;
  readonly numbers: Float64Array;
  /** Where each rank's part starts, in words. */
  readonly parts: Int32Array;
  private readonly firstPart: number;
  private readonly load = hostKernels().load;
  private readonly wakeAll = hostKernels().wake;

  constructor(memory: PartedMemory, rank: number) {
    super();
    this.allowance = this.awaitedRank = -1;
    this.rank = rank;
    this.size = memory.parts.length;
    this.address = memory.address;
    this.words = new Int32Array(viewOf(memory.address, memory.bytes));
    this.numbers = new Float64Array(this.words.buffer);
    this.parts = Int32Array.from(memory.parts, (part) => (part - memory.address) / 4);
    this.firstPart = this.parts[0]!;
  }

  /** The address that lies `offset` bytes into a rank's part. */
  addressIn(rank: number, offset: number): number {
    return this.address + 4 * this.parts[rank]! + offset;
  }

  /** Whether other work is waiting for this thread, so that a long operation should stop now and then. */
  get isPaced(): boolean {
    return this.allowance >= 0;
  }

  set isPaced(paced: boolean) {
    this.allowance = paced ? PACED_STEPS : -1;
  }

  /**
   * For machine code's try at a whole call. It gives a peer some tens of microseconds, or a few if other work is waiting.
   * The way on from there is slow until the JIT has seen it, and a rank that took it too soon would make its peers late.
   */
  beginAttempt(isPaced: boolean): void {
    this.usualSpins = this.spins;
    this.spins = this.spins * (isPaced ? 2 : 16);
    if (isPaced) this.allowance = PACED_STEPS;
  }

  endAttempt(): void {
    this.spins = this.usualSpins;
    this.allowance = -1;
  }

  /** Takes one step of this turn, if any is left. */
  mayStep(): boolean {
    const { allowance } = this;
    if (allowance > 0) this.allowance = allowance - 1;
    return allowance !== 0;
  }

  /** Call after publishing a word. */
  wake(word: number): void {
    if (this.words[this.firstPart + SLEEPERS] !== 0) this.wakeAll(this.address + 4 * word);
  }

  /** Notes, for `rest`, that nothing can go on until `rank` writes a word. It should come to hold `value`. */
  expect(word: number, value: number, rank: number): false {
    this.awaitedWord = word;
    this.awaitedValue = value;
    this.awaitedRank = rank;
    return false;
  }

  /** Gives up the CPU, for a moment or, if `tired`, for a nap. Returns false at once if no word is expected. */
  rest(tired: boolean): boolean {
    const rank = this.awaitedRank;
    if (rank < 0) return false;
    this.awaitedRank = -1;
    // Two ranks that yield to each other stay on one CPU. One that sleeps is woken on an idle one.
    if (tired || (this.spins > 0 && this.#sharesCpuWith(rank))) {
      Atomics.add(this.words, this.firstPart + SLEEPERS, 1);
      const seen = Atomics.load(this.words, this.awaitedWord);
      if (((seen - this.awaitedValue) | 0) < 0) sleepOn(this.address + 4 * this.awaitedWord, seen);
      Atomics.sub(this.words, this.firstPart + SLEEPERS, 1);
    } else {
      yieldCpu();
    }
    return true;
  }

  /** Whether any rank has published a failure. It costs one read of a line that nobody writes. */
  get hasFailed(): boolean {
    return this.words[this.firstPart + FIRST_FAILURE] !== 0;
  }

  /** The same, ordered after this rank's earlier reads of a peer's memory. */
  hasFailedBefore(): boolean {
    return this.load(this.words, this.firstPart + FIRST_FAILURE) !== 0;
  }

  firstFailure(): BuncclError {
    return decodeFailure(this.#failureRecord(Atomics.load(this.words, this.firstPart + FIRST_FAILURE) - 1));
  }

  /** Publishes a failure, and returns whether it was the first. A rank that dies here holds no lock. */
  publishFailure(error: BuncclError): boolean {
    if (this.hasFailed) return false;
    this.#failureRecord(this.rank).set(encodeFailure(error));
    return Atomics.compareExchange(this.words, this.firstPart + FIRST_FAILURE, 0, this.rank + 1) === 0;
  }

  /** Says how far this rank has got with shrinking. Each vote is a bit, and stays. */
  vote(vote: number): void {
    Atomics.or(this.words, this.parts[this.rank]! + VOTES, 1 << vote);
  }

  hasVoted(rank: number, vote: number): boolean {
    return (Atomics.load(this.words, this.parts[rank]! + VOTES) & (1 << vote)) !== 0;
  }

  markClosed(): void {
    Atomics.store(this.words, this.parts[this.rank]! + CLOSED, 1);
  }

  hasClosed(rank: number): boolean {
    return Atomics.load(this.words, this.parts[rank]! + CLOSED) !== 0;
  }

  /** Notes which CPU this rank waits on, and returns whether the other last waited on the same. */
  #sharesCpuWith(rank: number): boolean {
    const [own, cpu] = [this.parts[this.rank]! + CPU, currentCpu() + 1];
    if (this.words[own] !== cpu) this.words[own] = cpu;
    return this.words[this.parts[rank]! + CPU] === cpu;
  }

  #failureRecord(rank: number): Uint8Array {
    return new Uint8Array(this.words.buffer, 4 * this.parts[rank]! + APART, FAILURE_BYTES);
  }
}
