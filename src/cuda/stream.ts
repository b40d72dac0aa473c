import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { show, usageError } from "../core/error";
import type { Device } from "./device";
import { Event } from "./event";
import { freeSafely, isStuck, waitOrMarkStuck } from "./release";
import { Resource } from "./resource";
import { cudart } from "./runtime";
import { isReady, type Supervisor, waitUntilReady } from "./wait";

/** A queue of GPU work, which runs in order. Get one from `device.stream` or `device.createStream()`. */
export class Stream extends Resource {
  /** @internal Those that watch over work on this stream, or work that it waits for. */
  readonly supervisors = new Set<Supervisor>();
  readonly #handle: number;
  /** Marks this stream's position for others to wait on. */
  #marker: Event | undefined;

  /** @internal */
  constructor(device: Device) {
    device.activate();
    const handle = readAddress((out) => cudart.cudaStreamCreateWithFlags(out, CUDART.cudaStreamNonBlocking));
    super(device, "Stream");
    this.#handle = handle;
  }

  /** The `cudaStream_t`. */
  get unsafeHandle(): number {
    this.checkOpen();
    return this.#handle;
  }

  /** Whether everything enqueued so far has finished. */
  get idle(): boolean {
    return isReady("cudaStreamQuery", libcudart.raw.cudaStreamQuery(this.unsafeHandle));
  }

  /** Blocks until everything enqueued so far has finished. It throws if a collective on this stream failed. */
  synchronize(): void {
    const handle = this.unsafeHandle;
    waitUntilReady("cudaStreamQuery", () => libcudart.raw.cudaStreamQuery(handle), this.supervisors);
  }

  /** Makes later work on this stream wait for an event, or for everything now on another stream. */
  waitFor(what: Event | Stream): void {
    if (!(what instanceof Event || what instanceof Stream)) {
      throw usageError(`waitFor takes an Event or a Stream, but got ${show(what)}.`);
    }
    const event = what instanceof Stream ? what.#mark() : what;
    this.device.activate();
    cudart.cudaStreamWaitEvent(this.unsafeHandle, event.unsafeHandle, 0);
    for (const supervisor of event.supervisors) this.supervisors.add(supervisor);
  }

  /** @internal Waits before something that the work uses is freed. A failure is for a wait or a call to report. */
  drain(): void {
    if (this.closed || isStuck(this.#handle)) return;
    try {
      this.synchronize();
    } catch {
      waitOrMarkStuck(this.#handle);
    }
  }

  protected release(): void {
    this.drain();
    this.#marker?.close();
    freeSafely("cudaStreamDestroy", () => libcudart.raw.cudaStreamDestroy(this.#handle));
  }

  #mark(): Event {
    this.checkOpen();
    this.#marker ??= new Event(this.device, false);
    return this.#marker.record(this);
  }
}

/** The stream that a call on `device` runs on, given its `stream` option. */
export function streamOn(device: Device, option: Stream = device.stream): Stream {
  if (!(option instanceof Stream)) throw usageError(`stream must be a Stream, but got ${show(option)}.`);
  option.checkOpen();
  if (option.device !== device) throw usageError("The stream belongs to another Device. Use device.createStream().");
  return option;
}

/** Remembers which stream last used some memory, so that a use on another stream comes after it. */
export class UseOrder {
  #last: Stream | undefined;

  get last(): Stream | undefined {
    return this.#last?.closed ? undefined : this.#last;
  }

  useOn(stream: Stream): void {
    if (stream === this.#last) return;
    if (this.last) stream.waitFor(this.last);
    this.#last = stream;
  }
}
