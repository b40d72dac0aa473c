import { CAPTURED, type Call } from "../core/call";
import type { Operation } from "../core/operation";
import { infoOf } from "../core/transports";
import type { ControlPlane } from "../job/control/control-plane";
import { hasOwnDeadline, isInQueuedOp } from "../job/progress";
import type { GpuRank } from "./gpu-rank";
import type { RankBuffers, Transport } from "./transport";

/** The transport as a communicator may use it: one that does not compare calls by itself has that done for it. */
export function matched(control: ControlPlane, transport: Transport, thread?: GpuRank): Transport {
  return (transport.matchesCalls ?? infoOf(transport.name)?.matchesCalls)
    ? transport
    : new MatchedTransport(control, transport, thread);
}

const [ANNOUNCING, POSTING, MATCHING, RUNNING, MEETING, OVER] = [0, 1, 2, 3, 4, 5];

/**
 * Runs another transport once every rank has reached the same call. MPI and NCCL compare nothing and wait without
 * end, so they are given a call that a peer has not made only if they say that it `runsAhead`.
 *
 * Ranks that are threads of one process share the driver's locks and hardware queues. Whatever one of them did behind a kernel
 * that waits for another could keep out that thread's launch. So they never run ahead, and meet again once all have launched.
 */
export class MatchedTransport implements Transport, Operation {
  readonly #control: ControlPlane;
  readonly #inner: Transport;
  readonly #thread: GpuRank | undefined;
  /** The same on all ranks, unlike whether a call does run ahead. */
  readonly #posts: boolean;
  #call!: Call;
  #buffers!: RankBuffers;
  #operation: Operation | undefined;
  #phase = OVER;

  /** There is a `thread` if the ranks are threads, and the transport launches kernels that wait. */
  constructor(control: ControlPlane, inner: Transport, thread?: GpuRank) {
    this.#control = control;
    this.#inner = inner;
    this.#thread = thread;
    this.#posts = thread !== undefined || (inner.runsAhead !== undefined && control.canPost);
  }

  get name(): string {
    return this.#inner.name;
  }

  load(call: Call): void {
    this.#inner.load?.(call);
  }

  start(call: Call, buffers: RankBuffers): this {
    // Compiling takes a while, which the peers had better spend waiting on the host.
    this.load(call);
    this.#call = call;
    this.#buffers = buffers;
    this.#operation = undefined;
    this.#phase = ANNOUNCING;
    return this;
  }

  advance(): boolean {
    const control = this.#control;
    if (this.#phase === ANNOUNCING) {
      if (this.#thread?.isFreeing() || this.#inner.announce?.(this.#call, this.#buffers) === false) return false;
      this.#operation = this.#posts ? control.postCall() : control.matchCall();
      this.#phase = POSTING;
    }
    if (this.#phase === POSTING) {
      if (!this.#operation!.advance()) return false;
      this.#phase = MATCHING;
    }
    if (this.#phase === MATCHING) {
      if (this.#posts && !this.#mayLaunch()) return false;
      this.#phase = RUNNING;
      this.#operation = this.#inner.start(this.#call, this.#buffers);
    }
    if (this.#phase === RUNNING) {
      if (!this.#operation!.advance()) return false;
      if (!this.#thread) return true;
      this.#thread.hasLaunched(this.#buffers.stream);
      this.#phase = MEETING;
    }
    if (!control.hasMatched()) return false;
    this.#end();
    return true;
  }

  abandon(): void {
    this.#operation?.abandon?.();
    this.#end();
  }

  close(): void {
    this.#inner.close();
  }

  /**
   * Only a blocking call with nothing else pending runs ahead. A peer may make an asynchronous one only after something
   * that this rank has yet to do, and which would then be stuck behind the kernel.
   */
  #mayLaunch(): boolean {
    const control = this.#control;
    if (this.#thread) return control.hasMatched() && this.#thread.beginLaunch();
    if (isInQueuedOp() || hasOwnDeadline() || this.#call.flags & CAPTURED || !this.#inner.runsAhead!(this.#call))
      return control.hasMatched();
    if (!control.hasMatched(0)) control.runAhead();
    return true;
  }

  #end(): void {
    if (this.#phase === RUNNING || this.#phase === MEETING) this.#thread?.endLaunch(this.#buffers.stream);
    this.#phase = OVER;
  }
}
