import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { checkNoOptions, type NoOptions } from "../core/arguments";
import { type ArrayOf, type DType, elementType } from "../core/element";
import { usageError } from "../core/error";
import { hostByteLengthOf, newArray } from "../core/size";
import { checkMemoryIsFree, collectedViewOf, mapPrivate, wholePages } from "../host/memory";
import type { Device } from "./device";
import { freeSafely } from "./release";
import { Resource } from "./resource";
import { cudart } from "./runtime";
import { UseOrder } from "./stream";

/**
 * Page-locked host memory, which a GPU copies at full speed and in the background. Get it from
 * `device.allocPinned()`. Closing it only unlocks the pages, so `array` stays safe to use.
 */
export class PinnedArray<D extends DType = DType> extends Resource {
  /** A DeviceArray that it is copied to or from must have the same. */
  readonly dtype: D;
  /** The elements. While a copy is under way, leave them alone until `synchronize()` has returned. */
  readonly array: ArrayOf[D];
  /** @internal */
  readonly order = new UseOrder(this);
  readonly #address: number;

  /** @internal */
  constructor(device: Device, dtype: D, length: number) {
    const type = elementType(dtype);
    const bytes = hostByteLengthOf(type, length);
    device.activate();
    checkMemoryIsFree(bytes, "a pinned array");
    const address = bytes === 0 ? 0 : mapPrivate(wholePages(bytes));
    const array = bytes === 0 ? newArray(dtype, 0) : new type.Array(collectedViewOf(address, bytes, wholePages(bytes)));
    if (bytes > 0) pin(address, bytes);
    forbidTransfer(array.buffer);
    super(device, "PinnedArray");
    this.dtype = dtype;
    this.array = array;
    this.#address = address;
  }

  /** In elements. The whole array takes 4 GiB at most. */
  get length(): number {
    return this.array.length;
  }

  /** @internal */
  get address(): number {
    this.checkOpen();
    return this.#address;
  }

  /** @internal The address at which kernels on a device see this memory. */
  addressOn(device: Device): number {
    return pinnedAddressOn(device, this.address);
  }

  /** Blocks until the copies to and from this array have finished. */
  synchronize(options?: NoOptions): void {
    checkNoOptions(options);
    this.checkOpen();
    this.order.lastStream()?.synchronize();
  }

  protected release(): void {
    this.order.drain();
    // Until it runs, the callback keeps the collector from unmapping the pages.
    if (this.#address !== 0) unpin(() => this.#address);
  }
}

/** CUDA knows pinned pages by their addresses. A buffer that took them over could give those away while it does. */
function forbidTransfer(buffer: ArrayBufferLike): void {
  const refusal = {
    value(): never {
      throw usageError("A pinned array's buffer cannot be transferred. Copy it with slice().");
    },
  };
  process.getBuiltinModule("node:worker_threads").markAsUntransferable(buffer);
  Object.defineProperties(buffer, { transfer: refusal, transferToFixedLength: refusal });
}

/** Locks host pages, and lets every GPU reach them. */
export function pin(address: number, bytes: number): void {
  cudart.cudaHostRegister(address, bytes, CUDART.cudaHostRegisterPortable | CUDART.cudaHostRegisterMapped);
}

export function unpin(addressOf: () => number): void {
  freeSafely("cudaHostUnregister", () => libcudart.raw.cudaHostUnregister(addressOf()));
}

export function pinnedAddressOn(device: Device, address: number): number {
  device.activate();
  return readAddress((out) => cudart.cudaHostGetDevicePointer(out, address, 0));
}
