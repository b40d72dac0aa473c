// CUDA takes ordinary memory through a pinned buffer on one thread, which is several times slower than the bus.
import type { Library } from "bun:ffi";
import { availableParallelism } from "node:os";
import { CUDA } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { LIBC_ROOM, libc } from "../../ffi/libc";
import { stableAddressOf } from "../../ffi/struct";
import { MiB } from "../core/size";
import { compileC } from "../host/compile-c";
import { cpuMask, cpusIn } from "../host/cpus";
import { mapPrivate, unmap } from "../host/memory";
import type { Device } from "./device";
import { Event } from "./event";
import { pin } from "./pinned";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./pipeline.c" with { type: "text" };
import { canFreeAtOnce, freeSafely } from "./release";
import { Resource } from "./resource";
import { cudaError, driver } from "./runtime";
import type { Stream } from "./stream";

const MOST_LANES = 8;
const PIECE_BYTES = MiB;
/** A thread is worth starting for this much. */
const LANE_BYTES = 2 * MiB;
/** Making a pipeline costs about what it saves on this much, so a device gets one once it has copied that. */
const DUE_BYTES = 256 * MiB;

/** Compiled C reads an "i32" as 0 if JavaScript holds that number as a double. */
const SYMBOLS = {
  copy: { args: ["i64", "i64", "i64", "bool", "i64", "i64", "i64", "ptr", "i64", "i64"], returns: "i32" },
} as const;

let compiled: Library<typeof SYMBOLS> | undefined;

/** For each device, its pipeline, or the bytes that it has copied without one. */
const pipelines = new WeakMap<Device, Pipeline | number>();

/**
 * Copies between ordinary memory and a GPU on a stream that is idle, or returns false if CUDA's own copy is as good.
 * It is one native call, which joins its threads. So no listener, collector or end of a Worker can come in between.
 */
export function copyInPieces(stream: Stream, gpu: number, host: number, bytes: number, writes: boolean): boolean {
  const { device } = stream;
  device.activate();
  if (isPinned(host)) return false;
  let pipeline = pipelines.get(device) ?? 0;
  if (typeof pipeline === "number") {
    pipeline += bytes;
    // CUDA may wait for running work when it pins memory, and that work may be waiting for a peer.
    if (pipeline >= DUE_BYTES && canFreeAtOnce()) pipeline = Pipeline.open(device) ?? 0;
    pipelines.set(device, pipeline);
  }
  if (typeof pipeline === "number") return false;
  pipeline.copy(stream, gpu, host, bytes, writes);
  return true;
}

function isPinned(address: number): boolean {
  // The call for one attribute fails on ordinary memory, which compute-sanitizer would report.
  const type = new Uint32Array(1);
  const outs = BigUint64Array.of(BigInt(stableAddressOf(type)));
  driver.cuPointerGetAttributes(1, Int32Array.of(CUDA.CU_POINTER_ATTRIBUTE_MEMORY_TYPE), outs, address);
  return type[0] !== 0;
}

function compile(): Library<typeof SYMBOLS> {
  const threads = ["pthread_create", "pthread_join", "pthread_mutex_lock", "pthread_mutex_unlock"] as const;
  const copies = ["cudaSetDevice", "cudaMemcpyAsync", "cudaEventRecord", "cudaEventSynchronize"] as const;
  const macros = [
    ...threads.map((name) => [name, libc.addressOf(name)] as const),
    ...copies.map((name) => [name, libcudart.addressOf(name)] as const),
    ["MEMCPY", libc.addressOf("memcpy")],
    ["MUTEX_BYTES", LIBC_ROOM.pthread_mutex_t],
    ["MOST_LANES", MOST_LANES],
    ["cudaMemcpyDefault", CUDART.cudaMemcpyDefault],
  ] as const;
  return compileC(source, SYMBOLS, macros);
}

/** Two pinned slots for each thread, and an event for each slot. The collector never unmaps them while CUDA has them. */
class Pipeline extends Resource {
  readonly #slots: number;
  readonly #events: BigUint64Array;

  /** On one core CUDA's own copy is as fast, and it still works where memory cannot be pinned, or code compiled. */
  static open(device: Device): Pipeline | undefined {
    const lanes = Math.min(cpusIn(cpuMask()).length, availableParallelism(), MOST_LANES);
    if (lanes < 2) return undefined;
    try {
      compiled ??= compile();
      using unlessOpened = new DisposableStack();
      const events = Array.from({ length: 2 * lanes }, () => unlessOpened.use(Event.create(device, {})));
      const bytes = events.length * PIECE_BYTES;
      const slots = unlessOpened.adopt(mapPrivate(bytes), (address) => unmap(address, bytes));
      pin(slots, bytes);
      unlessOpened.move();
      return new Pipeline(device, slots, events);
    } catch {
      return undefined;
    }
  }

  private constructor(device: Device, slots: number, events: readonly Event[]) {
    super(device, "Pipeline");
    this.#slots = slots;
    this.#events = BigUint64Array.from(events, (event) => BigInt(event.unsafeHandle));
  }

  copy(stream: Stream, gpu: number, host: number, bytes: number, writes: boolean): void {
    const lanes = Math.min(this.#events.length / 2, Math.ceil(bytes / LANE_BYTES));
    const place = [this.device.ordinal, stream.unsafeHandle, this.#slots, this.#events] as const;
    const status = compiled!.symbols.copy(gpu, host, bytes, writes, ...place, PIECE_BYTES, lanes);
    if (status === 0) return;
    const error = cudaError("cudaMemcpyAsync", status);
    // The next copy must find the slots free.
    stream.drain();
    throw error;
  }

  protected release(): void {
    freeSafely("cudaHostUnregister", () => {
      const status = libcudart.raw.cudaHostUnregister(this.#slots);
      if (status === 0) unmap(this.#slots, this.#events.length * PIECE_BYTES);
      return status;
    });
  }
}
