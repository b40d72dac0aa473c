import { constants } from "node:os";
import { LIBC, LIBC_ROOM, libc } from "../../../ffi/libc";
import { MAX_JOB_RANKS } from "../../core/call";
import { usageError } from "../../core/error";
import { cpuMask, cpusIn } from "../../host/cpus";
import { viewOf } from "../../host/memory";
import { FlightRecorder, RECORDER_BYTES } from "./flight-recorder";

/** The most ranks on one machine. */
export const MAX_RANKS = 512;

// One entry for each rank: words, then its mutex, its CPU mask, the ranks
// that it waits for, and its last calls.
const [PID, HOLDS_MUTEX, EXITED, EXIT, BLAMES, AWAITED_AT, AWAITED_COUNT, LEAVING] = [0, 1, 2, 3, 4, 5, 6, 7];
const JOB_RANK = 8;
/** These words count only in rank 0's entry. */
const [REPORTED, NOTED_AT] = [9, 10];
const MUTEX_OFFSET = 64;
const MASK_OFFSET = 128;
const AWAITED = (MASK_OFFSET + LIBC_ROOM.cpu_set_t) / 4;
const MAX_AWAITED = 32;
const RECORDER_OFFSET = 4 * (AWAITED + MAX_AWAITED);
const ENTRY_BYTES = RECORDER_OFFSET + RECORDER_BYTES;
/** After the entries, a bit for each rank of the whole job. */
const EXCUSED_BYTES = MAX_JOB_RANKS / 8;

/** How a process ended: its status, or the negated number of the signal that killed it. */
export type Exit = number;

/** A rank that ended badly, and the rank whose loss made it, if any. */
export interface Failure {
  readonly rank: number;
  readonly exit: Exit;
  readonly text: string;
  readonly blames?: number | undefined;
}

export function describeExit(exit: Exit): string {
  if (exit >= 0) return `exited with status ${exit}`;
  const name = Object.entries(constants.signals).find(([, number]) => number === -exit)?.[0];
  return `was killed by ${name ?? `signal ${-exit}`}`;
}

/**
 * Who is in the job, and who is still alive. The launcher and all ranks on a machine share it.
 *
 * Each rank holds a robust mutex for life. The kernel marks it as soon as the holder dies, long before a
 * large process has been torn down and its parent told.
 *
 * What is written plainly is followed by an atomic store, and is read only after an atomic load of that word.
 */
export class RankTable {
  readonly size: number;
  readonly #address: number;
  readonly #words: Int32Array;

  static bytes(size: number): number {
    return size * ENTRY_BYTES + EXCUSED_BYTES;
  }

  /** The memory must stay mapped until the thread has ended, or has called `release`. */
  constructor(address: number, size: number, view = viewOf(address, RankTable.bytes(size))) {
    this.size = size;
    this.#address = address;
    this.#words = new Int32Array(view);
  }

  /** Takes this rank's place. */
  join(rank: number): void {
    const holder = Atomics.compareExchange(this.#words, index(rank, PID), 0, process.pid);
    if (holder !== 0) {
      throw usageError(
        `Process ${holder} has already joined this job as rank ${rank}. A rank's Workers and child processes ` +
          "cannot join too: remove BUNCCL_JOB from their environment to let them run alone.",
      );
    }
    this.#mask(rank).set(cpuMask());
    const attributes = new Uint8Array(LIBC_ROOM.pthread_mutexattr_t);
    libc.raw.pthread_mutexattr_init(attributes);
    libc.raw.pthread_mutexattr_setpshared(attributes, LIBC.PTHREAD_PROCESS_SHARED);
    libc.raw.pthread_mutexattr_setrobust(attributes, LIBC.PTHREAD_MUTEX_ROBUST);
    libc.raw.pthread_mutex_init(this.#mutex(rank), attributes);
    libc.raw.pthread_mutex_lock(this.#mutex(rank));
    Atomics.store(this.#words, index(rank, HOLDS_MUTEX), 1);
  }

  hasJoined(rank: number): boolean {
    return Atomics.load(this.#words, index(rank, HOLDS_MUTEX)) !== 0;
  }

  /** How the rank ended, or undefined while it lives. */
  exitReasonOf(rank: number): string | undefined {
    if (Atomics.load(this.#words, index(rank, EXITED))) return describeExit(this.#words[index(rank, EXIT)]!);

    // A mutex starts with the word that the kernel marks. Trying the lock is not safe: if the caller died in the act,
    // the kernel would mark the mutex of a rank with the same thread number in another PID namespace.
    if (!(Atomics.load(this.#words, index(rank, MUTEX_OFFSET / 4)) & LIBC.FUTEX_OWNER_DIED)) return undefined;
    return Atomics.load(this.#words, index(rank, LEAVING)) ? "exited" : "died or exited";
  }

  /** This rank is ending by itself, so reports must not say that it may have died. */
  noteLeaving(rank: number, status = 0): void {
    Atomics.store(this.#words, index(rank, LEAVING), status === 0 ? 1 : -1);
  }

  isLeavingBadly(rank: number): boolean {
    return Atomics.load(this.#words, index(rank, LEAVING)) < 0;
  }

  /** Lets go of this rank's mutex, so that the memory may be unmapped. With `isGone`, marks it as the kernel would. */
  release(rank: number, isGone: boolean): void {
    libc.raw.pthread_mutex_unlock(this.#mutex(rank));
    if (isGone) Atomics.store(this.#words, index(rank, MUTEX_OFFSET / 4), LIBC.FUTEX_OWNER_DIED);
  }

  /** The launcher's report. It alone knows of a rank that ended before it joined. */
  recordExit(rank: number, exit: Exit): void {
    this.#words[index(rank, EXIT)] = exit;
    Atomics.store(this.#words, index(rank, EXITED), 1);
  }

  /** Notes that `rank` is failing only because it lost `culprit`, a rank of the whole job. The launcher reads it. */
  blame(rank: number, culprit: number): void {
    Atomics.compareExchange(this.#words, index(rank, BLAMES), 0, culprit + 1);
  }

  /** It has recovered, so a later failure is its own. */
  forgetBlame(rank: number): void {
    Atomics.store(this.#words, index(rank, BLAMES), 0);
  }

  blamedBy(rank: number): number | undefined {
    const blamed = Atomics.load(this.#words, index(rank, BLAMES));
    return blamed === 0 ? undefined : blamed - 1;
  }

  /** A newcomer gets its number from the rendezvous, and tells its launcher so. */
  noteJobRank(rank: number, jobRank: number): void {
    Atomics.store(this.#words, index(rank, JOB_RANK), jobRank + 1);
  }

  jobRankOf(rank: number): number | undefined {
    const noted = Atomics.load(this.#words, index(rank, JOB_RANK));
    return noted === 0 ? undefined : noted - 1;
  }

  /** Notes that the survivors have gone on without this rank of the whole job. The launcher reads it. */
  excuse(rank: number): void {
    Atomics.or(this.#words, index(this.size, rank >> 5), 1 << (rank & 31));
  }

  get excused(): number[] {
    const ranks: number[] = [];
    for (let first = 0; first < MAX_JOB_RANKS; first += 32) {
      const bits = Atomics.load(this.#words, index(this.size, first >> 5));
      for (let bit = 0; bits !== 0 && bit < 32; bit++) if (bits & (1 << bit)) ranks.push(first + bit);
    }
    return ranks;
  }

  recorderOf(rank: number): FlightRecorder {
    return new FlightRecorder(
      new Float64Array(this.#words.buffer, rank * ENTRY_BYTES + RECORDER_OFFSET, RECORDER_BYTES / 8),
    );
  }

  /** Whether the caller is the first on this machine to report a failure with this key. */
  claimReport(key: string): boolean {
    const hash = Bun.hash.crc32(key) | 1;
    return Atomics.exchange(this.#words, index(0, REPORTED), hash) !== hash;
  }

  /** Whether the caller is the first on this machine to claim a note within some milliseconds. */
  claimNote(within: number): boolean {
    const [word, now] = [index(0, NOTED_AT), Date.now()];
    const last = Atomics.load(this.#words, word);
    const isRecent = last !== 0 && Math.abs((now - last) | 0) < within;
    return !isRecent && Atomics.compareExchange(this.#words, word, last, now) === last;
  }

  /** Says which ranks of the whole job `rank` has long been waiting for, in whichever communicator. */
  publishAwaited(rank: number, awaited: readonly number[]): void {
    const listed = awaited.slice(0, MAX_AWAITED);
    this.#words.set(listed, index(rank, AWAITED));
    Atomics.store(this.#words, index(rank, AWAITED_COUNT), listed.length);
    Atomics.store(this.#words, index(rank, AWAITED_AT), Date.now());
  }

  /** What a rank has said of that within some milliseconds. It may mix two lists, if the rank is saying it again. */
  awaitedBy(rank: number, within: number): number[] {
    if (Math.abs((Date.now() - Atomics.load(this.#words, index(rank, AWAITED_AT))) | 0) > within) return [];
    const start = index(rank, AWAITED);
    return [...this.#words.subarray(start, start + Atomics.load(this.#words, index(rank, AWAITED_COUNT)))];
  }

  /** True if more ranks compete for this rank's CPUs than it has, so that a spinning waiter would delay a peer. `more` are not in the table. */
  isCrowded(rank: number, more: number): boolean {
    const own = this.#mask(rank);
    let rivals = more;
    for (let other = 0; other < this.size; other++) if (this.#mask(other).some((cpus, i) => cpus & own[i]!)) rivals++;
    return rivals > cpusIn(own).length;
  }

  /** For each rank, a name of the CPUs that it may use. */
  cpuSets(): string[] {
    return Array.from({ length: this.size }, (_, rank) => this.#mask(rank).toHex());
  }

  #mutex(rank: number): number {
    return this.#address + rank * ENTRY_BYTES + MUTEX_OFFSET;
  }

  #mask(rank: number): Uint8Array {
    return new Uint8Array(this.#words.buffer, rank * ENTRY_BYTES + MASK_OFFSET, LIBC_ROOM.cpu_set_t);
  }
}

function index(rank: number, word: number): number {
  return (rank * ENTRY_BYTES) / 4 + word;
}
