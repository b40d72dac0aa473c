import { libc } from "../../../ffi/libc";
import { KiB } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { struct } from "../../host/struct";

/** In nanoseconds for a KiB. Writes past the caches can seem quicker than this, but their reader is not. */
const LEAST_COST = 64;
/** How many more slow copies than quick ones settle it. A lap of the step ring with cold caches must not. */
const EVIDENCE = 48;
/** Threads move, so after this many pieces the caches get another trial. */
const STREAMED_PIECES = 512;
/** A shorter piece is not worth timing. */
const TIMED_BYTES = 8 * KiB;
const CLOCK_MONOTONIC = 1;

/**
 * Writes pieces that another core will read and never write. Between cores that share a cache, they go through it.
 * Between dies or sockets that is three times slower, and writing past the caches is quicker.
 */
export class OneWayWriter extends struct({ slowness: "int", toStream: "int", streamedCost: "number" }) {
  private readonly copy = libc.raw.memcpy;
  private readonly stream = hostKernels().stream;
  private readonly clock = libc.raw.clock_gettime;
  private readonly time = new Int32Array(4);

  /** `to` must start a cache line. */
  write(to: number, from: number, bytes: number): void {
    if (bytes < TIMED_BYTES) {
      this.copy(to, from, bytes);
      return;
    }
    const { toStream, streamedCost } = this;
    const start = this.#nanoseconds();
    if (toStream > 0) this.stream(to, from, bytes);
    else this.copy(to, from, bytes);
    const cost = Math.floor(((this.#nanoseconds() - start) * KiB) / bytes);
    if (cost <= 0) return;
    if (toStream > 0) {
      this.streamedCost = toStream === STREAMED_PIECES ? cost : Math.min(cost, streamedCost);
      this.toStream--;
      return;
    }
    // The reader too is slower from memory, so the caches get the benefit of a half.
    this.slowness = Math.max(0, this.slowness + (2 * cost > 3 * Math.max(LEAST_COST, streamedCost) ? 1 : -1));
    if (this.slowness < EVIDENCE) return;
    this.slowness = 0;
    this.toStream = STREAMED_PIECES;
  }

  /** Within the current second. A copy across the end of one does not count. */
  #nanoseconds(): number {
    this.clock(CLOCK_MONOTONIC, this.time);
    return this.time[2]!;
  }
}
