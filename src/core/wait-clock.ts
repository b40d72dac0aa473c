/** A waiter looks far more often than this. A longer gap means that it was suspended, or was doing something else. */
export const LONGEST_GAP_MS = 100;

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
