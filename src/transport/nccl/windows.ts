// GPU arrays that all ranks have registered with NCCL, whose symmetric kernels then work on them in place.
import { readAddress, stableAddressOf } from "../../../ffi/struct";
import type { Call } from "../../core/call";
import type { ElementType } from "../../core/element";
import { BuncclError } from "../../core/error";
import type { Steps } from "../../core/operation";
import { formatBytes, roundUp } from "../../core/size";
import { DeviceArray, freeSafely } from "../../cuda/internal";
import type { NcclHandle } from "../../nccl/handle";
import { libnccl, NCCL, ncclVersion } from "../../nccl/status";
import { matched } from "../matched";
import type { GpuRoute } from "../select-gpu";
import type { GpuAllocator, RankBuffers, RankContext, Transport } from "../transport";
import { needsOwnArithmetic, oneCallFor } from "./collectives";
import { NcclRankTransport, openHandle } from "./rank";

/** 2.27 never reuses a window's addresses. From 2.28 to before this, its kernels do not wait for the one before them. */
const WINDOWS_VERSION = 23007;

interface Window {
  /** The same on all ranks, and not 0. */
  readonly id: number;
  readonly address: number;
  /** Where NCCL puts its `ncclWindow_t`. */
  readonly slot: BigUint64Array;
}

/** NCCL has symmetric kernels only among the GPUs of one machine. */
export function* openWindows(context: RankContext, route: GpuRoute): Steps<GpuAllocator | undefined> {
  const { size, spansMachines } = context.control.members;
  if (size === 1 || spansMachines || ncclVersion().code < WINDOWS_VERSION || !libnccl.has("ncclCommWindowRegister"))
    return undefined;
  return new Windows(context, route, yield* openHandle(context, route));
}

/**
 * NCCL takes it on trust that every rank passes the same place in the same window, and would write past a peer's buffer if
 * not. So the windows belong to a communicator of their own, which gets only the calls where that has been seen to hold.
 */
class Windows implements GpuAllocator {
  readonly transport: Transport;
  readonly #context: RankContext;
  readonly #handle: NcclHandle;
  /** By their allocations. */
  readonly #windows = new Map<object, Window>();
  #made = 0;
  #closed: [allocation: object, address: number][] | undefined;

  constructor(context: RankContext, route: GpuRoute, handle: NcclHandle) {
    const inner = new NcclRankTransport(context, route, handle, true);
    this.transport = matched(context.control, inner, route.areThreads ? context.gpu : undefined);
    this.#context = context;
    this.#handle = handle;
  }

  *alloc(type: ElementType, length: number): Steps<DeviceArray> {
    const { control, gpu } = this.#context;
    const bytes = roundUp(Math.max(1, length * type.bytes), NCCL.NCCL_WIN_REQUIRED_ALIGNMENT);
    using _keepWindows = this.#keepWindows();
    using unlessRegistered = new DisposableStack();
    let array!: DeviceArray;
    const held = yield* control.allGatherResults(() => {
      gpu.device.activate();
      const address = readAddress((out) => libnccl.raw.ncclMemAlloc(out, bytes) === 0 || out.fill(0n));
      if (address === 0)
        throw new BuncclError(
          "unavailable",
          `NCCL cannot allocate ${formatBytes(bytes)}; ${gpu.device} has ${formatBytes(gpu.device.memory().free)} free.`,
        );
      array = unlessRegistered.use(
        DeviceArray.lent(gpu.device, address, type, length, () => this.#release(array.allocation, address)),
      );
      // Registering waits for the whole GPU, with no deadline.
      gpu.drain();
      return [...this.#windows.values()].map(({ id }) => id).join();
    });
    // NCCL gives a new window the same place on all ranks only if they have the same windows.
    if (new Set(held).size === 1) this.#register(array, bytes);
    unlessRegistered.move();
    return array.fillBytes(0);
  }

  #register(array: DeviceArray, bytes: number): void {
    const window = {
      id: ++this.#made,
      address: array.address,
      slot: new BigUint64Array(new ArrayBuffer(8)),
    };
    this.#windows.set(array.allocation, window);
    const handle = this.#handle;
    handle.isConnected = false;
    handle.call(
      "ncclCommWindowRegister",
      handle.comm,
      window.address,
      bytes,
      stableAddressOf(window.slot),
      NCCL.NCCL_WIN_COLL_SYMMETRIC,
      0,
    );
  }

  suits(call: Call): boolean {
    return oneCallFor(call) !== undefined && !needsOwnArithmetic(call, this.#context.accumulate);
  }

  /** A rank with other arrays knows the answer, and does not wait for it. */
  *agree({ input, output, inputAddress, outputAddress }: RankBuffers): Steps<boolean> {
    const { ring } = this.#context.control;
    const own = [...this.#placeOf(input, inputAddress), ...this.#placeOf(output, outputAddress)];
    while (!ring.hasRoom()) yield;
    for (const [i, number] of own.entries()) ring.setInline(i, number);
    ring.post();
    if (own[0] === 0 || own[2] === 0) return false;
    while (!ring.arrived()) yield;
    for (let rank = 0; rank < ring.size; rank++)
      if (own.some((number, i) => ring.inline(rank, i) !== number)) return false;
    return true;
  }

  /** The arrays that are still open stay so, as plain memory. */
  close(): void {
    this.#handle.drain();
    for (const allocation of this.#windows.keys()) this.#deregister(allocation);
    this.transport.close();
  }

  #placeOf(array: unknown, address: number): [id: number, offset: number] {
    const window = this.#windows.get((array as DeviceArray | undefined)?.allocation as object);
    return window ? [window.id, address - window.address] : [0, 0];
  }

  #release(allocation: object, address: number): void {
    freeSafely("ncclMemFree", () => {
      if (this.#closed) {
        this.#closed.push([allocation, address]);
        return 0;
      }
      this.#deregister(allocation);
      return libnccl.raw.ncclMemFree(address);
    });
  }

  /** Puts off the release of arrays, which a wait may bring about, while ranks compare their windows. */
  #keepWindows(): Disposable {
    const closed: [object, number][] = [];
    this.#closed = closed;
    return {
      [Symbol.dispose]: () => {
        this.#closed = undefined;
        for (const [allocation, address] of closed) this.#release(allocation, address);
      },
    };
  }

  #deregister(allocation: object): void {
    const [handle, window] = [this.#handle, this.#windows.get(allocation)?.slot[0]];
    this.#windows.delete(allocation);
    if (window && handle.isAlive) libnccl.raw.ncclCommWindowDeregister(handle.comm, Number(window));
  }
}
