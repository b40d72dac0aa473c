import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress } from "../../ffi/struct";
import { checkOptionNames, runSynchronously } from "../core/arguments";
import { usageError } from "../core/error";
import type { StreamOption } from "./array";
import type { Device } from "./device";
import { freePostponed, openScopes } from "./release";
import { Resource } from "./resource";
import { checkRelease, cudart } from "./runtime";
import { type Stream, streamOn } from "./stream";
import { block, isConfirmed, untilReady } from "./wait";

/** Something that a graph's work needs. */
interface Dependency {
  checkOpen(): void;
}

const STREAM_OPTION = ["stream"];

/**
 * GPU work that was recorded once, and is enqueued again with one call. Get one from `device.capture()`.
 *
 * It runs on the same arrays with the same scalars every time. Collectives in it stay collective: every rank
 * launches its graph at the same point of its calls.
 */
export class Graph extends Resource {
  readonly #origin: Stream;
  readonly #forks = new Set<Stream>();
  /** Each dependency, with what to do for it before a launch. */
  readonly #dependencies = new Map<Dependency, (stream: Stream) => void>();
  /** While capturing, the stream that last used each piece of memory. */
  readonly #lastUses = new Map<object, Stream>();
  #handle = 0;

  /**
   * @internal Records what `work` enqueues. There is a graph for each device or, unless they `areApart`, one for all,
   * which starts on the first one's stream.
   */
  static capture(devices: readonly Device[], work: () => void, areApart = true): Graph[] {
    const deviceLists = areApart ? devices.map((device) => [device]) : [devices];
    for (const device of devices) {
      device.refuseInCapture("capture()");
      if (device.unstartedCalls > 0)
        throw usageError("Asynchronous GPU calls are pending. Await them before capture().");
      // A kernel may be loaded in the capture, which waits for those that run, and nothing can watch over them there.
      const { watchdogs } = device.stream;
      if (!isConfirmed(watchdogs)) block(untilReady(() => isConfirmed(watchdogs), watchdogs));
    }
    using unlessCaptured = new DisposableStack();
    unlessCaptured.defer(freePostponed);
    const graphs = deviceLists.map(([first]) => unlessCaptured.use(new Graph(first!)));
    try {
      for (const [i, graph] of graphs.entries()) graph.#begin(deviceLists[i]!);
      runSynchronously("capture", work);
      for (const graph of graphs) graph.#end(true);
    } finally {
      for (const graph of graphs) if (openScopes.has(graph)) graph.#end(false);
      for (const device of devices) device.capturing = undefined;
    }
    unlessCaptured.move();
    freePostponed();
    return graphs;
  }

  private constructor(device: Device) {
    super(device, "Graph");
    this.#origin = device.stream;
  }

  /** Enqueues the recorded work, after all earlier uses of its arrays. */
  launch(options?: StreamOption): void {
    checkOptionNames(options, STREAM_OPTION);
    this.checkLaunchable();
    const stream = streamOn(this.device, options?.stream);
    this.prepare(stream);
    this.enqueue(stream);
  }

  /** @internal */
  prepare(stream: Stream): void {
    for (const prepare of this.#dependencies.values()) prepare(stream);
  }

  /** @internal */
  enqueue(stream: Stream): void {
    const handle = stream.admit();
    this.device.activate();
    cudart.cudaGraphLaunch(this.#handle, handle);
  }

  /** @internal */
  checkLaunchable(): void {
    this.checkOpen();
    this.device.refuseInCapture("Launching a graph");
    for (const dependency of this.#dependencies.keys()) dependency.checkOpen();
  }

  /** @internal Notes that the work needs something. The first `prepare` given for it runs before each launch. */
  dependOn(dependency: Dependency, prepare: (stream: Stream) => void): void {
    this.#dependencies.getOrInsert(dependency, prepare);
  }

  /** @internal The same for memory, whose uses within the graph keep their order. */
  use(memory: Resource, stream: Stream, prepare: (stream: Stream) => void): void {
    if ((memory.device.capturing ?? this) !== this) {
      throw usageError(
        "Each GPU has a graph of its own, so captured work cannot use another member's array. Use a collective.",
      );
    }
    this.follow(memory, stream);
    this.dependOn(memory, prepare);
  }

  /** @internal Makes work on `stream` come after the last that was recorded under the same key. */
  follow(key: object, stream: Stream): void {
    const last = this.#lastUses.get(key);
    if (last && last !== stream) stream.waitFor(last);
    this.#lastUses.set(key, stream);
  }

  /** @internal Brings another stream into the capture, after what has been recorded on the first. */
  fork(stream: Stream): void {
    stream.waitFor(this.#origin);
  }

  /** @internal Told of a stream that has waited for captured work. */
  adopt(stream: Stream): void {
    stream.capture = this;
    if (stream !== this.#origin) this.#forks.add(stream);
  }

  /** CUDA keeps a graph that is still running until it has finished. */
  protected release(): void {
    if (this.#handle !== 0) checkRelease("cudaGraphExecDestroy", libcudart.raw.cudaGraphExecDestroy(this.#handle));
  }

  #begin(devices: readonly Device[]): void {
    this.device.activate();
    // The relaxed mode lets a first call load its kernel, or map a peer's memory.
    cudart.cudaStreamBeginCapture(this.#origin.unsafeHandle, CUDART.cudaStreamCaptureModeRelaxed);
    openScopes.add(this);
    this.adopt(this.#origin);
    for (const device of devices) device.capturing = this;
    for (const { stream } of devices.slice(1)) this.fork(stream);
  }

  #end(keep: boolean): void {
    try {
      for (const stream of this.#forks) if (!stream.closed) this.#origin.waitFor(stream);
    } catch (error) {
      if (keep) throw error;
    }
    for (const stream of [this.#origin, ...this.#forks]) stream.capture = undefined;
    openScopes.delete(this);
    this.#lastUses.clear();

    this.device.activate();
    const stream = this.#origin.unsafeHandle;
    const graph = readAddress((out) => (keep ? cudart : libcudart.raw).cudaStreamEndCapture(stream, out));
    try {
      if (!keep) return void libcudart.raw.cudaGetLastError();
      this.#handle = readAddress((out) => cudart.cudaGraphInstantiateWithFlags(out, graph, 0));
      // Left to the first launch, the upload could wait behind a kernel that waits for this graph.
      cudart.cudaGraphUpload(this.#handle, stream);
    } finally {
      if (graph !== 0) libcudart.raw.cudaGraphDestroy(graph);
    }
  }
}
