import { libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { readAddress, stableAddressOf, store64 } from "../../ffi/struct";
import type { Device } from "./device";
import type { Graph } from "./graph";
import type { Cubin } from "./nvrtc";
import { freeSafely } from "./release";
import { Resource } from "./resource";
import { driver, driverError } from "./runtime";
import type { Stream } from "./stream";
import { UsedStreams } from "./stream";

/** One kernel's code, loaded on a GPU. */
export class Module extends Resource {
  /** The `CUfunction`. */
  readonly entry: number;
  /** The streams that it has run on, which must finish before it is unloaded. */
  readonly #streams = new UsedStreams();
  readonly #handle: number;

  constructor(device: Device, { symbol, image }: Cubin) {
    device.activate();
    const handle = readAddress((out) => driver.cuModuleLoadData(out, image));
    // This also undoes lazy loading, which could otherwise stall a launch behind a kernel that waits for it.
    const entry = readAddress((out) => driver.cuModuleGetFunction(out, handle, symbol));
    super(device, "Kernel");
    this.#handle = handle;
    this.entry = entry;
  }

  launch(stream: Stream, shape: LaunchShape, { table }: ParameterBlock): void {
    const { gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes } = shape;
    this.#streams.add(stream);
    if (stream.capture) this.#runIn(stream.capture);
    const handle = stream.admit();
    stream.device.activate();
    const status = libcuda.raw.cuLaunchKernel(
      this.entry,
      gridX,
      gridY,
      gridZ,
      blockX,
      blockY,
      blockZ,
      sharedBytes,
      handle,
      table,
      null,
    );
    if (status !== 0) throw driverError("cuLaunchKernel", status);
  }

  protected release(): void {
    this.#streams.drain();
    const { ordinal } = this.device;
    const unload = (): number => libcudart.raw.cudaSetDevice(ordinal) || libcuda.raw.cuModuleUnload(this.#handle);
    freeSafely("cuModuleUnload", unload);
  }

  #runIn(graph: Graph): void {
    graph.dependOn(this, (stream) => this.#streams.add(stream));
  }
}

export class LaunchShape {
  gridX = 1;
  gridY = 1;
  gridZ = 1;
  blockX: number;
  blockY = 1;
  blockZ = 1;
  sharedBytes = 0;

  constructor(threads = 1) {
    this.blockX = threads;
  }
}

/** A kernel's arguments, built once and patched for each launch. CUDA copies them before a launch returns. */
export class ParameterBlock {
  /** The values, in 8-byte slots. A struct takes several. */
  readonly values: Uint32Array;
  /** The address of each argument's first slot. */
  readonly table: Uint32Array;

  /** `slots` has the number of slots for each argument. */
  constructor(slots: readonly number[]) {
    this.values = new Uint32Array(2 * slots.reduce((sum, count) => sum + count, 1));
    this.table = new Uint32Array(2 * (slots.length + 1));
    let address = stableAddressOf(this.values);
    for (const [argument, count] of slots.entries()) {
      store64(this.table, 2 * argument, address);
      address += 8 * count;
    }
  }

  /** Sets a slot to an address or an unsigned integer. */
  set(slot: number, value: number): void {
    store64(this.values, 2 * slot, value);
  }
}
