import { libmpi } from "../../ffi/mpi";
import { readInt } from "../../ffi/struct";
import { checkRank, overlaps } from "../core/arguments";
import { type AnyOptions, Buffers, bindAllToAll, bindBlocks, bindWhole, optionChecker } from "../core/bind";
import { Call, COLLECTIVE } from "../core/call";
import { elementTypeOf, type TypedArray } from "../core/element";
import { BuncclError, show, usageError } from "../core/error";
import type { Steps } from "../core/operation";
import { operatorId } from "../core/operator";
import { HostArrays } from "../host/arrays";
import { MpiCollectives } from "./collectives";
import { MpiHandle, PIECE_BYTES, TAG } from "./handle";
import { type NativeReduction, nativeReductions } from "./reductions";
import { Requests } from "./requests";
import { isCudaAware, mpi, mpiError } from "./runtime";
import { HostWorkspace } from "./workspace";

type Options<Name extends keyof AnyOptions | "out"> = Pick<AnyOptions & { readonly out?: TypedArray }, Name | "dtype">;

const checkOptions = optionChecker("dtype");

/**
 * One rank of MPI, on typed arrays. Arguments are checked as for a `Communicator`, and every length, type and
 * operator works. The rest is as in MPI: calls block with no deadline, and ranks are not compared with each other.
 *
 * @example
 * const world = MpiCommunicator.world();
 * world.allReduce(x, { op: "max" });
 */
export class MpiCommunicator implements Disposable {
  /** From 0 to `size` − 1, as `MPI_Comm_rank` gives it. */
  readonly rank: number;
  /** The number of ranks. Without a launcher, the world has 1. */
  readonly size: number;
  readonly #handle: MpiHandle;
  readonly #collectives: MpiCollectives;
  readonly #native: (NativeReduction | undefined)[][];
  readonly #arrays = new HostArrays();
  readonly #call: Call;
  readonly #buffers = new Buffers();
  #closed = false;

  /** `MPI_COMM_WORLD`. The first call starts MPI, which is finalized on a clean exit, and aborted on any other. */
  static world(): MpiCommunicator {
    return new MpiCommunicator(MpiHandle.world());
  }

  private constructor(handle: MpiHandle) {
    this.rank = handle.rank;
    this.size = handle.size;
    this.#handle = handle;
    this.#collectives = new MpiCollectives(handle, new HostWorkspace());
    this.#native = nativeReductions(handle.constants);
    this.#call = new Call(handle.size);
  }

  /** The `MPI_Comm`. */
  get unsafeHandle(): number {
    return this.#open.comm;
  }

  /** Whether the library says that it can take GPU pointers. */
  get isCudaAware(): boolean {
    return isCudaAware();
  }

  /** Gives every rank the reduction of all ranks' `x`, a sum by default, in place unless `out` is given. */
  allReduce(x: TypedArray, options?: Options<"op" | "out">): void {
    if (options !== undefined) checkOptions(COLLECTIVE.allReduce, options);
    const type = elementTypeOf(x, options?.dtype);
    const native = this.#native[type.id]![operatorId(options?.op)];
    if (native === undefined || x.length * type.bytes > PIECE_BYTES) {
      this.#whole(COLLECTIVE.allReduce, x, options);
      return;
    }
    const { comm, constants } = this.#open;
    const to = options?.out === undefined ? x : options.out;
    let from: number | TypedArray = constants.MPI_IN_PLACE;
    if (to !== x) {
      bindWhole(this.#arrays, this.#call, this.#buffers, COLLECTIVE.allReduce, x, to, options);
      this.#buffers.input = this.#buffers.output = undefined;
      if (this.#buffers.inputAddress !== this.#buffers.outputAddress) from = x;
    }
    const status = libmpi.raw.MPI_Allreduce(from, to, x.length, native.datatype, native.op, comm);
    if (status !== 0) throw mpiError("MPI_Allreduce", status);
  }

  /** Like `allReduce`, but only the root, which is 0 by default, gets the result. */
  reduce(x: TypedArray, options?: Options<"root" | "op" | "out">): void {
    this.#whole(COLLECTIVE.reduce, x, options);
  }

  /** Copies the root's `x` to every rank, in place unless `out` is given. The default root is 0. */
  broadcast(x: TypedArray, options?: Options<"root" | "out">): void {
    this.#whole(COLLECTIVE.broadcast, x, options);
  }

  /** Fills `out` with every rank's `x`, in rank order. `x` may be this rank's block of it. */
  allGather(x: TypedArray, out: TypedArray, options?: Options<"counts">): void {
    this.#blocks(COLLECTIVE.allGather, x, out, options);
  }

  /** Like `allGather`, but only the root gets the result. Other ranks may leave `out` out. */
  gather(x: TypedArray, out?: TypedArray | null, options?: Options<"root" | "counts">): void {
    this.#blocks(COLLECTIVE.gather, x, out, options);
  }

  /** Reduces `x`, which has a block for each rank, and gives each its own block in `out`. */
  reduceScatter(x: TypedArray, out: TypedArray, options?: Options<"op" | "counts">): void {
    this.#blocks(COLLECTIVE.reduceScatter, x, out, options);
  }

  /** Gives each rank its block of the root's `x`. Other ranks may pass `null` for `x`. */
  scatter(x: TypedArray | null | undefined, out: TypedArray, options?: Options<"root" | "counts">): void {
    this.#blocks(COLLECTIVE.scatter, x, out, options);
  }

  /** Block r of `x` goes to rank r, and block r of `out` comes from it. The two must not overlap. */
  allToAll(x: TypedArray, out: TypedArray, options?: Options<"sendCounts" | "recvCounts">): void {
    checkOptions(COLLECTIVE.allToAll, options);
    bindAllToAll(this.#arrays, this.#call, this.#buffers, this.rank, x, out, options);
    this.#run();
  }

  /** Returns once `x` may be changed, which can take until the receive has started. To swap, use `sendRecv`. */
  send(x: TypedArray, to: number): void {
    spin(this.#startSend(x, to).wait());
  }

  /** `x` must be as long as what was sent. */
  recv(x: TypedArray, from: number): void {
    this.#finishReceive(this.#startReceive(x, from), x, from);
  }

  /** Sends and receives at once, so two ranks can swap without deadlock. `out` must not overlap `x`. */
  sendRecv(x: TypedArray, to: number, out: TypedArray, from: number): void {
    checkRank("to", to, this.size);
    if (overlaps(this.#addressOf(x), x.byteLength, this.#addressOf(out), out.byteLength)) {
      throw usageError("out overlaps x. sendRecv needs two separate buffers.");
    }
    const [receiving, sending] = [this.#startReceive(out, from), this.#startSend(x, to)];
    try {
      this.#finishReceive(receiving, out, from);
    } finally {
      spin(sending.wait());
    }
  }

  /** Blocks until every rank has called it. */
  barrier(): void {
    mpi.MPI_Barrier(this.#open.comm);
  }

  /** `MPI_Comm_split`. Colours are 0 or more, and keys fit 32 bits. A `null` colour gives `null`. */
  split(color: number | null, key = 0): MpiCommunicator | null {
    if ((color !== null && !(color === (color | 0) && color >= 0)) || key !== (key | 0)) {
      throw usageError(
        `MPI takes a colour of 0 or more and a key, in 32 bits, but got ${show(color)} and ${show(key)}.`,
      );
    }
    const handle = this.#open.split(color ?? undefined, key);
    return handle ? new MpiCommunicator(handle) : null;
  }

  /** Ends every rank of the job with this status. */
  abort(status = 1): void {
    mpi.MPI_Abort(this.#open.comm, status);
  }

  /** Frees a communicator from `split`. MPI itself goes on until the process ends. */
  close(): void {
    if (!this.#closed) this.#handle.free();
    this.#closed = true;
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #checkOpen(): void {
    if (this.#closed) throw usageError("This MpiCommunicator was used after it was closed.");
  }

  get #open(): MpiHandle {
    this.#checkOpen();
    return this.#handle;
  }

  #whole(collective: number, x: TypedArray, options: Options<"root" | "op" | "out"> | undefined): void {
    checkOptions(collective, options);
    bindWhole(
      this.#arrays,
      this.#call,
      this.#buffers,
      collective,
      x,
      options?.out === undefined ? x : options.out,
      options,
    );
    this.#run();
  }

  #blocks(
    collective: number,
    x: TypedArray | null | undefined,
    out: TypedArray | null | undefined,
    options?: AnyOptions,
  ): void {
    checkOptions(collective, options);
    bindBlocks(this.#arrays, this.#call, this.#buffers, collective, this.rank, x, out, options);
    this.#run();
  }

  #run(): void {
    try {
      this.#checkOpen();
      spin(this.#collectives.run(this.#call, this.#buffers));
    } finally {
      this.#buffers.input = this.#buffers.output = undefined;
    }
  }

  #addressOf(x: TypedArray): number {
    elementTypeOf(x);
    return this.#arrays.addressOf(x);
  }

  #startSend(x: TypedArray, to: number): Requests {
    return this.#open.send(
      new Requests(x),
      this.#addressOf(x),
      x.byteLength,
      checkRank("to", to, this.size),
      TAG.transfer,
    );
  }

  #startReceive(x: TypedArray, from: number): Requests {
    const peer = checkRank("from", from, this.size);
    return this.#open.receive(new Requests(x), this.#addressOf(x), x.byteLength, peer, TAG.transfer);
  }

  #finishReceive(requests: Requests, x: TypedArray, from: number): void {
    spin(requests.wait());
    const missing =
      (x.byteLength % PIECE_BYTES) -
      readInt((out) => mpi.MPI_Get_count(requests.status, this.#handle.constants.MPI_BYTE, out));
    if (missing === 0) return;
    const message = `Rank ${from} sent ${x.byteLength - missing} bytes, but rank ${this.rank} expected ${x.byteLength}.`;
    throw new BuncclError("mismatch", message, { ranks: [from, this.rank] });
  }
}

/** MPI yields the CPU by itself, where it has been set to. */
function spin(steps: Steps): void {
  while (!steps.next().done);
}
