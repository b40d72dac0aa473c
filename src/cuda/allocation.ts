import { CUDA, libcuda } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { nativeError, show, usageError } from "../core/error";
import { formatBytes } from "../core/size";
import type { Device } from "./device";
import { Export } from "./ipc/export";
import { Import } from "./ipc/import";
import type { Reference } from "./ipc/table";
import { freeBlock, Pool } from "./pool";
import { freePostponed, isAllWorkDone, reclaim } from "./release";
import { Resource } from "./resource";
import { cudaError } from "./runtime";
import { UseOrder } from "./stream";
import { vendor } from "./vendor";

/** How long an allocation that does not fit waits for peers to unmap memory that has been closed here. */
const RECLAIM_MS = 5000;

/** A block of GPU memory. Arrays are views of one. */
export class Allocation extends Resource {
  readonly address: number;
  readonly bytes: number;
  readonly order = new UseOrder(this);
  /** Whether an array has given out its address. Until then, nothing but `alloc`'s zeroing can have touched it. */
  isUsed = true;
  /** Who frees it: this object, the library that it was borrowed from, or its exporter. */
  readonly #origin: "own" | "borrowed" | Import;
  #export: Export | undefined;
  #isUnexportable = false;
  #isParked = false;
  #pool: Pool | undefined;
  #giveBack: (() => void) | undefined;

  private constructor(device: Device, address: number, bytes: number, origin: "own" | "borrowed" | Import) {
    super(device, "DeviceArray");
    this.address = address;
    this.bytes = bytes;
    this.#origin = origin;
  }

  /** From the device's pool, if that has the size, and back to it. Its first use must be on the device's own stream. */
  static pooled(device: Device, bytes: number): Allocation {
    reclaim();
    const address = device.pool.take(bytes);
    const allocation =
      address === undefined ? Allocation.allocate(device, bytes) : new Allocation(device, address, bytes, "own");
    allocation.#pool = device.pool;
    return allocation;
  }

  /** Its bytes are whatever they were. It `isPolled` if a running kernel reads what peers write there. */
  static allocate(device: Device, bytes: number, isPolled = false): Allocation {
    const out = new BigUint64Array(1);
    const attempt = (mayWait: boolean): number => {
      reclaim(mayWait);
      if (mayWait) freePostponed();
      device.activate();
      if (bytes === 0) return 0;
      return isPolled ? vendor.allocatePolled(out, bytes) : libcudart.raw.cudaMalloc(out, bytes);
    };
    let status = attempt(false);
    if (status === CUDART.cudaErrorMemoryAllocation) {
      Pool.emptyAll();
      const deadline = performance.now() + RECLAIM_MS;
      do {
        libcudart.raw.cudaGetLastError();
        Bun.sleepSync(1);
        status = attempt(true);
      } while (status === CUDART.cudaErrorMemoryAllocation && Export.heldBytes > 0 && performance.now() < deadline);
    }
    if (status === 0) return new Allocation(device, Number(out[0]), bytes, "own");

    const error = cudaError("cudaMalloc", status);
    if (status !== CUDART.cudaErrorMemoryAllocation) throw error;
    const held =
      Export.heldBytes > 0 ? ` Other processes still map ${formatBytes(Export.heldBytes)} that was closed here.` : "";
    const free = formatBytes(device.memory().free);
    throw nativeError(
      "unavailable",
      error.native!,
      `Asked for ${formatBytes(bytes)}; ${device} has ${free} free.${held}`,
    );
  }

  /** Memory that someone else allocated and will free. The driver is asked whether it really is there. */
  static borrow(device: Device, address: number, bytes: number): Allocation {
    if (!Number.isSafeInteger(address) || address < 0) throw usageError(`${show(address)} is not an address.`);
    device.activate();
    if (bytes > 0) {
      const where = `Address 0x${address.toString(16)}`;
      if (attributeOf(address, CUDA.CU_POINTER_ATTRIBUTE_MEMORY_TYPE) !== CUDA.CU_MEMORYTYPE_DEVICE) {
        throw usageError(`${where} is not in GPU memory.`);
      }
      const ordinal = attributeOf(address, CUDA.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
      if (ordinal !== device.ordinal) throw usageError(`${where} is on GPU ${ordinal}, not on ${device}.`);
      const [start, size] = vendor.rangeOf(address);
      const room = start + size - address;
      if (bytes > room) throw usageError(`${where} has ${room} bytes of its allocation left, but needs ${bytes}.`);
    }
    return new Allocation(device, address, bytes, "borrowed");
  }

  /** Memory from another library's allocator, which gets it back through `giveBack`. */
  static lent(device: Device, address: number, bytes: number, giveBack: () => void): Allocation {
    const allocation = new Allocation(device, address, bytes, "borrowed");
    allocation.#giveBack = giveBack;
    return allocation;
  }

  static import(device: Device, reference: Reference): Allocation {
    const opened = Import.open(device, "array", reference);
    return new Allocation(device, opened.value, opened.bytes, opened);
  }

  /** What another process needs to map it, and the address here at which that mapping would start. */
  export(): { readonly reference: Reference; readonly value: number } {
    if (this.#origin instanceof Import) return this.#origin;
    if (!this.#export) {
      this.device.activate();
      // CUDA's handle stands for the whole allocation, wherever in it the address lies.
      const [start, bytes] = this.#origin === "own" ? [this.address, this.bytes] : vendor.rangeOf(this.address);
      this.#export = Export.ofMemory(this.device, start, bytes);
    }
    return this.#export;
  }

  /** Its export, if peers may keep it mapped. Only the owner of memory can put off freeing it until they let go. */
  exportForPeers(): Export | undefined {
    if (this.#origin !== "own" || this.#isUnexportable) return undefined;
    try {
      if (!this.#export) this.export();
    } catch {
      this.#isUnexportable = true;
    }
    return this.#export;
  }

  /** A library may use it for as long as the process lives, so closing will not free it. */
  park(): void {
    this.#isParked = true;
  }

  protected release(): void {
    if (this.isUsed) this.order.drain();
    // While any stream runs, only CUDA's own free knows when the memory is safe to hand out again.
    if (this.#pool && !this.#export && !this.#isParked && (!this.isUsed || isAllWorkDone())) {
      this.#pool.put(this.address, this.bytes);
      return;
    }
    const free = (): void => {
      if (this.#origin === "own" && !this.#isParked) freeBlock(this.address);
      this.#giveBack?.();
    };
    if (this.#origin instanceof Import) this.#origin.release();
    else if (this.#export) this.#export.retire(free, this.#origin === "own" && !this.#isParked);
    else free();
  }
}

function attributeOf(address: number, attribute: number): number {
  return readAddress((out) => libcuda.raw.cuPointerGetAttribute(out, attribute, address));
}
