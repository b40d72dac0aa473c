import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { checkNoOptions, type NoOptions } from "../core/arguments";
import { show, usageError } from "../core/error";
import type { Device } from "./device";
import type { Graph } from "./graph";
import { Export } from "./ipc/export";
import { Import } from "./ipc/import";
import { readToken, writeToken } from "./ipc/token";
import { openScopes } from "./release";
import { Resource } from "./resource";
import { checkRelease, cudart } from "./runtime";
import { type Stream, streamOn } from "./stream";
import { block, isConfirmed, isReady, type StreamWatchdog, untilReady } from "./wait";

/** For `device.createEvent()`. Asking for both throws `usage`. */
export interface EventOptions {
  /** An event that does not keep time is cheaper to record. */
  readonly timing?: boolean;
  /** Whether other processes can open it. Such an event keeps no time. */
  readonly exportable?: boolean;
}

/** A point in a stream, to wait for or to time. Get one from `device.createEvent()`. */
export class Event extends Resource {
  readonly #handle: number;
  readonly #options: EventOptions;
  readonly #import: Import | undefined;
  #export: Export | undefined;
  #stream: Stream | undefined;
  #recordedIn: Graph | undefined;

  /** @internal */
  static create(device: Device, options: EventOptions): Event {
    const { timing, exportable } = options;
    if (timing && exportable) throw usageError("An exportable event cannot keep time.");
    device.activate();
    const flags = (timing ? 0 : CUDART.cudaEventDisableTiming) | (exportable ? CUDART.cudaEventInterprocess : 0);
    const handle = readAddress((out) => cudart.cudaEventCreateWithFlags(out, flags));
    return new Event(device, handle, options);
  }

  /** @internal */
  static import(device: Device, token: Uint8Array): Event {
    const opened = Import.open(device, "event", readToken("event", token).reference);
    return new Event(device, opened.value, {}, opened);
  }

  private constructor(device: Device, handle: number, options: EventOptions, opened?: Import) {
    super(device, "Event");
    this.#handle = handle;
    this.#options = options;
    this.#import = opened;
  }

  /** The `cudaEvent_t`. */
  get unsafeHandle(): number {
    this.checkOpen();
    return this.#handle;
  }

  /** @internal */
  get watchdogs(): Set<StreamWatchdog> {
    return this.#stream?.watchdogs ?? new Set();
  }

  /** @internal The graph being captured that holds its last `record`. */
  get capture(): Graph | undefined {
    return this.#recordedIn && openScopes.has(this.#recordedIn) ? this.#recordedIn : undefined;
  }

  /** Whether the work before the last `record` has finished. */
  get done(): boolean {
    if (this.#recordedIn) throw usageError("An event that was recorded in a graph only orders the work in that graph.");
    return isConfirmed(this.watchdogs) && isReady("cudaEventQuery", libcudart.raw.cudaEventQuery(this.unsafeHandle));
  }

  /** Places the event after everything now on the stream, which by default is the device's. */
  record(stream?: Stream, options?: NoOptions): this {
    checkNoOptions(options);
    const handle = this.unsafeHandle;
    this.#stream = streamOn(this.device, stream);
    this.#recordedIn = this.#stream.capture;
    this.#stream.beforeMore?.();
    this.device.activate();
    cudart.cudaEventRecord(handle, this.#stream.unsafeHandle);
    return this;
  }

  /** Blocks until the event is `done`. */
  synchronize(options?: NoOptions): void {
    checkNoOptions(options);
    block(untilReady(() => this.done, this.watchdogs));
  }

  /** The milliseconds from an earlier event to this one. It waits for both. */
  since(start: Event): number {
    for (const event of [start, this]) {
      if (!(event instanceof Event)) throw usageError(`since takes an Event, but got ${show(event)}.`);
      if (!event.#options.timing || !event.#stream)
        throw usageError("Both events must keep time, and have been recorded.");
      if (event.device.ordinal !== this.device.ordinal) throw usageError("Both events must be on one GPU.");
      event.synchronize();
    }
    const milliseconds = new Float32Array(1);
    cudart.cudaEventElapsedTime(milliseconds, start.#handle, this.#handle);
    return milliseconds[0]!;
  }

  /** Bytes from which any of this user's processes on this machine can open the event, with `device.importEvent()`. */
  export(): Uint8Array {
    this.checkOpen();
    if (this.#import) return writeToken("event", this.#import.reference);
    if (!this.#options.exportable)
      throw usageError("Only an event from createEvent({ exportable: true }) can be exported.");
    this.#export ??= Export.ofEvent(this.device, this.#handle);
    return writeToken("event", this.#export.reference);
  }

  protected release(): void {
    const destroy = (): void => checkRelease("cudaEventDestroy", libcudart.raw.cudaEventDestroy(this.#handle));
    if (this.#import) this.#import.release();
    else if (this.#export) this.#export.retire(destroy);
    else destroy();
  }
}
