import { libc } from "../../../ffi/libc";
import { KiB } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { struct } from "../../host/struct";

/** Below this many GB/s, taking lines back from the reader costs more than a trip through memory. */
const SLOW_RATE = 7;
/** How many more slow copies than quick ones settle it. A lap of the step ring with cold caches must not. */
const EVIDENCE = 48;
/** Threads move, so after this many pieces the caches get another, shorter, trial. */
const STREAMED_PIECES = 64;
const RETRIAL_PIECES = 6;
/** A shorter piece is not worth timing. */
const TIMED_BYTES = 32 * KiB;
const CLOCK_MONOTONIC = 1;

/**
 * Writes pieces that another core will read and never write. Between cores that share a cache, they go through it.
 * Between dies or sockets that is three times slower, and writing past the caches is quicker.
 */
export class OneWayWriter extends struct({ slowness: "int", toStream: "int" }) {
  private readonly copy = libc.raw.memcpy;
  private readonly stream = hostKernels().stream;
  private readonly clock = libc.raw.clock_gettime;
  private readonly time = new Int32Array(4);

  /** `to` must start a cache line. */
  write(to: number, from: number, bytes: number): void {
    if (bytes < TIMED_BYTES) {
      this.copy(to, from, bytes);
    } else if (this.toStream > 0) {
      this.toStream--;
      this.stream(to, from, bytes);
    } else {
      const start = this.#nanoseconds();
      this.copy(to, from, bytes);
      const isSlow = (this.#nanoseconds() - start) * SLOW_RATE > bytes;
      this.slowness = Math.max(0, this.slowness + (isSlow ? 1 : -1));
      if (this.slowness < EVIDENCE) return;
      this.slowness -= RETRIAL_PIECES;
      this.toStream = STREAMED_PIECES;
    }
  }

  /** Within the current second. A copy across the end of one counts as quick. */
  #nanoseconds(): number {
    this.clock(CLOCK_MONOTONIC, this.time);
    return this.time[2]!;
  }
}
