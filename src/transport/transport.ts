import { Buffers } from "../core/bind";
import type { Call } from "../core/call";
import type { Operation } from "../core/operation";
import type { Stream } from "../cuda/stream";

export class RankBuffers extends Buffers {
  /** Where a call on GPU buffers runs. */
  stream!: Stream;
}

/** A way to move data. `B` is what it works on: one rank's buffers, or those of each rank in this process. */
export interface Transport<B = RankBuffers> {
  readonly name: string;
  /**
   * Starts a call whose arguments have been checked. A GPU transport has done its part once the work is on the
   * streams. The caller leaves `call` and `buffers` alone until the operation has finished.
   */
  start(call: Call, buffers: B): Operation;
  /** Never waits for another process. */
  close(): void;
}
