import { CUDA, libcuda } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { nativeError, show, usageError } from "../core/error";
import { formatBytes } from "../core/size";
import type { Device } from "./device";
import { freeSafely } from "./release";
import { Resource } from "./resource";
import { cudaError } from "./runtime";
import { UseOrder } from "./stream";

/** A block of GPU memory. Arrays are views of one. */
export class Allocation extends Resource {
  readonly address: number;
  readonly order = new UseOrder();
  readonly #owned: boolean;

  private constructor(device: Device, address: number, owned: boolean) {
    super(device, "DeviceArray");
    this.address = address;
    this.#owned = owned;
  }

  static allocate(device: Device, bytes: number): Allocation {
    device.activate();
    const address = readAddress((out) => {
      const status = bytes === 0 ? 0 : libcudart.raw.cudaMalloc(out, bytes);
      if (status === 0) return;
      const error = cudaError("cudaMalloc", status);
      if (status !== CUDART.cudaErrorMemoryAllocation) throw error;
      const free = formatBytes(device.memory().free);
      throw nativeError("unavailable", error.native!, `Asked for ${formatBytes(bytes)}; ${device} has ${free} free.`);
    });
    return new Allocation(device, address, true);
  }

  /** Memory that someone else allocated and will free. The driver is asked whether it really is there. */
  static borrow(device: Device, address: number, bytes: number): Allocation {
    if (!Number.isSafeInteger(address) || address < 0) throw usageError(`${show(address)} is not an address.`);
    device.activate();
    const ask = (attribute: number): number =>
      readAddress((out) => libcuda.raw.cuPointerGetAttribute(out, attribute, address));
    if (bytes > 0) {
      const where = `Address 0x${address.toString(16)}`;
      if (ask(CUDA.CU_POINTER_ATTRIBUTE_MEMORY_TYPE) !== CUDA.CU_MEMORYTYPE_DEVICE) {
        throw usageError(`${where} is not in GPU memory.`);
      }
      const ordinal = ask(CUDA.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
      if (ordinal !== device.ordinal) throw usageError(`${where} is on GPU ${ordinal}, not on ${device}.`);
      const room =
        ask(CUDA.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) + ask(CUDA.CU_POINTER_ATTRIBUTE_RANGE_SIZE) - address;
      if (bytes > room) throw usageError(`${where} has ${room} bytes of its allocation left, but needs ${bytes}.`);
    }
    return new Allocation(device, address, false);
  }

  protected release(): void {
    this.order.last?.drain();
    if (this.#owned) freeSafely("cudaFree", () => libcudart.raw.cudaFree(this.address));
  }
}
