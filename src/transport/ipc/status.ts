import { type BuncclError, usageError } from "../../core/error";
import type { Device, PinnedArray, Stream, StreamWatchdog } from "../../cuda/internal";
import { type Deadline, deadlineOn, STATUS } from "../../cuda/kernels/peers";
import { timeoutError } from "../../job/health/failure";

/** The kernels' own deadline names the late rank, so the host's comes a little after it. */
const HOST_SLACK_MS = 500;

/**
 * The ranks below `count` that the `Status` at word `start` has as late, once a plain read has found `abort` set. A kernel marks
 * the late rank first, and the atomic load keeps these reads in the same order.
 */
export function lateRanksIn(words: Int32Array | Uint32Array, start: number, count: number): number[] {
  Atomics.load(words, start + STATUS.abort);
  return [...Array(Math.min(count, STATUS.started - STATUS.late)).keys()].filter(
    (rank) => words[start + STATUS.late + rank] !== 0,
  );
}

/** The words through which the host and the waiting kernels of one process tell each other to give up. */
export class KernelStatus implements StreamWatchdog {
  closed = false;
  readonly #memory: PinnedArray<"uint32">;
  readonly #timeout: number;
  readonly #members: number;
  /** The stream that each rank last ran on. A helper that has not run has none. */
  readonly #streams: Stream[];
  #failure: BuncclError | undefined;

  constructor(devices: readonly Device[], timeout: number) {
    this.#memory = devices[0]!.allocPinned("uint32", STATUS.words);
    this.#timeout = timeout;
    this.#members = devices.length;
    this.#streams = devices.map((device) => device.stream);
  }

  deadlineOn(device: Device): Deadline {
    return deadlineOn(device, this.#memory.addressOn(device), this.#timeout);
  }

  /** This and `hasGivenUp` order nothing. What a kernel has written is read only once its stream has passed it. */
  get started(): number {
    return this.#memory.array[STATUS.started]!;
  }

  get hasGivenUp(): boolean {
    return this.#memory.array[STATUS.abort] !== 0;
  }

  watch(rank: number, stream: Stream): void {
    this.#streams[rank] = stream;
    if (!stream.watchdogs.has(this)) stream.addWatchdog(this);
  }

  /** For a graph's launch. */
  checkOpen(): void {
    if (this.closed) throw usageError("The DeviceGroup that this graph was captured from has been closed.");
    this.check(0);
  }

  check(waited: number): void {
    const words = this.#memory.array;
    if (!this.#failure && words[STATUS.abort] !== 0) {
      const late = lateRanksIn(words, 0, this.#streams.length);
      this.#timedOut((rank) => late.includes(rank));
    } else if (!this.#failure && waited > this.#timeout + HOST_SLACK_MS) {
      this.#timedOut((rank) => !this.#streams[rank]!.closed && !this.#streams[rank]!.idle);
    }
    if (this.#failure) throw this.#failure;
  }

  /** Releases every waiting kernel, and lets those that run finish. From now on, calls and waits throw `reason`. */
  abort(reason: BuncclError): void {
    if (this.#failure) return;
    this.#failure = reason;
    Atomics.store(this.#memory.array, STATUS.abort, 1);
    // One member's kernel may still be writing to the buffers of another that has given up.
    this.#drain();
  }

  /** Waits for the kernels, and throws a failure that nobody has seen yet. */
  close(): void {
    if (this.closed) return;
    const wasKnown = this.#failure !== undefined;
    this.#drain();
    this.closed = true;
    this.#memory.close();
    if (this.#failure && !wasKnown) throw this.#failure;
  }

  #drain(): void {
    for (const stream of Object.values(this.#streams)) stream.drain();
  }

  #timedOut(isLate: (rank: number) => boolean): void {
    const late = this.#streams.map((_, rank) => rank).filter(isLate);
    const hint = late.some((rank) => rank >= this.#members)
      ? `The helpers count as ranks from ${this.#members} on. `
      : "";
    this.abort(timeoutError(late, this.#timeout, "a GPU collective", hint));
  }
}
