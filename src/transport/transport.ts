import type { Call } from "../core/call";
import type { Operation } from "../core/operation";

/** A way to move data. `B` is what it works on: one rank's host arrays, or each local rank's GPU memory. */
export interface Transport<B> {
  readonly name: string;
  /**
   * Starts a call whose arguments have been checked. A GPU transport has done its part once the work is on the
   * streams. The caller leaves `call` and `buffers` alone until the operation has finished.
   */
  start(call: Call, buffers: B): Operation;
  /** Never waits for another process. */
  close(): void;
}

export const FINISHED: Operation = { advance: () => true };
