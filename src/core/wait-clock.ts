/** A waiter looks far more often than this. A longer gap means that it was suspended, or was doing something else. */
export const LONGEST_GAP_MS = 100;

/** A wait says who it is for after this long, or half its deadline. */
export const LONG_WAIT_MS = 30_000;
export const longWait = (timeout: number): number => Math.min(LONG_WAIT_MS, timeout / 2);

/** Times one wait for its deadline. Only the time in which the waiter keeps reading it counts. */
export class WaitClock {
  #readAt = performance.now();
  #waited = 0;

  restart(waited = 0): void {
    this.#readAt = performance.now();
    this.#waited = waited;
  }

  /** The milliseconds waited so far. `blocked` is the longest that the waiter may have blocked since it last looked. */
  read(blocked = 0): number {
    const now = performance.now();
    this.#waited += Math.min(now - this.#readAt, blocked + LONGEST_GAP_MS);
    this.#readAt = now;
    return this.#waited;
  }
}
