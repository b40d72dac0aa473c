import { CUDART, libcudart } from "../../ffi/cudart";
import { readInt, textOf } from "../../ffi/struct";
import type { GpuVendor } from "../../ffi/vendor";
import { checkNoOptions, checkOptionNames, type NoOptions } from "../core/arguments";
import { type DType, elementType } from "../core/element";
import { BuncclError, orError, show, usageError } from "../core/error";
import { byteLengthOf } from "../core/size";
import { isPutOff } from "../host/signals";
import { Allocation } from "./allocation";
import { DeviceArray } from "./array";
import { Event, type EventOptions } from "./event";
import { Graph } from "./graph";
import type { CompileOptions, Kernel, Parameter } from "./kernel";
import type { Architecture } from "./nvrtc";
import { PinnedArray } from "./pinned";
import { Pool } from "./pool";
import type { Resource } from "./resource";
import { cudaError, cudart, driver, fixNumbering, visibleDevices } from "./runtime";
import { Stream } from "./stream";
import { vendor } from "./vendor";
import { isReady } from "./wait";

/** For each GPU, the peers that it has been given access to. That lasts as long as the process. */
const enabledPeers = new Map<number, Set<number>>();

/** The pairs whose peer access has been found not to work. They count as having none. */
export const brokenPeers = new Set<string>();
export const pairOf = (a: number, b: number): string => `${Math.min(a, b)} ${Math.max(a, b)}`;

/**
 * A GPU, with a stream of its own. It owns the arrays, streams, events and kernels made from it, and closing it
 * releases them. Several may stand for one GPU; they share CUDA's primary context with any other library.
 *
 * @example
 * using gpu = new Device(0);
 * const x = gpu.alloc("float32", 3).write(Float32Array.of(1, 2, 3));
 */
export class Device implements Disposable {
  /** The GPU's number among those that this process can see. */
  readonly ordinal: number;
  /** @internal */
  readonly resources = new Set<Resource>();
  /** @internal */
  readonly pool: Pool;
  /** @internal The graph that its work goes to, in place of the GPU. */
  capturing: Graph | undefined;
  /** @internal How many asynchronous calls are waiting for their peers before they use its streams. */
  unstartedCalls = 0;
  readonly #stream: Stream;
  #closed = false;

  /** How many GPUs this process can use. It is 0 without CUDA, a driver or a GPU; `new Device()` says which. */
  static count(): number {
    if (!libcudart.isInstalled()) return 0;
    fixNumbering();
    return readInt((out) => libcudart.raw.cudaGetDeviceCount(out) === 0 || out.fill(0));
  }

  /** Opens a GPU by CUDA's number. It throws `unavailable` without CUDA or any GPU, and `usage` past the last. */
  constructor(ordinal = 0) {
    checkOrdinal(ordinal);
    this.ordinal = ordinal;
    this.#stream = new Stream(this);
    this.pool = new Pool(ordinal);
  }

  /** Where this device's work goes, unless a call names another stream. */
  get stream(): Stream {
    if (this.#closed) this.#checkOpen();
    return this.#stream;
  }

  /** Once it is, giving work to it or to anything made from it throws `usage`. */
  get closed(): boolean {
    return this.#closed;
  }

  /** Whether it is NVIDIA's, through CUDA, or AMD's, through HIP. All of a process's GPUs have the same. */
  get vendor(): GpuVendor {
    return vendor.id;
  }

  /** The model, such as "NVIDIA H100 80GB HBM3". */
  get name(): string {
    const text = new Uint8Array(256);
    driver.cuDeviceGetName(text, text.length, driverHandleOf(this.ordinal));
    return textOf(text);
  }

  /** As nvidia-smi or rocminfo prints it, with a suffix for a partition of AMD's. Unlike `ordinal`, it is the same in every process. */
  get uuid(): string {
    return uuidOf(this.ordinal);
  }

  /** The domain, bus, device and function in hexadecimal, such as "0000:3B:00.0". */
  get pciBusId(): string {
    return busIdOf(this.ordinal);
  }

  /** The compute capability as one number: 90 for 9.0. AMD's gfx90a is 90 too, and gfx942 is 94. */
  get architecture(): number {
    return capabilityOf(this.ordinal);
  }

  /** @internal What its kernels are compiled for. */
  get target(): Architecture {
    return targetOf(this.ordinal);
  }

  /** @internal Whether our kernels can be compiled for it. */
  get canCompile(): boolean {
    return !orError(() => this.checkCanCompile());
  }

  /** @internal */
  checkCanCompile(): void {
    checkCanCompile(this.ordinal);
  }

  /** How many streaming multiprocessors or compute units it has, for sizing a grid. */
  get multiprocessors(): number {
    return attributeOf(this.ordinal, vendor.attributes.multiprocessors);
  }

  /** The GPU's memory in bytes, counting every process. What this thread keeps for its next arrays counts as free. */
  memory(): { free: number; total: number } {
    const [free, total] = [new BigUint64Array(1), new BigUint64Array(1)];
    this.activate();
    cudart.cudaMemGetInfo(free, total);
    return { free: Number(free[0]) + Pool.bytesOn(this.ordinal), total: Number(total[0]) };
  }

  /** An array of zeros in GPU memory. */
  alloc<D extends DType>(dtype: D, length: number, options?: NoOptions): DeviceArray<D> {
    checkNoOptions(options);
    const type = elementType(dtype);
    this.refuseInCapture("alloc()");
    const bytes = byteLengthOf(type, length);
    this.#checkOpen();
    const array = new DeviceArray(Allocation.pooled(this, bytes), type, length).fillBytes(0);
    array.allocation.isUsed = false;
    return array;
  }

  /**
   * An array over GPU memory that another library owns. Closing it waits for our work but frees nothing. The other
   * library's own work on it must have finished, or be on this device's stream.
   */
  wrap<D extends DType>(address: number | bigint, dtype: D, length: number, options?: NoOptions): DeviceArray<D> {
    checkNoOptions(options);
    const type = elementType(dtype);
    const start = typeof address === "bigint" ? Number(address) : address;
    if (start % type.bytes > 0) throw usageError(`${dtype} elements must start at a multiple of ${type.bytes} bytes.`);
    const array = new DeviceArray(Allocation.borrow(this, start, byteLengthOf(type, length)), type, length);
    array.order.useOn(this.stream);
    return array;
  }

  /**
   * Opens the memory that another process, or this one, gave out with `array.export()`. Closing it unmaps it. Uses in
   * different processes are not ordered with each other: share an event, or meet at a barrier.
   */
  importArray<D extends DType = DType>(exported: Uint8Array, options?: NoOptions): DeviceArray<D> {
    checkNoOptions(options);
    return DeviceArray.import(this, exported) as DeviceArray<D>;
  }

  /** An array of zeros in page-locked host memory. */
  allocPinned<D extends DType>(dtype: D, length: number, options?: NoOptions): PinnedArray<D> {
    checkNoOptions(options);
    return new PinnedArray(this, dtype, length);
  }

  /** Another stream, which may run beside the device's own. Neither waits for CUDA's default stream. */
  createStream(options?: NoOptions): Stream {
    checkNoOptions(options);
    return new Stream(this);
  }

  /** By default it keeps time, unless it is `exportable`. */
  createEvent(options?: EventOptions): Event {
    checkOptionNames(options, ["timing", "exportable"]);
    return Event.create(this, { ...options, timing: options?.timing ?? !options?.exportable });
  }

  /** Opens the event that another process, or this one, gave out with `event.export()`. */
  importEvent(exported: Uint8Array, options?: NoOptions): Event {
    checkNoOptions(options);
    return Event.import(this, exported);
  }

  /**
   * Records what `work` enqueues on this device's streams (kernels, copies and collectives) without running it.
   * Anything that waits for the GPU, or allocates, is refused meanwhile.
   *
   * @example using step = gpu.capture(() => { backward.launch(shape, x); comm.allReduce(x); });
   */
  capture(work: () => void, options?: NoOptions): Graph {
    checkNoOptions(options);
    return Graph.capture([this], work)[0]!;
  }

  /** @internal */
  refuseInCapture(what: string): void {
    if (this.capturing) throw usageError(`${what} cannot be part of a graph. Do it before or after capture().`);
  }

  /**
   * Compiles one kernel from CUDA C++ for this GPU, or finds it in the disk cache. `name` is as C++ would write it,
   * so templates work and `extern "C"` is not needed. A compile error is a `usage` error that holds the log.
   *
   * @example gpu.compile("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }", "twice", ["float32*"]);
   */
  compile(source: string, name: string, parameters: readonly Parameter[], options?: CompileOptions): Kernel {
    this.#checkOpen();
    const { Kernel } = require("./kernel") as typeof import("./kernel");
    return new Kernel(this, source, name, parameters, options);
  }

  /** Whether the hardware lets this GPU's kernels reach the other's memory. A GPU always reaches its own. */
  canAccessPeer(peer: Device): boolean {
    if (!(peer instanceof Device)) throw usageError(`Expected a Device, but got ${show(peer)}.`);
    return canAccess(this.ordinal, peer.ordinal);
  }

  /** Lets this GPU's kernels reach the other's memory, from now until the process ends. */
  enablePeerAccess(peer: Device): void {
    if (!this.canAccessPeer(peer)) {
      throw new BuncclError("unavailable", `${this} has no peer access to ${peer}. ${vendor.advice.peerAccess}.`);
    }
    this.enableAccessTo(peer.ordinal);
  }

  /** @internal The same by the GPU's number. */
  enableAccessTo(ordinal: number): void {
    if (this.reaches({ ordinal })) return;
    this.activate();
    const status = libcudart.raw.cudaDeviceEnablePeerAccess(ordinal, 0);
    if (status === CUDART.cudaErrorPeerAccessAlreadyEnabled) libcudart.raw.cudaGetLastError();
    else if (status !== 0) throw cudaError("cudaDeviceEnablePeerAccess", status);
    enabledPeers.set(this.ordinal, (enabledPeers.get(this.ordinal) ?? new Set<number>()).add(ordinal));
  }

  /** @internal CUDA then takes copies to that GPU through the host. */
  disablePeerAccess(peer: Device): void {
    if (!enabledPeers.get(this.ordinal)?.delete(peer.ordinal)) return;
    this.activate();
    cudart.cudaDeviceDisablePeerAccess(peer.ordinal);
  }

  /** @internal */
  reaches(peer: Pick<Device, "ordinal">): boolean {
    return peer.ordinal === this.ordinal || enabledPeers.get(this.ordinal)?.has(peer.ordinal) === true;
  }

  /** Makes this the calling thread's current GPU, for code that calls CUDA itself. bunccl's own calls do so anyway. */
  activate(): void {
    if (this.#closed) this.#checkOpen();
    // Never cached: any other library may have changed the current device.
    const status = libcudart.raw.cudaSetDevice(this.ordinal);
    if (status !== 0) throw cudaError("cudaSetDevice", status);
  }

  /** @internal */
  isDefaultStreamIdle(): boolean {
    this.activate();
    return isReady("cudaStreamQuery", libcudart.raw.cudaStreamQuery(0));
  }

  /** Blocks until the work on all of this device's streams has finished. */
  synchronize(options?: NoOptions): void {
    checkNoOptions(options);
    this.#checkOpen();
    for (const resource of this.resources) if (resource instanceof Stream) resource.synchronize();
  }

  /** Waits for its work, and releases everything made from it. Closing twice is harmless. */
  close(): void {
    this.refuseInCapture("close()");
    if (isPutOff(() => this.close())) return;
    using stack = new DisposableStack();
    stack.defer(() => {
      this.#closed = true;
    });
    // The stack unwinds in reverse. Streams go last, because the rest wait on them.
    const [streams, others] = [true, false].map((is) => [...this.resources].filter((r) => r instanceof Stream === is));
    for (const resource of [...streams!, this.pool, ...others!]) stack.use(resource);
    // Its events go with the rest, and an asynchronous wait takes a closed one as done.
    for (const stream of streams as Stream[]) stream.drain();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** As errors call it, such as "GPU 0". */
  toString(): string {
    return `GPU ${this.ordinal}`;
  }

  #checkOpen(): void {
    if (this.#closed) throw usageError(`This Device (${this}) was used after it was closed.`);
  }
}

// These touch no GPU: they make no context.

export function checkOrdinal(ordinal: number, purpose = ""): void {
  if (!Number.isInteger(ordinal) || ordinal < 0) throw usageError(`${show(ordinal)} is not a GPU's number.`);
  fixNumbering();
  const count = readInt(cudart.cudaGetDeviceCount);
  if (ordinal < count) return;
  const limits = visibleDevices().map(([name, list]) => `${name} is ${show(list)}`);
  const reason = limits.length === 0 ? "" : ` (${limits.join(", ")})`;
  throw usageError(`There is no GPU ${ordinal}${purpose}: this process sees ${count}, numbered from 0${reason}.`);
}

function driverHandleOf(ordinal: number): number {
  return readInt((out) => driver.cuDeviceGet(out, ordinal));
}

function attributeOf(ordinal: number, attribute: number): number {
  return readInt((out) => cudart.cudaDeviceGetAttribute(out, attribute, ordinal));
}

/** Throws `unavailable`, with the reason, unless kernels can be compiled for this GPU. */
export function checkCanCompile(ordinal: number): void {
  (require("./nvrtc") as typeof import("./nvrtc")).checkArchitecture(targetOf(ordinal));
}

const targetOf = (ordinal: number): Architecture => vendor.architectureOf(ordinal, capabilityOf(ordinal));

function capabilityOf(ordinal: number): number {
  const { major, minor } = vendor.attributes;
  return 10 * attributeOf(ordinal, major) + attributeOf(ordinal, minor);
}

export function uuidOf(ordinal: number): string {
  const bytes = new Uint8Array(16);
  driver.cuDeviceGetUuid_v2(bytes, driverHandleOf(ordinal));
  return vendor.formatUuid(bytes, () => busIdOf(ordinal).toLowerCase());
}

function busIdOf(ordinal: number): string {
  const text = new Uint8Array(32);
  cudart.cudaDeviceGetPCIBusId(text, text.length, ordinal);
  return textOf(text);
}

export function canAccess(ordinal: number, peer: number): boolean {
  if (peer === ordinal) return true;
  return (
    !brokenPeers.has(pairOf(ordinal, peer)) &&
    readInt((out) => cudart.cudaDeviceCanAccessPeer(out, ordinal, peer)) !== 0
  );
}
