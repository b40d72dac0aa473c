import { checkOptionNames } from "../../core/arguments";
import { Call, COLLECTIVE } from "../../core/call";
import { elementType } from "../../core/element";
import { show, usageError } from "../../core/error";
import { complete, Procedure, type Steps } from "../../core/operation";
import { OPERATORS } from "../../core/operator";
import type { DeviceArray, Stream } from "../../cuda/internal";
import { GpuCompressor } from "../../cuda/kernels/sparse";
import type { Engine } from "../rank/engine";
import type { Binder, Request } from "../rank/request";
import type { TimeoutOption } from "../types";
import { type Compressor, ENTRY_BYTES, type Records } from "./compressor";
import { HostCompressor } from "./host";

/** How a sparse all-reduce compresses. */
export interface SparseOptions {
  /** The part of the elements that each rank sends: above 0, and up to 1. The default is 0.01. */
  readonly density?: number;
  /** From 0, the default, to below 1. It takes the place of the optimizer's momentum. */
  readonly momentum?: number;
}

/** The options of one sparse all-reduce. */
export interface SparseCallOptions extends TimeoutOption {
  /** The default is `"sum"`. */
  readonly op?: "sum" | "avg";
  /** For this call only, as in a warm-up. Every rank passes the same. */
  readonly density?: number;
  /** For a GPU array, the stream to run on, in place of `comm.gpu`'s own. */
  readonly stream?: Stream;
}

type Gradient = Float32Array | DeviceArray<"float32">;

const CALL_OPTIONS = ["op", "density", "stream", "timeout"];
/** Positions travel in 32 bits. */
const MAX_LENGTH = 2 ** 31;

/**
 * The all-reduce of one gradient that sends only its largest elements, and keeps the rest for later calls (Lin et al.,
 * "Deep Gradient Compression", 2018). Get one from `comm.sparse()`. Its first call fixes the length and kind of memory.
 */
export class SparseAllReduce implements Disposable {
  /** The same call as a promise, which resolves once it has finished, on the GPU too. */
  readonly async = {
    allReduce: async (x: Gradient, options?: SparseCallOptions): Promise<void> => {
      await this.#engine.start(this.#bind(this.#engine.lastingBinder, x, options));
    },
  };
  readonly #engine: Engine;
  readonly #density: number;
  readonly #momentum: number;
  #compressor: Compressor | undefined;
  #bytesSent = 0;
  #closed = false;

  /** @internal */
  constructor(engine: Engine, options: SparseOptions | undefined) {
    checkOptionNames(options, ["density", "momentum"]);
    const { density = 0.01, momentum = 0 } = options ?? {};
    if (!(typeof momentum === "number" && momentum >= 0 && momentum < 1))
      throw usageError(`momentum must be a number from 0 to below 1, but got ${show(momentum)}.`);
    this.#engine = engine;
    this.#density = checkDensity(density);
    this.#momentum = Math.fround(momentum);
  }

  /** What this rank has sent so far: 8 bytes for each element, to each other rank. A graph's launches do not count. */
  get bytesSent(): number {
    return this.#bytesSent;
  }

  /**
   * Adds `x` to this rank's velocity, and that to its residual. Then it sends the residual's largest elements, clears
   * them in both, and replaces `x` with the sum of what all ranks sent. Every rank gets the same bits, on host or GPU.
   */
  allReduce(x: Gradient, options?: SparseCallOptions): void {
    this.#engine.run(this.#bind(this.#engine.binder, x, options));
  }

  /** Frees what it has kept, once its calls have finished. */
  close(): void {
    this.#closed = true;
    this.#engine.dependents.delete(this);
    this.#compressor?.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #bind(binder: Binder, x: Gradient, options: SparseCallOptions | undefined): Request {
    const engine = this.#engine;
    engine.checkCollective();
    if (this.#closed) throw usageError("This sparse all-reduce was used after it was closed.");
    checkOptionNames(options, CALL_OPTIONS);
    const { density = this.#density, op = "sum", stream, timeout } = options ?? {};
    checkDensity(density);
    if (op !== "sum" && op !== "avg") throw usageError(`A sparse all-reduce takes op "sum" or "avg", not ${show(op)}.`);
    const request = binder.whole(engine.newRequest(), COLLECTIVE.sparse, x, { op, stream, timeout });
    const { call, isOnGpu } = request;
    if (call.type.name !== "float32") throw usageError(`A sparse all-reduce takes float32, not ${call.type.name}.`);
    if (call.count > MAX_LENGTH) throw usageError("A sparse all-reduce takes up to 2^31 elements. Split the array.");

    if (isOnGpu && !this.#compressor) engine.device.refuseInCapture("The first call of a sparse all-reduce");
    this.#compressor ??= isOnGpu ? new GpuCompressor(engine.device, call.count) : new HostCompressor(call.count);
    if (isOnGpu) engine.dependents.add(this);
    const compressor = this.#compressor;
    if (compressor.length !== call.count || compressor instanceof GpuCompressor !== isOnGpu) {
      const where = compressor instanceof GpuCompressor ? "GPU" : "host";
      throw usageError(
        `This sparse all-reduce keeps the residual of ${compressor.length} elements on the ${where}. Make one for each array.`,
      );
    }
    // 0.07 × 100 is a hair above 7.
    const entries = Math.ceil(density * call.count * (1 - 2 ** -50));
    const records = compressor.reserve(call.size * entries);
    if (isOnGpu) request.others = compressor.arrays;
    request.operation = new Procedure(this.#run(request, compressor, records, entries));
    return request;
  }

  /** The ranks compare the arrays and then the densities, each as a call. */
  *#run({ call, buffers, isOnGpu }: Request, compressor: Compressor, records: Records, entries: number): Steps {
    const { collectives } = this.#engine;
    const { control } = collectives;
    const { rank, size } = control.members;
    yield* complete(control.matchCall());
    if (entries === 0) return;
    // If there is no way, the gradient and the residual are still whole.
    if (isOnGpu || collectives.stagesHostArrays) yield* collectives.selector(isOnGpu).open();

    const part = this.#engine.newRequest();
    part.call.set(COLLECTIVE.allGather, elementType("uint64"), entries).flags = call.flags;
    part.buffers.input = part.buffers.output = records.array;
    part.buffers.inputAddress = records.address + rank * entries * ENTRY_BYTES;
    part.buffers.outputAddress = records.address;
    part.buffers.stream = buffers.stream;
    const density = new Call(size).set(COLLECTIVE.density, undefined, entries);
    density.flags = call.flags;
    control.begin(density);
    compressor.pick(buffers, this.#momentum, records, rank * entries, entries);
    yield collectives.startPart(part);
    compressor.add(buffers, records, size, entries, OPERATORS[call.op] === "avg");
    this.#bytesSent += (size - 1) * entries * ENTRY_BYTES;
  }
}

function checkDensity(density: number): number {
  if (typeof density === "number" && density > 0 && density <= 1) return density;
  throw usageError(`density must be a number above 0 and up to 1, such as 0.01 for 1%, but got ${show(density)}.`);
}
