import { libc } from "../../../ffi/libc";
import type { BuncclError } from "../../core/error";
import { STEP_DONE, STEP_MOVED, STEP_STALLED } from "../../core/operation";
import { moveToCpu } from "../../host/cpus";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { struct } from "../../host/struct";
import { sleepOn } from "../../host/wait";
import { decodeFailure, encodeFailure, FAILURE_BYTES } from "../health/failure";

/** The distance that keeps a line clear of its neighbour's prefetches. */
export const APART = 128;

// Each rank's part starts with a line of words, and then its failure record. Two of the words count only in rank 0's.
const [CLOSED, CPU, FIRST_FAILURE, SLEEPERS, VOTES] = [0, 1, 2, 3, 4];
export const SHARED_STATE_BYTES = APART + FAILURE_BYTES;

/** How many steps an asynchronous operation may take before the event loop gets a turn. */
const PACED_STEPS = 32;

/** A rank moves ever more slowly, as the scheduler may be right, and the other CPUs busy. */
const [FEWEST_COLLISIONS, MOST_COLLISIONS] = [4, 1024];
const CLOCK_MONOTONIC = 1;

/** One mapping that holds a part for each rank of a machine. */
export interface PartedMemory {
  readonly address: number;
  readonly bytes: number;
  readonly parts: ArrayLike<number>;
}

/** A word that a peer is to raise to a value. */
export interface Expected {
  readonly shared: SharedState;
  readonly word: number;
  readonly value: number;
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
  /** How long a waiter stays awake. */
  awakeMicroseconds: "int",
  awaitedWord: "int",
  awaitedValue: "int",
  awaitedRank: "int",
  /** Stands for what `linger` was last called for, since that time. */
  lingeredFor: "number",
  lingeredSince: "number",
  /** Set if it was in vain, until the rest of that call has finished. */
  isTired: "boolean",
  /** On a machine that has just a CPU for each rank, this rank's, and otherwise -1. */
  homeCpu: "int",
  collisions: "int",
  collisionsToMove: "int",
}) {
  readonly rank: number;
  readonly size: number;
  readonly address: number;
  readonly words: Int32Array;
  readonly numbers: Float64Array;
  readonly bytes: Buffer;
  /** Where each rank's part starts, in words. */
  readonly parts: Int32Array;
  private readonly firstPart: number;
  private readonly load = hostKernels().load;
  private readonly wakeAll = hostKernels().wake;
  private readonly yieldFor = hostKernels().yieldFor;
  private readonly currentCpu = libc.raw.sched_getcpu;
  private readonly clock = libc.raw.clock_gettime;
  private readonly time = new Int32Array(4);

  constructor(memory: PartedMemory, rank: number) {
    super();
    this.allowance = this.awaitedRank = this.homeCpu = -1;
    this.collisionsToMove = FEWEST_COLLISIONS;
    this.rank = rank;
    this.size = memory.parts.length;
    this.address = memory.address;
    this.words = new Int32Array(viewOf(memory.address, memory.bytes));
    this.numbers = new Float64Array(this.words.buffer);
    this.bytes = Buffer.from(this.words.buffer);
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

  /** For machine code's try at a whole call. If other work is waiting, it gives a peer only a few microseconds. */
  beginAttempt(isPaced: boolean): void {
    if (isPaced) this.allowance = PACED_STEPS;
  }

  endAttempt(): void {
    this.allowance = -1;
  }

  /** Ends an attempt, and says what came of it as a `NativeOperation` does. */
  endStep(isDone: boolean): number {
    const hasMoved = this.allowance < PACED_STEPS;
    this.endAttempt();
    return isDone ? STEP_DONE : hasMoved ? STEP_MOVED : STEP_STALLED;
  }

  /** Takes one step of this turn, if any is left. */
  mayStep(): boolean {
    const { allowance } = this;
    if (allowance > 0) this.allowance = allowance - 1;
    return allowance !== 0;
  }

  /**
   * Call after publishing a word. A sleeper counts itself before it reads the word, and this reads the count after the
   * write. On x86-64 that read can overtake the write, which costs the sleeper one nap.
   */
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
  rest(tired: boolean, milliseconds?: number): boolean {
    const rank = this.awaitedRank;
    if (rank < 0) return false;
    this.awaitedRank = -1;
    if (tired) {
      this.countSleepers(1);
      const seen = Atomics.load(this.words, this.awaitedWord);
      if (((seen - this.awaitedValue) | 0) < 0) sleepOn(this.address + 4 * this.awaitedWord, seen, milliseconds);
      this.countSleepers(-1);
    } else {
      this.yieldFor(this.words, this.awaitedWord, this.awaitedValue);
    }
    return true;
  }

  /** While there are any, whoever publishes a word wakes its futex. */
  countSleepers(change: number): void {
    Atomics.add(this.words, this.firstPart + SLEEPERS, change);
  }

  /** Returns the word that is expected, if one is, and forgets it. */
  takeExpected(): Expected | undefined {
    const isExpected = this.awaitedRank >= 0;
    this.awaitedRank = -1;
    return isExpected ? { shared: this, word: this.awaitedWord, value: this.awaitedValue } : undefined;
  }

  /** The scheduler leaves two ranks that take turns on one CPU for many milliseconds, though another is idle. */
  keepApart(): void {
    if (!this.#mustMove()) return;
    this.collisions = 0;
    this.collisionsToMove = Math.min(2 * this.collisionsToMove, MOST_COLLISIONS);
    const noted = Array.from(this.parts, (part) => this.words[part + CPU]! - 1);
    moveToCpu((cpu) => (this.homeCpu >= 0 ? cpu === this.homeCpu : !noted.includes(cpu)));
  }

  /** The same for a wait that expects no word. */
  keepApartFrom(rank: number): void {
    this.awaitedRank = rank;
    this.keepApart();
    this.awaitedRank = -1;
  }

  /**
   * For machine code that has stalled: rests, and returns whether to try again. It does the waiting that is not spent
   * asleep. A loop in JavaScript would set the JIT to work, which takes a core and so makes a peer late in turn.
   */
  linger(microseconds: number): boolean {
    if (this.hasFailed || this.allowance === 0 || this.#mustMove()) return false;
    this.clock(CLOCK_MONOTONIC, this.time);
    const now = this.time[0]! * 1_000_000 + Math.floor(this.time[2]! / 1000);
    const wait = this.awaitedWord + this.awaitedValue;
    if (wait !== this.lingeredFor) this.lingeredSince = now;
    this.lingeredFor = wait;
    if (now - this.lingeredSince >= Math.min(microseconds, this.awakeMicroseconds)) {
      this.isTired = !this.isPaced;
      return false;
    }
    this.yieldFor(this.words, this.awaitedWord, this.awaitedValue);
    return true;
  }

  /** Whether any rank has published a failure. It costs one read of a line that nobody writes, and orders nothing. */
  get hasFailed(): boolean {
    return this.words[this.firstPart + FIRST_FAILURE] !== 0;
  }

  /** The same, ordered after this rank's earlier reads of a peer's memory. */
  hasFailedBefore(): boolean {
    return this.load(this.words, this.firstPart + FIRST_FAILURE) !== 0;
  }

  /** The atomic load puts the read of the record after that of the word which names it. */
  firstFailure(): BuncclError {
    return decodeFailure(this.#failureRecord(Atomics.load(this.words, this.firstPart + FIRST_FAILURE) - 1));
  }

  /** Publishes a failure, and returns whether it was the first. A rank that dies here holds no lock. */
  publishFailure(error: BuncclError): boolean {
    if (this.hasFailed) return false;
    this.#failureRecord(this.rank).set(encodeFailure(error));
    Atomics.compareExchange(this.words, this.firstPart + FIRST_FAILURE, 0, this.rank + 1);
    // Reading it back keeps the caller's next writes to its arrays behind the news, as `hasFailedBefore` needs.
    return Atomics.load(this.words, this.firstPart + FIRST_FAILURE) === this.rank + 1;
  }

  /** Says how far this rank has got with shrinking. Each vote is a bit, and stays. */
  vote(vote: number): void {
    Atomics.or(this.words, this.parts[this.rank]! + VOTES, 1 << vote);
  }

  hasVoted(rank: number, vote: number): boolean {
    return (Atomics.load(this.words, this.parts[rank]! + VOTES) & (1 << vote)) !== 0;
  }

  /** Whoever sees this also sees every step that the rank has posted. */
  markClosed(): void {
    Atomics.store(this.words, this.parts[this.rank]! + CLOSED, 1);
  }

  hasClosed(rank: number): boolean {
    return Atomics.load(this.words, this.parts[rank]! + CLOSED) !== 0;
  }

  /** Notes which CPU this rank waits on. Returns whether it has often been away from home, or found the awaited rank there, and is the one to move. */
  #mustMove(): boolean {
    const { words, awaitedRank } = this;
    if (this.spins === 0 || (awaitedRank < 0 && this.homeCpu < 0)) return false;
    const own = this.parts[this.rank]! + CPU;
    const cpu = (this.currentCpu() | 0) + 1;
    if (words[own] !== cpu) words[own] = cpu;
    if (this.homeCpu >= 0) {
      if (cpu !== this.homeCpu + 1) this.collisions++;
    } else if (awaitedRank < this.rank && words[this.parts[awaitedRank]! + CPU] === cpu) {
      // The note may be old, so it counts only once.
      words[this.parts[awaitedRank]! + CPU] = 0;
      this.collisions++;
    }
    return this.collisions >= this.collisionsToMove;
  }

  #failureRecord(rank: number): Uint8Array {
    return new Uint8Array(this.words.buffer, 4 * this.parts[rank]! + APART, FAILURE_BYTES);
  }
}
