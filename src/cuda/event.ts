import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { show, usageError } from "../core/error";
import type { Device } from "./device";
import { Resource } from "./resource";
import { checkRelease, cudart } from "./runtime";
import { type Stream, streamOn } from "./stream";
import { isReady, type Supervisor, waitUntilReady } from "./wait";

/** A point in a stream, to wait for or to time. Get one from `device.createEvent()`. */
export class Event extends Resource {
  readonly #handle: number;
  readonly #timing: boolean;
  #stream: Stream | undefined;

  /** @internal */
  constructor(device: Device, timing: boolean) {
    device.activate();
    const flags = timing ? 0 : CUDART.cudaEventDisableTiming;
    const handle = readAddress((out) => cudart.cudaEventCreateWithFlags(out, flags));
    super(device, "Event");
    this.#handle = handle;
    this.#timing = timing;
  }

  /** The `cudaEvent_t`. */
  get unsafeHandle(): number {
    this.checkOpen();
    return this.#handle;
  }

  /** @internal */
  get supervisors(): Set<Supervisor> {
    return this.#stream?.supervisors ?? new Set();
  }

  /** Whether the work before the last `record` has finished. */
  get done(): boolean {
    return isReady("cudaEventQuery", libcudart.raw.cudaEventQuery(this.unsafeHandle));
  }

  /** Places the event after everything now on the stream, which by default is the device's. */
  record(stream?: Stream): this {
    const handle = this.unsafeHandle;
    this.#stream = streamOn(this.device, stream);
    this.device.activate();
    cudart.cudaEventRecord(handle, this.#stream.unsafeHandle);
    return this;
  }

  /** Blocks until the event is `done`. */
  synchronize(): void {
    const handle = this.unsafeHandle;
    waitUntilReady("cudaEventQuery", () => libcudart.raw.cudaEventQuery(handle), this.supervisors);
  }

  /** The milliseconds from an earlier event to this one. It waits for both. */
  since(start: Event): number {
    for (const event of [start, this]) {
      if (!(event instanceof Event)) throw usageError(`since takes an Event, but got ${show(event)}.`);
      if (!event.#timing || !event.#stream) throw usageError("Both events must keep time, and have been recorded.");
      event.synchronize();
    }
    const milliseconds = new Float32Array(1);
    cudart.cudaEventElapsedTime(milliseconds, start.#handle, this.#handle);
    return milliseconds[0]!;
  }

  protected release(): void {
    checkRelease("cudaEventDestroy", libcudart.raw.cudaEventDestroy(this.#handle));
  }
}
