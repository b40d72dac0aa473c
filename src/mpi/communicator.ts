import { libmpi } from "../../ffi/mpi";
import { checkNoOptions, checkOptionNames, type NoOptions } from "../core/arguments";
import { type AnyOptions, Buffers, bindAllToAll, bindBlocks, bindWhole, optionChecker } from "../core/bind";
import { Call, COLLECTIVE } from "../core/call";
import { type DType, elementTypeOf, type TypedArray } from "../core/element";
import { show, usageError } from "../core/error";
import { builtInId, type OpName, operatorId } from "../core/operator";
import { HostArrays } from "../host/arrays";
import { BlockingCollectives } from "./blocking";
import { abortMpi } from "./ending";
import { MAX_COUNT, MpiHandle } from "./handle";
import { isGpuAware, mpi, mpiError } from "./runtime";
import { BlockingTransfers, type Received } from "./transfers";

type Options<Name extends keyof AnyOptions | "out"> = Pick<
  AnyOptions & { readonly op?: OpName; readonly out?: TypedArray },
  Name | "dtype"
>;

/** A tag is 0 unless it is given. */
interface TransferOptions<Tag> {
  readonly tag?: Tag;
  readonly dtype?: DType;
}

const checkNames = optionChecker("dtype");
const TRANSFER_OPTIONS = ["tag", "dtype"];
const SWAP_OPTIONS = ["tag", "recvTag", "dtype"];

function checkOptions(collective: number, options: AnyOptions | undefined): void {
  checkNames(collective, options);
  builtInId(options?.op, "An MpiCommunicator");
}

/**
 * One rank of MPI, on typed arrays. Arguments are checked as for a `Communicator`, and every length, type and
 * built-in operator works. Whatever MPI has is its own blocking call and nothing more, so other ranks may be in any language.
 * Calls have no deadline, ranks are not compared with each other, and the arithmetic is the library's.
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
  readonly #collectives: BlockingCollectives;
  readonly #transfers: BlockingTransfers;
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
    this.#collectives = new BlockingCollectives(handle);
    this.#transfers = new BlockingTransfers(handle);
    this.#call = new Call(handle.size);
  }

  /** The `MPI_Comm`. */
  get unsafeHandle(): number {
    return this.#open.comm;
  }

  /** Whether the library says that it can take GPU pointers. */
  get isCudaAware(): boolean {
    return isGpuAware();
  }

  /** Gives every rank the reduction of all ranks' `x`, a sum by default, in place unless `out` is given. */
  allReduce(x: TypedArray, options?: Options<"op" | "out">): void {
    if (options !== undefined) checkOptions(COLLECTIVE.allReduce, options);
    const type = elementTypeOf(x, options?.dtype);
    const native = this.#collectives.trusted[type.id]![operatorId(options?.op)];
    if (native === undefined || x.length > MAX_COUNT) {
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
    this.#run(options?.sendCounts !== undefined || options?.recvCounts !== undefined);
  }

  /** Returns once `x` may be changed, which can take until the receive has started. To swap, use `sendRecv`. */
  send(x: TypedArray, to: number, options?: TransferOptions<number>): void {
    this.#checkTransfer(x, options, TRANSFER_OPTIONS);
    this.#transfers.send(x, to, options?.tag ?? 0);
  }

  /** `x` must be as long as what was sent. The sender and the tag may be `"any"`, and it returns which they were. */
  recv(x: TypedArray, from: number | "any", options?: TransferOptions<number | "any">): Received {
    this.#checkTransfer(x, options, TRANSFER_OPTIONS);
    return this.#transfers.receive(x, from, options?.tag ?? 0);
  }

  /**
   * Sends and receives at once, so two ranks can swap without deadlock. `out` must not overlap `x`. `tag` is for both
   * halves, unless there is a `recvTag`.
   */
  sendRecv(
    x: TypedArray,
    to: number,
    out: TypedArray,
    from: number | "any",
    options?: TransferOptions<number> & { readonly recvTag?: number | "any" },
  ): Received {
    this.#checkTransfer(x, options, SWAP_OPTIONS);
    const tag = options?.tag ?? 0;
    return this.#transfers.swap(x, to, tag, out, from, options?.recvTag ?? tag);
  }

  /** Blocks until every rank has called it. */
  barrier(options?: NoOptions): void {
    checkNoOptions(options);
    mpi.MPI_Barrier(this.#open.comm);
  }

  /** `MPI_Comm_split`. Colours are 0 or more, and keys fit 32 bits. A `null` colour gives `null`. */
  split(color: number | null, key = 0, options?: NoOptions): MpiCommunicator | null {
    checkNoOptions(options);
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
    abortMpi(this.#open.comm, status);
  }

  /** Frees a communicator from `split`. MPI itself goes on until the process ends. */
  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#collectives.close();
    this.#handle.free();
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
    const out = options?.out === undefined ? x : options.out;
    bindWhole(this.#arrays, this.#call, this.#buffers, collective, x, out, options);
    this.#run(false);
  }

  #blocks(
    collective: number,
    x: TypedArray | null | undefined,
    out: TypedArray | null | undefined,
    options?: AnyOptions,
  ): void {
    checkOptions(collective, options);
    bindBlocks(this.#arrays, this.#call, this.#buffers, collective, this.rank, x, out, options);
    this.#run(options?.counts !== undefined);
  }

  #run(hasCounts: boolean): void {
    try {
      this.#checkOpen();
      this.#collectives.run(this.#call, this.#buffers, hasCounts);
    } finally {
      this.#buffers.input = this.#buffers.output = undefined;
    }
  }

  #checkTransfer(x: TypedArray, options: TransferOptions<unknown> | undefined, known: readonly string[]): void {
    this.#checkOpen();
    checkOptionNames(options, known);
    elementTypeOf(x, options?.dtype);
  }
}
