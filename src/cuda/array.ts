import { stableAddressOf } from "../../ffi/struct";
import { checkNoOptions, checkOptionNames, checkShape, type NoOptions, overlaps } from "../core/arguments";
import type { Memory } from "../core/bind";
import { type ArrayOf, type DType, type ElementType, elementType, elementTypeOf } from "../core/element";
import { show, usageError } from "../core/error";
import { MiB, newArray } from "../core/size";
import { Allocation } from "./allocation";
import type { Device } from "./device";
import { readToken, writeToken } from "./ipc/token";
import { PinnedArray } from "./pinned";
import { cudart } from "./runtime";
import type { UseOrder } from "./stream";
import { type Stream, streamOn } from "./stream";

/** The options of a call that enqueues work on a GPU. */
export interface StreamOption {
  /** The stream to run on, in place of the device's own. */
  readonly stream?: Stream;
}

const STREAM_OPTION = ["stream"];

/** Below this, CUDA's own copy of ordinary memory has finished before threads could help. */
const PIPELINE_BYTES = 12 * MiB;
const pipeline = (): typeof import("./pipeline") => require("./pipeline");

/**
 * Elements in GPU memory. Get one from `device.alloc()` or `device.wrap()`.
 *
 * Uses of one allocation happen in the order that they were made, whichever streams they are on.
 */
export class DeviceArray<D extends DType = DType> implements Disposable {
  /** Its owner. Closing that frees the array. */
  readonly device: Device;
  /** Unlike a Uint16Array, it knows whether it holds bfloat16. */
  readonly dtype: D;
  /** In elements. It may be 0. */
  readonly length: number;
  /** @internal */
  readonly type: ElementType<D>;
  /** @internal */
  readonly allocation: Allocation;
  readonly #address: number;
  readonly #isView: boolean;
  #closed = false;

  /** @internal Bytes for bunccl's own use, which are not set to zero. */
  static scratch(device: Device, bytes: number): DeviceArray<"uint8"> {
    return new DeviceArray(Allocation.allocate(device, bytes), elementType("uint8"), bytes);
  }

  /** @internal The same, for flags and data that peers write while a kernel here reads them. */
  static polled(device: Device, bytes: number): DeviceArray<"uint8"> {
    return new DeviceArray(Allocation.allocate(device, bytes, true), elementType("uint8"), bytes);
  }

  /** @internal */
  static lent(device: Device, address: number, type: ElementType, length: number, giveBack: () => void): DeviceArray {
    return new DeviceArray(Allocation.lent(device, address, length * type.bytes, giveBack), type, length);
  }

  /** @internal */
  static import(device: Device, token: Uint8Array): DeviceArray {
    const { reference, type, offset, length } = readToken("array", token);
    if (length === 0) return new DeviceArray(Allocation.allocate(device, 0), type, 0);
    const allocation = Allocation.import(device, reference);
    if (offset + length * type.bytes <= allocation.bytes)
      return new DeviceArray(allocation, type, length, allocation.address + offset);
    allocation.close();
    throw usageError("These bytes describe more memory than was exported.");
  }

  /** @internal An array that is not a view owns its allocation. */
  constructor(
    allocation: Allocation,
    type: ElementType<D>,
    length: number,
    address = allocation.address,
    isView = false,
  ) {
    this.device = allocation.device;
    this.dtype = type.name;
    this.length = length;
    this.type = type;
    this.allocation = allocation;
    this.#address = address;
    this.#isView = isView;
  }

  /** Of this view, not of its whole allocation. */
  get byteLength(): number {
    return this.length * this.type.bytes;
  }

  /** The device pointer to the first element. */
  get address(): number {
    const { allocation } = this;
    if (allocation.isReleased) allocation.checkOpen();
    if (this.#closed) throw usageError("This DeviceArray was used after it was closed.");
    allocation.isUsed = true;
    return this.#address;
  }

  /** @internal */
  get order(): UseOrder {
    return this.allocation.order;
  }

  /** A view of the same memory. As for a typed array, negative positions count from the end, and both are clamped. */
  subarray(begin = 0, end: number = this.length): DeviceArray<D> {
    const clamp = (position: number): number => {
      if (!Number.isInteger(position)) throw usageError(`subarray takes whole numbers, but got ${show(position)}.`);
      return Math.max(0, Math.min(this.length, position < 0 ? this.length + position : position));
    };
    const first = clamp(begin);
    const length = Math.max(0, clamp(end) - first);
    return new DeviceArray(this.allocation, this.type, length, this.address + first * this.type.bytes, true);
  }

  /** Copies in a host array of the same type and length, after all earlier uses. It has finished on return. */
  write(source: ArrayOf[D], options?: NoOptions): this {
    checkNoOptions(options);
    this.#transfer(this.address, source, true);
    return this;
  }

  /** Waits for all earlier uses, and copies the elements to a new array or to `out`. */
  read(out?: ArrayOf[D], options?: NoOptions): ArrayOf[D] {
    checkNoOptions(options);
    const address = this.address;
    const result = out === undefined ? newArray(this.dtype, this.length) : out;
    this.#transfer(address, result, false);
    return result;
  }

  /** Enqueues a copy from GPU or pinned memory of the same type and length. */
  copyFrom(source: DeviceArray<D> | PinnedArray<D>, options?: StreamOption): void {
    this.#enqueueCopy(this, source, options);
  }

  /** Enqueues a copy to GPU or pinned memory of the same type and length. */
  copyTo(target: DeviceArray<D> | PinnedArray<D>, options?: StreamOption): void {
    this.#enqueueCopy(target, this, options);
  }

  /** Enqueues setting every byte to one value. */
  fillBytes(byte: number, options?: StreamOption): this {
    checkOptionNames(options, STREAM_OPTION);
    if (byte !== (byte & 0xff)) throw usageError(`fillBytes takes a number from 0 to 255, but got ${show(byte)}.`);
    const address = this.address;
    const stream = streamOn(this.device, options?.stream);
    this.order.useOn(stream);
    const handle = stream.admit();
    this.device.activate();
    if (this.length > 0) cudart.cudaMemsetAsync(address, byte, this.byteLength, handle);
    return this;
  }

  /**
   * Bytes from which any of this user's processes on this machine can open the same memory, with
   * `device.importArray()`. It waits for all earlier uses. Closing the array frees it only once they have closed theirs.
   */
  export(options?: NoOptions): Uint8Array {
    checkNoOptions(options);
    const { address, type, length } = this;
    this.device.refuseInCapture("export()");
    this.order.lastStream()?.synchronize();
    if (length === 0)
      return writeToken("array", { pid: 0, fd: 0, id: "", slot: 0, generation: 0 }, { type, offset: 0, length });
    const { reference, value } = this.allocation.export();
    return writeToken("array", reference, { type, offset: address - value, length });
  }

  /** Waits for all uses, and frees the memory with every view of it. Closing a view closes only that view. */
  close(): void {
    this.#closed = true;
    if (!this.#isView) this.allocation.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #hostAddress(role: string, array: ArrayOf[D]): number {
    checkShape(role, elementTypeOf(array, this.dtype), array.length, this.type, this.length);
    return stableAddressOf(array);
  }

  #transfer(address: number, hostArray: ArrayOf[D], writes: boolean): void {
    const role = writes ? "The array to write" : "The array to read into";
    this.#hostAddress(role, hostArray);
    this.device.refuseInCapture("read() or write()");
    const stream = this.order.lastStream() ?? this.device.stream;
    // What a failed collective left undefined must not be read, but it may be written over.
    const writesOver = writes && stream.outlastFailure();
    // A copy of pageable memory would wait for the stream inside CUDA, where no deadline reaches.
    if (!writesOver) stream.synchronize();
    // A signal's listener may have run in those waits, and detached the array.
    const host = this.#hostAddress(role, hostArray);
    inFlight.add(hostArray);
    try {
      const bytes = this.byteLength;
      if (bytes < PIPELINE_BYTES || !pipeline().copyInPieces(stream, address, host, bytes, writes))
        stream.copy(writes ? address : host, writes ? host : address, bytes);
      if (!(writesOver && stream.outlastFailure())) stream.synchronize();
    } finally {
      inFlight.delete(hostArray);
    }
  }

  #enqueueCopy(
    to: DeviceArray | PinnedArray,
    from: DeviceArray | PinnedArray,
    options: StreamOption | undefined,
  ): void {
    checkOptionNames(options, STREAM_OPTION);
    const other = to === this ? from : to;
    if (!(other instanceof DeviceArray || other instanceof PinnedArray)) {
      throw usageError(
        `Expected a DeviceArray or PinnedArray, but got ${show(other)}. For host arrays, use write or read.`,
      );
    }
    checkShape("The other array", elementType(other.dtype), other.length, this.type, this.length);
    if (overlaps(to.address, this.byteLength, from.address, this.byteLength)) {
      throw usageError("The source and the target of a copy overlap.");
    }
    const stream = streamOn(this.device, options?.stream);
    to.order.useOn(stream);
    from.order.useOn(stream);
    stream.copy(to.address, from.address, this.byteLength);
  }
}

/** An address does not keep its array alive, so this holds the host side of a transfer until it has finished. */
const inFlight = new Set<unknown>();

/** Checks that a caller's argument is a live array on `device`'s GPU, and returns its address. */
export function addressOn(device: Device, array: DeviceArray, role: string): number {
  if (!(array instanceof DeviceArray)) throw usageError(`${role} must be a DeviceArray, but got ${show(array)}.`);
  const { address } = array;
  if (array.device.ordinal === device.ordinal) return address;
  throw usageError(`${role} is on ${array.device}, but it must be on ${device}.`);
}

/** DeviceArrays on one GPU, as the arguments of a call. */
export class GpuArrays implements Memory<DeviceArray> {
  readonly space = "gpu";
  readonly device: Device;
  readonly inputRole: string;
  readonly outputRole: string;

  constructor(device: Device, inputRole = "x", outputRole = "out") {
    this.device = device;
    this.inputRole = inputRole;
    this.outputRole = outputRole;
  }

  typeOf(array: DeviceArray, role: string, dtype: DType | undefined): ElementType {
    if (!(array instanceof DeviceArray) || array.device !== this.device) addressOn(this.device, array, role);
    if (dtype === undefined || dtype === array.dtype) return array.type;
    throw usageError(`${role} holds ${array.dtype}, but dtype is ${show(dtype)}.`);
  }

  addressOf(array: DeviceArray): number {
    const { address } = array;
    return array.length === 0 ? 0 : address;
  }
}
