import { checkAliasing, checkOptionNames, checkRank, checkShape } from "../core/arguments";
import { Call, COLLECTIVE } from "../core/call";
import { type ArrayOf, type DType, elementType, elementTypeOf, type TypedArray } from "../core/element";
import { usageError } from "../core/error";
import { Procedure } from "../core/operation";
import { type Op, operatorId } from "../core/operator";
import { hostByteLengthOf } from "../core/size";
import { hostKernels } from "../host/kernels";
import { Barrier } from "../job/barrier";
import type { Board } from "../job/board";
import type { Watch } from "../job/watch";
import type { ShmTransport } from "../transport/shm/transport";
import { HostBuffers } from "../transport/shm/windows";

export interface BufferOptions {
  /** Where the result goes, in place of the input. It has the input's type and length, and does not overlap it. */
  readonly out?: TypedArray;
  /** `"bfloat16"` marks a Uint16Array as holding that type. */
  readonly dtype?: DType;
}

export interface AllReduceOptions extends BufferOptions {
  /** The default is `"sum"`. */
  readonly op?: Op;
}

export interface BroadcastOptions extends BufferOptions {
  /** The rank whose data everyone gets. The default is 0. */
  readonly root?: number;
}

const ALL_REDUCE_OPTIONS = ["op", "out", "dtype"];
const BROADCAST_OPTIONS = ["root", "out", "dtype"];

/**
 * One rank's end of a job. Get it from `init()`.
 *
 * Every rank must make the same calls in the same order. After a `mismatch`, `peer-lost` or `timeout` error,
 * every later call throws that error again, and the output of the failed call is undefined.
 */
export class Communicator implements Disposable {
  readonly rank: number;
  readonly size: number;
  /** This rank's position among the ranks on its machine. */
  readonly localRank: number;
  readonly #shm: ShmTransport;
  readonly #board: Board;
  readonly #watch: Watch;
  readonly #barrier: Barrier;
  readonly #call = new Call();
  readonly #buffers = new HostBuffers();
  readonly #addressOf = hostKernels().addressOf;
  #closed = false;

  /** @internal */
  constructor(shm: ShmTransport, watch: Watch) {
    this.#shm = shm;
    this.#board = shm.board;
    this.#watch = watch;
    this.#barrier = new Barrier(shm.board);
    this.rank = this.localRank = shm.board.rank;
    this.size = shm.board.size;
  }

  /**
   * Combines `x` over all ranks, element by element and in rank order. Every rank gets the same bits, and has them
   * when the call returns.
   *
   * @example comm.allReduce(gradients, { op: "avg" });
   */
  allReduce(x: TypedArray, options?: AllReduceOptions): void {
    checkOptionNames(options, ALL_REDUCE_OPTIONS);
    const type = elementTypeOf(x, options?.dtype);
    this.#run(this.#call.set(COLLECTIVE.allReduce, type, x.length, operatorId(options?.op)), x, options);
  }

  /**
   * Copies the root's `x` to every rank. The root may reuse `x` on return, which can be before the others have
   * called; it then hears of a failure in a later call.
   *
   * @example comm.broadcast(weights, { root: 0 });
   */
  broadcast(x: TypedArray, options?: BroadcastOptions): void {
    checkOptionNames(options, BROADCAST_OPTIONS);
    const type = elementTypeOf(x, options?.dtype);
    const root = options?.root === undefined ? 0 : checkRank("root", options.root, this.size);
    this.#run(this.#call.set(COLLECTIVE.broadcast, type, x.length, 0, root), x, options);
  }

  /** Returns once every rank has called it. */
  barrier(): void {
    this.#begin(this.#call.set(COLLECTIVE.barrier));
    this.#watch.finish(this.#barrier.start());
  }

  /**
   * An array of zeros that peers can reach without a copy, which makes large collectives faster. All ranks call
   * it together, with the same arguments. It is an ordinary typed array: it outlives the communicator, and the
   * collector frees it.
   */
  alloc<D extends DType>(dtype: D, length: number): ArrayOf[D] {
    const type = elementType(dtype);
    hostByteLengthOf(type, length);
    this.#begin(this.#call.set(COLLECTIVE.alloc, type, length));
    using allocation = new Procedure(this.#shm.alloc(this.#call));
    this.#watch.finish(allocation);
    return allocation.result as ArrayOf[D];
  }

  /**
   * Leaves without waiting for anyone. A peer that still needs this rank gets `peer-lost`. It throws only if this
   * rank ran ahead of a call that is now known to have been a `mismatch`, and it closes even then.
   */
  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    try {
      this.#watch.leave();
    } finally {
      this.#shm.close();
    }
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #begin(call: Call): void {
    if (this.#closed) throw usageError("This communicator is closed. Call init() for a new one.");
    this.#watch.check();
    this.#board.begin(call);
  }

  #run(call: Call, x: TypedArray, options: BufferOptions | undefined): void {
    const out = options?.out === undefined ? x : options.out;
    if (out !== x) checkShape("out", elementTypeOf(out, options?.dtype), out.length, call.type, call.count);
    const buffers = this.#buffers;
    buffers.inputAddress = call.count === 0 ? 0 : this.#addressOf(x);
    buffers.outputAddress = call.count === 0 || out === x ? buffers.inputAddress : this.#addressOf(out);
    checkAliasing(buffers.inputAddress, buffers.outputAddress, call.bytes);
    this.#begin(call);
    buffers.input = x;
    buffers.output = out;
    this.#watch.finish(this.#shm.start(call, buffers));
    buffers.input = buffers.output = undefined;
  }
}
