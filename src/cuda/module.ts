import { CUDA, LAUNCH_ATTRIBUTE, launchConfig, libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { readAddress, stableAddressOf, store64 } from "../../ffi/struct";
import { resolveTimeout } from "../core/environment";
import type { Device } from "./device";
import type { Graph } from "./graph";
import { KernelGraph } from "./kernel-graph";
import { holdLaunches } from "./launch-lock";
import type { Cubin } from "./nvrtc";
import { drainDependents, freeSafely } from "./release";
import { Resource } from "./resource";
import { driver, driverError } from "./runtime";
import type { Stream } from "./stream";
import { UsedStreams } from "./stream";
import { vendor } from "./vendor";

/** The first architecture that can set up a kernel while the one before it runs. */
const EARLY_ARCHITECTURE = 90;

/** The calls between two tries at making a graph. */
const GRAPH_RETRY = 16;

/** A `CUlaunchConfig`, and behind it the one attribute that it points to. */
const early = new Uint32Array((launchConfig.size + LAUNCH_ATTRIBUTE.bytes) / 4);
const attrs = stableAddressOf(early) + launchConfig.size;
early.set(
  new Uint32Array(
    launchConfig.pack({ gridDimY: 1, gridDimZ: 1, blockDimY: 1, blockDimZ: 1, attrs, numAttrs: 1 }).buffer,
  ),
);
early[launchConfig.size / 4] = CUDA.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
early[(launchConfig.size + LAUNCH_ATTRIBUTE.valueOffset) / 4] = 1;

const { gridDimX, blockDimX, hStream } = launchConfig.offsets;
const [GRID, BLOCK, STREAM] = [gridDimX / 4, blockDimX / 4, hStream / 4];

/** One kernel's code, loaded on a GPU. */
export class Module extends Resource {
  /** The `CUfunction`. */
  readonly entry: number;
  /** The streams that it has run on, which must finish before it is unloaded. */
  readonly #streams = new UsedStreams();
  /** HIP does not copy it, so it lives as long as the module. */
  readonly image: Cubin["image"];
  readonly #handle: number;
  readonly #canStartEarly: boolean;
  /** A graph does not run beside itself, so each stream has its own. */
  readonly #graphs = new Map<Stream, KernelGraph>();
  #callsWithoutGraph = 0;

  constructor(device: Device, { symbol, image }: Cubin) {
    drainDependents();
    using _lock = holdLaunches(resolveTimeout(undefined));
    device.activate();
    const handle = readAddress((out) => driver.cuModuleLoadData(out, image));
    // This also undoes lazy loading, which could otherwise stall a launch behind a kernel that waits for it.
    const entry = readAddress((out) => driver.cuModuleGetFunction(out, handle, symbol));
    super(device, "Kernel");
    this.#handle = handle;
    this.entry = entry;
    this.image = image;
    this.#canStartEarly = vendor.hasQuickLaunches && device.architecture >= EARLY_ARCHITECTURE;
  }

  launch(stream: Stream, shape: LaunchShape, { table }: ParameterBlock): void {
    this.#streams.add(stream);
    if (stream.capture) this.#runIn(stream.capture);
    const handle = stream.admit();
    stream.device.activate();
    const graph = shape.isGraph ? this.#graphs.get(stream) : undefined;
    if (graph) {
      graph.launch(handle, shape.gridX, shape.blockX, table);
      return;
    }
    if (!shape.startsEarly || !this.#canStartEarly || stream.capture) {
      this.#launchInTurn(handle, shape, table);
      return;
    }
    early[GRID] = shape.gridX;
    early[BLOCK] = shape.blockX;
    store64(early, STREAM, handle);
    const status = libcuda.raw.cuLaunchKernelEx(early, this.entry, table, null);
    if (status !== 0) throw driverError("cuLaunchKernelEx", status);
  }

  /** Asked once for each call. The first usually finds the GPU idle, as the kernel has just been loaded. */
  isGraphDue(stream: Stream): boolean {
    return !this.#graphs.has(stream) && this.#callsWithoutGraph++ % GRAPH_RETRY === 0 && vendor.hasQuickLaunches;
  }

  /** Makes the graph for its launches on a stream. That can wait for all work on the GPU, with no deadline. */
  prepareGraph(stream: Stream, { table }: ParameterBlock): void {
    if (this.#graphs.has(stream)) return;
    for (const [old, graph] of this.#graphs) if (old.closed && this.#graphs.delete(old)) graph.close();
    stream.device.activate();
    this.#graphs.set(stream, new KernelGraph(this.entry, table, stream.unsafeHandle));
  }

  protected release(): void {
    this.#streams.drain();
    for (const graph of this.#graphs.values()) graph.close();
    const { ordinal } = this.device;
    const unload = (): number => libcudart.raw.cudaSetDevice(ordinal) || libcuda.raw.cuModuleUnload(this.#handle);
    freeSafely("cuModuleUnload", unload);
  }

  #launchInTurn(stream: number, shape: LaunchShape, table: Uint32Array): void {
    const { gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes } = shape;
    const status = libcuda.raw.cuLaunchKernel(
      this.entry,
      gridX,
      gridY,
      gridZ,
      blockX,
      blockY,
      blockZ,
      sharedBytes,
      stream,
      table,
      null,
    );
    if (status !== 0) throw driverError("cuLaunchKernel", status);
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
  /** Programmatic dependent launch, for a kernel of one dimension that starts with `follow_earlier_kernel`. */
  startsEarly = false;
  /** Whether the host's time counts for more than the GPU's. It takes a kernel of one dimension, and `prepareGraph`. */
  isGraph = false;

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
