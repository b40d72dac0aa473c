import { checkOptionNames, checkRank } from "../../core/arguments";
import {
  type AnyOptions,
  bindAllToAll,
  bindBlocks,
  bindWhole,
  type Memory,
  optionChecker,
  type Sized,
} from "../../core/bind";
import { CAPTURED, Call, COLLECTIVE, ON_GPU } from "../../core/call";
import { elementTypeOf, type TypedArray } from "../../core/element";
import { timeoutOf, timeoutOption } from "../../core/environment";
import { usageError } from "../../core/error";
import type { Operation } from "../../core/operation";
import { type Device, DeviceArray, GpuArrays, type Stream, streamOn } from "../../cuda/internal";
import { HostArrays } from "../../host/arrays";
import { QueuedOp, waitFor } from "../../job/progress";
import { refuseInNcclGroup } from "../../nccl/group-state";
import { RankBuffers } from "../../transport/transport";
import type { AnyBuffer, CallOptions, TimeoutOption } from "../types";

/** One call whose arguments have been checked. Blocking calls reuse theirs, so that they allocate nothing. */
export class Request extends QueuedOp {
  readonly call: Call;
  readonly buffers = new RankBuffers();
  /** For a call that moves no arrays, the work itself. */
  operation: Operation | undefined;
  /** For a call on more than two buffers, all of them. */
  others: readonly Sized[] = [];
  /** Adds what only this kind of call knows to its error. */
  explain: ((error: unknown) => void) | undefined;
  /** For a transfer, the rank at the other end. */
  peer = 0;
  sends = false;
  /** Whether such a transfer may go, or has gone, on its buffer's stream. That saves two waits between streams. */
  isInline = false;
  /** For such a send, the receive that it would like to be enqueued with. */
  follower: Request | undefined;
  #inputBytes = 0;
  #outputBytes = 0;
  #otherBytes: readonly number[] = [];

  /** A call that moves no arrays is whole with its `collective`. Any other is for a `Binder` to fill in. */
  constructor(size: number, collective?: number, operation?: Operation) {
    super();
    this.call = collective === undefined ? new Call(size) : new Call(size).set(collective);
    this.operation = operation;
  }

  get isOnGpu(): boolean {
    return (this.call.flags & ON_GPU) !== 0;
  }

  /** Gives it the deadline in a call's options, whose other names are `known`. */
  within(options: TimeoutOption | undefined, ...known: string[]): this {
    this.timeout = options === undefined ? undefined : timeoutOf(options, ...known);
    return this;
  }

  wait(): void {
    waitFor(this);
  }

  /** Lets go of the caller's arrays. */
  clear(): void {
    this.buffers.input = this.buffers.output = undefined;
    this.#inputBytes = this.#outputBytes = 0;
  }

  /** Notes the buffers' sizes, if the caller's own code will run before the request has finished. */
  measureBuffers(): void {
    this.#inputBytes ||= this.buffers.input?.byteLength ?? 0;
    this.#outputBytes ||= this.buffers.output?.byteLength ?? 0;
    if (this.others.length > this.#otherBytes.length)
      this.#otherBytes = this.others.map(({ byteLength }) => byteLength);
  }

  get hostBytes(): number {
    return this.isOnGpu ? 0 : this.call.bytes;
  }

  get hostArrays(): TypedArray[] | undefined {
    const arrays = [this.buffers.input, this.buffers.output].filter((array) => array !== undefined);
    const isPlain = arrays.length > 0 && this.others.length === 0 && (this.hasBegun || !this.operation);
    return isPlain && this.onDone && !this.isOnGpu && this.#isWhole ? (arrays as TypedArray[]) : undefined;
  }

  checkBuffers(): void {
    if (this.#isWhole && !this.isDetached) return;
    throw usageError("An array's buffer was detached or shrunk while a call was using it. Await the call first.");
  }

  get #isWhole(): boolean {
    const { input, output } = this.buffers;
    let isWhole = (input?.byteLength ?? 0) >= this.#inputBytes && (output?.byteLength ?? 0) >= this.#outputBytes;
    for (let i = 0; i < this.#otherBytes.length; i++) isWhole &&= this.others[i]!.byteLength >= this.#otherBytes[i]!;
    return isWhole;
  }
}

export type Options = AnyOptions & CallOptions & { readonly out?: AnyBuffer };

const TRANSFER_OPTIONS = ["dtype", "stream", "timeout"];
export const checkOptions = optionChecker(...TRANSFER_OPTIONS);

/** Fills in requests from a caller's arguments. It throws before anything is sent. */
export class Binder {
  readonly #rank: number;
  readonly #outlasting: boolean;
  readonly #host = new HostArrays();
  readonly #openDevice: () => Device;
  #gpu: GpuArrays | undefined;

  /** With `outlasting`, the caller's own code may run before a request has finished. */
  constructor(rank: number, outlasting: boolean, openDevice: () => Device) {
    this.#rank = rank;
    this.#outlasting = outlasting;
    this.#openDevice = openDevice;
  }

  whole(request: Request, collective: number, x: AnyBuffer, options: Options | undefined): Request {
    if (options !== undefined || this.#outlasting || !ArrayBuffer.isView(x))
      return this.#wholeInGeneral(request, collective, x, options);
    // The commonest call is kept short enough for the JIT to inline it whole.
    const { call, buffers } = request;
    call.set(collective, elementTypeOf(x), x.length, 0, 0);
    request.timeout = undefined;
    buffers.inputAddress = buffers.outputAddress = this.#host.addressOf(x);
    buffers.input = buffers.output = x;
    return request;
  }

  #wholeInGeneral(request: Request, collective: number, x: AnyBuffer, options: Options | undefined): Request {
    checkOptions(collective, options);
    const out = options?.out === undefined ? x : options.out;
    bindWhole(this.memoryOf(x), request.call, request.buffers, collective, x, out, options);
    return this.place(request, x, options);
  }

  blocks(
    request: Request,
    collective: number,
    x: AnyBuffer | null | undefined,
    out: AnyBuffer | null | undefined,
    options: Options | undefined,
  ): Request {
    if (options !== undefined) checkOptions(collective, options);
    const block = collective === COLLECTIVE.allGather || collective === COLLECTIVE.gather ? x : out;
    bindBlocks(this.memoryOf(block), request.call, request.buffers, collective, this.#rank, x, out, options);
    return this.place(request, block, options);
  }

  allToAll(request: Request, x: AnyBuffer, out: AnyBuffer, options: Options | undefined): Request {
    if (options !== undefined) checkOptions(COLLECTIVE.allToAll, options);
    bindAllToAll(this.memoryOf(x), request.call, request.buffers, this.#rank, x, out, options);
    return this.place(request, x, options);
  }

  transfer(request: Request, sends: boolean, x: AnyBuffer, peer: number, options: CallOptions | undefined): Request {
    checkOptionNames(options, TRANSFER_OPTIONS);
    request.peer = checkRank(sends ? "to" : "from", peer, request.call.size);
    request.sends = sends;
    bindWhole(this.memoryOf(x), request.call, request.buffers, COLLECTIVE.transfer, x, x, options);
    this.place(request, x, options);
    if (!request.isOnGpu) return request;
    const { stream } = request.buffers;
    const { order } = x as DeviceArray;
    stream.device.refuseInCapture("A send or recv");
    refuseInNcclGroup();
    // The array moves to a stream that the caller names, or each transfer would wait again for the one it was last on.
    // The default stream must not be held up for that, and a collective that has yet to start must stay the last use.
    if (stream !== stream.device.stream && !order.collective) order.startOn(stream);
    return request;
  }

  memoryOf(buffer: unknown): Memory<AnyBuffer> {
    if (ArrayBuffer.isView(buffer) || !(buffer instanceof DeviceArray)) return this.#host as Memory<AnyBuffer>;
    this.#gpu ??= new GpuArrays(this.#openDevice());
    return this.#gpu as Memory<AnyBuffer>;
  }

  /** Fills in the rest of a request whose buffers live as `buffer` does. */
  place(request: Request, buffer: unknown, options: CallOptions | undefined): Request {
    request.timeout = timeoutOption(options);
    if (this.#outlasting) request.measureBuffers();
    if (!ArrayBuffer.isView(buffer)) this.#placeOnGpu(request, options?.stream);
    else if (options?.stream !== undefined)
      throw usageError("stream is for GPU buffers, and this call has host arrays.");
    return request;
  }

  #placeOnGpu({ call, buffers }: Request, stream: Stream | undefined): void {
    buffers.stream = streamOn(this.#gpu!.device, stream);
    call.flags |= buffers.stream.capture ? ON_GPU | CAPTURED : ON_GPU;
  }
}
