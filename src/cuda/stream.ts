import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { checkNoOptions, type NoOptions } from "../core/arguments";
import { show, usageError } from "../core/error";
import { progress, type Steps } from "../core/operation";
import type { Device } from "./device";
import { Event } from "./event";
import type { Graph } from "./graph";
import { dependentStreams, freeSafely, isStuck, openStreams, waitOrMarkStuck } from "./release";
import { Resource } from "./resource";
import { cudart } from "./runtime";
import { block, isConfirmed, isReady, poll, type StreamWatchdog, unreported, untilReady } from "./wait";

/** Up to twice this much work may be outstanding on a stream that waits for peers. CUDA's own queue holds about 1,000. */
const BATCH = 128;

/** A queue of GPU work, which runs in order. Get one from `device.stream` or `device.createStream()`. */
export class Stream extends Resource {
  /** @internal Those that watch over work on this stream, or work that it waits for. */
  readonly watchdogs = new Set<StreamWatchdog>();
  /** @internal The graph that its work goes to, in place of the GPU. */
  capture: Graph | undefined;
  /** @internal The collectives that will be enqueued here. Closing waits for them. */
  readonly collectives = new Set<Unstarted>();
  /** @internal While it is set, this must have returned before anything more is enqueued. */
  beforeMore: (() => void) | undefined;
  readonly #handle: number;
  /** Events that mark a position in this stream, and are not in use. */
  readonly #markers: Event[] = [];
  /** The work admitted since the last batch ended, and a wait for that batch. */
  #admitted = 0;
  #lastBatch: Steps | undefined;
  /** Its work is over, and its parts are being freed. That waits for other streams, so pending calls may start meanwhile. */
  #isClosing = false;

  /** @internal */
  constructor(device: Device) {
    device.activate();
    const handle = readAddress((out) => cudart.cudaStreamCreateWithFlags(out, CUDART.cudaStreamNonBlocking));
    super(device, "Stream");
    this.#handle = handle;
    openStreams.add(handle);
  }

  /** The `cudaStream_t`. */
  get unsafeHandle(): number {
    this.checkOpen();
    return this.#handle;
  }

  /** Whether everything enqueued so far has finished. */
  get idle(): boolean {
    this.device.refuseInCapture("Waiting for a stream");
    return isConfirmed(this.watchdogs) && this.hasRunDry;
  }

  /** Blocks until everything enqueued so far has finished. It throws if a collective on this stream failed. */
  synchronize(options?: NoOptions): void {
    checkNoOptions(options);
    block(untilReady(() => this.idle, this.watchdogs));
    // Nothing here waits for a peer now, so a long kernel of the caller's own has no deadline to meet.
    this.watchdogs.clear();
  }

  /** The same as `synchronize`, with the event loop running. */
  async finished(options?: NoOptions): Promise<void> {
    checkNoOptions(options);
    await poll(this.passed(), this.watchdogs);
  }

  /** Makes later work on this stream wait for an event, or for everything now on another stream. */
  waitFor(what: Event | Stream, options?: NoOptions): void {
    checkNoOptions(options);
    if (!(what instanceof Event || what instanceof Stream)) {
      throw usageError(`waitFor takes an Event or a Stream, but got ${show(what)}.`);
    }
    if (what instanceof Stream && what.#isClosing && !what.closed) return;
    const event = what instanceof Stream ? what.#mark() : what;
    try {
      if (this.capture && event.capture !== this.capture) {
        throw usageError("Work in a graph cannot wait for work outside it. Wait before capture() or before launch().");
      }
      this.device.activate();
      cudart.cudaStreamWaitEvent(this.unsafeHandle, event.unsafeHandle, 0);
    } finally {
      if (what instanceof Stream) what.#markers.push(event);
    }
    event.capture?.adopt(this);
    for (const watchdog of event.watchdogs) this.addWatchdog(watchdog);
  }

  /** @internal */
  addWatchdog(watchdog: StreamWatchdog): void {
    if (this.watchdogs.has(watchdog)) return;
    this.checkOpen();
    this.watchdogs.add(watchdog);
    dependentStreams.set(this.#handle, () => this.drain());
  }

  /**
   * @internal Returns the handle, for enqueuing one piece of work. CUDA would block on a full queue where no deadline
   * reaches, so a host that is far ahead waits here instead. Set the current device afterwards.
   */
  admit(pieces = 1): number {
    this.beforeMore?.();
    if (this.watchdogs.size > 0 && !this.device.capturing) this.#admitted += pieces;
    if (this.#admitted >= BATCH) this.#endBatch();
    if (this.isReleased) this.checkOpen();
    return this.#handle;
  }

  /** @internal Marks this point of the stream now, and returns a wait for it. */
  passed(): Steps {
    this.device.refuseInCapture("Waiting for a stream");
    return this.#untilDone(this.#mark());
  }

  /** @internal Enqueues a copy between any two kinds of memory. */
  copy(to: number, from: number, bytes: number): void {
    if (bytes === 0) return;
    const handle = this.admit();
    this.device.activate();
    cudart.cudaMemcpyAsync(to, from, bytes, CUDART.cudaMemcpyDefault, handle);
  }

  /** @internal Whether a failure that is already known has cut its work short, and that work has run out. */
  outlastFailure(): boolean {
    if (!this.watchdogs.values().some(({ closed, failure }) => !closed && failure)) return false;
    this.drain();
    return this.hasRunDry;
  }

  /** @internal Waits before something that the work uses is freed. A failure is for a wait or a call to report. */
  drain(): void {
    if (this.closed || this.device.capturing || isStuck(this.#handle)) return;
    unreported.drains++;
    try {
      this.synchronize();
    } catch {
      waitOrMarkStuck(this.#handle);
    } finally {
      unreported.drains--;
    }
  }

  protected release(): void {
    for (const collective of this.collectives) collective.wait();
    this.drain();
    this.#isClosing = true;
    dependentStreams.delete(this.#handle);
    openStreams.delete(this.#handle);
    for (const marker of this.#markers) marker.close();
    freeSafely("cudaStreamDestroy", () => libcudart.raw.cudaStreamDestroy(this.#handle));
  }

  /** @internal */
  get hasRunDry(): boolean {
    return isReady("cudaStreamQuery", libcudart.raw.cudaStreamQuery(this.unsafeHandle));
  }

  #endBatch(): void {
    const earlier = this.#lastBatch;
    this.#admitted = 0;
    this.#lastBatch = this.passed();
    if (earlier && !this.outlastFailure()) block(earlier);
  }

  #mark(): Event {
    this.checkOpen();
    return (this.#markers.pop() ?? Event.create(this.device, {})).record(this);
  }

  *#untilDone(marker: Event): Steps {
    try {
      // Closing has waited for the work.
      yield* untilReady(() => marker.closed || this.closed || marker.done, this.watchdogs);
      progress.count++;
    } finally {
      this.#markers.push(marker);
    }
  }
}

/** The stream that a call on `device` runs on, given its `stream` option. In a capture, it joins the graph. */
export function streamOn(device: Device, option: Stream = device.stream): Stream {
  if (!(option instanceof Stream)) throw usageError(`stream must be a Stream, but got ${show(option)}.`);
  if (option.isReleased) option.checkOpen();
  if (option.device !== device) throw usageError("The stream belongs to another Device. Use device.createStream().");
  if (device.capturing && !option.capture) device.capturing.fork(option);
  return option;
}

/** Makes later work on each stream wait for the work now on all of them. */
export function meet([first, ...rest]: readonly Stream[]): void {
  for (const stream of rest) first!.waitFor(stream);
  for (const stream of rest) stream.waitFor(first!);
}

/** An asynchronous call that is not on a stream yet, because it waits for its peers. */
export interface Unstarted {
  /** Blocks until it is on its stream, or has failed. */
  wait(): void;
}

/** Remembers which stream last used some memory, so that a use on another stream comes after it. */
export class UseOrder {
  /** The last collective that will use the memory. Every other use waits for it. */
  collective: Unstarted | undefined;
  /** Transfers that will. Only freeing waits for them, because a peer's side may depend on this rank's next work. */
  readonly transfers = new Set<Unstarted>();
  readonly #owner: Resource;
  #last: Stream | undefined;

  constructor(owner: Resource) {
    this.#owner = owner;
  }

  /** The stream of the last use that has been asked for. */
  lastStream(): Stream | undefined {
    this.collective?.wait();
    return this.#last?.closed ? undefined : this.#last;
  }

  /** Call before enqueuing work that uses the memory. */
  useOn(stream: Stream): void {
    this.collective?.wait();
    if (stream !== this.#last || stream.capture) this.startOn(stream);
  }

  /** The same, for a communicator's call, which has waited its turn. */
  startOn(stream: Stream): void {
    if (stream.capture) {
      stream.capture.use(this.#owner, stream, this.useOn.bind(this));
    } else if (stream !== this.#last) {
      if (this.#last?.closed === false) stream.waitFor(this.#last);
      this.#last = stream;
    }
  }

  /**
   * Puts `stream` after the last use, without taking its place. A transfer starts whenever its peer comes, which may be
   * while a collective on another part of the memory is between its ordering and its launch.
   */
  precede(stream: Stream): void {
    if (this.#last?.closed === false) stream.waitFor(this.#last);
  }

  /** Waits for every use, before the memory is freed. */
  drain(): void {
    for (const transfer of this.transfers) transfer.wait();
    this.lastStream()?.drain();
  }
}

/** The streams that something has put work on, and must wait for before it goes. */
export class UsedStreams {
  readonly #streams = new Set<Stream>();

  #last: Stream | undefined;

  add(stream: Stream): void {
    if (stream === this.#last) return;
    this.#last = stream;
    if (this.#streams.has(stream)) return;
    for (const used of this.#streams) if (used.closed) this.#streams.delete(used);
    this.#streams.add(stream);
  }

  drain(): void {
    for (const stream of this.#streams) stream.drain();
  }
}
