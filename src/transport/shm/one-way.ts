import type { HostKernels } from "../../host/kernels";

/** Below 7 GB/s, taking lines back from the reader costs more than a trip through memory. */
const SLOW_NS_PER_BYTE = 0.14;
/** How many more slow copies than quick ones settle it. A lap of the step ring with cold caches must not. */
const EVIDENCE = 48;
/** Threads move, so after this many pieces the caches get another, shorter, trial. */
const STREAMED_PIECES = 64;
const RETRIAL_PIECES = 6;

/**
 * Writes pieces that another core will read and never write. Between cores that share a cache, they go through it.
 * Between dies or sockets that is three times slower, and writing past the caches is quicker.
 */
export class OneWayWriter {
  readonly #kernels: HostKernels;
  #slowness = 0;
  #toStream = 0;

  constructor(kernels: HostKernels) {
    this.#kernels = kernels;
  }

  /** `to` must start a cache line, and the piece be long enough to time. */
  write(to: number, from: number, bytes: number): void {
    if (this.#toStream > 0) {
      this.#toStream--;
      this.#kernels.stream(to, from, bytes);
      return;
    }
    const start = Bun.nanoseconds();
    this.#kernels.copy(to, from, bytes);
    const isSlow = Bun.nanoseconds() - start > SLOW_NS_PER_BYTE * bytes;
    this.#slowness = Math.max(0, this.#slowness + (isSlow ? 1 : -1));
    if (this.#slowness < EVIDENCE) return;
    this.#slowness -= RETRIAL_PIECES;
    this.#toStream = STREAMED_PIECES;
  }
}
