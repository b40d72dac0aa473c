import { attempt, type BuncclError, usageError } from "../core/error";
import { WaitClock } from "../core/wait-clock";
import {
  beginLaunch,
  block,
  type Device,
  endLaunch,
  PeerMemory,
  reclaim,
  type Stream,
  type StreamWatchdog,
  type TablePlace,
  UsedStreams,
  unreported,
  untilReady,
  whileLocked,
} from "../cuda/internal";
import type { ControlPlane } from "../job/control/control-plane";
import { timeoutError } from "../job/health/failure";
import type { WaitInfo } from "../job/health/watchdog";
import { heedSignalsInCall, idleHooks, isInQueuedOp, progressAll } from "../job/progress";
import { isDestroyEnding } from "../nccl/destroy";
import { type HandleOptions, NcclHandle } from "../nccl/handle";
import { Flags } from "./ipc/flags";
import { Prober } from "./peer-test";

/** How often a wait for the GPU looks at the peers. */
const INSPECT_MS = 1;

/** A kernel's own deadline names the late rank, so the host's comes a little after it, and NCCL's after that. */
const SLACK_MS = 500;

/** Those of this thread. */
const open = new Set<GpuRank>();

/**
 * Waits until the peers have made every call that this thread has launched. Work that waits for a peer on another stream
 * could otherwise come to hold up those kernels, or be held up by them, in a hardware queue.
 */
export function catchUpAll(): void {
  for (const gpu of open) gpu.catchUp();
}

/** One rank's GPU within a communicator: what its collectives and transfers share, and what watches over their work. */
export class GpuRank implements StreamWatchdog {
  readonly device: Device;
  readonly control: ControlPlane;
  readonly flags: Flags;
  closed = false;
  readonly #streams = new UsedStreams();
  readonly #peers = new Map<number, PeerMemory>();
  readonly #handles: NcclHandle[] = [];
  #prober: Prober | undefined;
  readonly #work: WaitInfo = { awaited: () => [], describe: () => this.#describeWork(), slack: SLACK_MS };
  #inspectedAt = 0;
  /** How long this rank has been asked whether its peers have caught up, since it made that call. */
  readonly #polling = new WaitClock();
  #polledCall = 0;

  /** `flagsOffset` is where the flags are in each part of the shared memory. */
  constructor(device: Device, control: ControlPlane, flagsOffset: number) {
    this.device = device;
    this.control = control;
    this.flags = new Flags(device, control.ring.shared, flagsOffset);
    control.watchdog.onFailure.push((failure) => this.#abort(failure));
    control.watchdog.beforeThrow.push(() => this.closed || this.drain());
    // A peer that has run out of memory may be waiting for this process to unmap some.
    idleHooks.add(reclaim);
    whileLocked.add(progressAll);
    open.add(this);
  }

  get prober(): Prober {
    this.#prober ??= new Prober(this.device.ordinal, this.control.members);
    return this.#prober;
  }

  get failure(): BuncclError | undefined {
    return this.control.watchdog.failure;
  }

  get isSurfaced(): boolean {
    return this.control.watchdog.isSurfaced;
  }

  /** Call before enqueuing work that waits for peers. */
  watch(stream: Stream): void {
    stream.addWatchdog(this);
    this.#streams.add(stream);
  }

  /** A peer's memory. The first call for each peer says where its table is. */
  memoryOf(rank: number, place?: TablePlace): PeerMemory {
    if (place && !this.#peers.has(rank))
      this.#peers.set(rank, new PeerMemory(this.device, place, this.control.watchdog.timeout));
    return this.#peers.get(rank)!;
  }

  /**
   * An NCCL communicator that is aborted with the first failure, and closed with this. One with peers does not block,
   * or a peer's death while it connects could not be seen. Wait for `isSettled` before its first call.
   */
  openNccl(options: Pick<HandleOptions, "id" | "rank" | "size" | "blocks" | "polled">): NcclHandle {
    const handle = new NcclHandle(this.device, {
      ...options,
      timeout: this.control.watchdog.timeout + 2 * SLACK_MS,
      blocking: options.size === 1,
      watchdog: { check: (waited) => this.check(waited), diagnose: (error) => this.#diagnose(error) },
    });
    this.#handles.push(handle);
    return handle;
  }

  check(waited: number): void {
    const { watchdog, members } = this.control;
    if (watchdog.isSurfaced && unreported.drains === 0) {
      this.retire();
      return;
    }
    // A peer's work may wait for a call that this rank has yet to start.
    if (waited > 0) progressAll();
    try {
      const late = this.flags.lateRanks();
      watchdog.check();
      const waitInfo = this.#lookAtPeers();
      if (late) {
        const absent = waitInfo.awaited();
        const ranks = absent.length > 0 ? absent : late.map((rank) => members.locals[rank]!);
        throw timeoutError(
          ranks.map((rank) => watchdog.nameOf(rank)),
          watchdog.timeout,
          waitInfo.describe(),
        );
      }
      if (waited < INSPECT_MS || performance.now() - this.#inspectedAt < INSPECT_MS) return;
      this.#inspectedAt = performance.now();
      if (unreported.drains + unreported.polls === 0) heedSignalsInCall();
      for (const hook of idleHooks) if (hook !== reclaim) hook();
      watchdog.inspect(waitInfo, waited);
      for (const handle of this.#handles) if (!handle.closed) handle.check(0);
    } catch (error) {
      const failure = watchdog.fail(error);
      watchdog.isRejected ||= unreported.polls > 0 && unreported.drains === 0;
      throw unreported.drains + unreported.polls > 0 || isInQueuedOp() ? failure : watchdog.surface(failure);
    }
  }

  /** A caller who polls a stream has no other deadline. */
  isAhead(): boolean {
    const { control } = this;
    if (!control.isAhead) return false;
    if (this.#polledCall !== control.calls) this.#polling.restart();
    this.#polledCall = control.calls;
    this.check(this.#polling.read());
    return control.isAhead && !this.closed;
  }

  /** Waits until it is not. A failure is for another wait or a call to report. */
  readonly catchUp = (): void => {
    if (!this.control.isAhead) return;
    unreported.drains++;
    attempt(() => block(untilReady(() => !this.isAhead(), new Set([this]))));
    unreported.drains--;
  };

  // For a rank whose peers are threads of its process, around each launch: see `MatchedTransport`.

  /** It comes before the call is posted. A free on NCCL's thread would keep this one from launching, and wait for the others' kernels. */
  isFreeing(): boolean {
    return isDestroyEnding(this.control.watchdog.timeout);
  }

  readonly beginLaunch = beginLaunch;

  /** The step before has arrived, so there is room for this one. */
  hasLaunched(stream: Stream): void {
    this.control.ring.post();
    this.control.runAhead();
    stream.beforeMore = this.catchUp;
  }

  endLaunch(stream: Stream): void {
    stream.beforeMore = undefined;
    endLaunch();
  }

  /** Once a failure is known, lets the work that it cut short run out, and leaves the streams to the caller. */
  retire(): void {
    if (this.closed) return;
    this.drain();
    this.close();
  }

  /** For a graph's launch. */
  checkOpen(): void {
    if (this.closed)
      throw (
        this.control.watchdog.failure ??
        usageError("The communicator that this graph was captured from has been closed.")
      );
  }

  /** Waits for the work that has been enqueued, within the deadline. */
  drain(): void {
    this.#streams.drain();
    this.catchUp();
  }

  close(): void {
    if (this.closed) return;
    // What NCCL frees in the background would wait for another communicator's kernels, unwatched.
    if (this.#handles.length > 0) catchUpAll();
    this.closed = true;
    open.delete(this);
    using stack = new DisposableStack();
    for (const owned of [this.#prober, this.flags, ...this.#peers.values(), ...this.#handles]) stack.use(owned);
  }

  /** What a wait for the GPU is really for. It throws if a call that ran ahead was a `mismatch`. */
  #lookAtPeers(): WaitInfo {
    const { control } = this;
    if (control.isAhead) control.hasMatched(0);
    return control.isAhead ? control : this.#work;
  }

  /** The host runs ahead, and knows only the latest call that the GPU may have reached. */
  #describeWork(): string {
    const latest = this.control.recorder.read().findLast((call) => call.includes(" on the GPU"));
    return `work on the GPU${latest ? `, up to ${latest}` : ""}`;
  }

  /** NCCL may see a dying peer's socket close before its death shows here, and cannot say which rank that was. */
  #diagnose(error: BuncclError): BuncclError {
    const { watchdog } = this.control;
    try {
      for (const start = performance.now(); performance.now() - start < SLACK_MS; Bun.sleepSync(INSPECT_MS))
        watchdog.inspect(this.#lookAtPeers(), 0);
    } catch (cause) {
      return watchdog.fail(cause) as BuncclError;
    }
    return watchdog.fail(error) as BuncclError;
  }

  #abort(failure: BuncclError): void {
    if (this.closed) return;
    this.flags.abort();
    for (const handle of this.#handles) handle.abort(failure);
  }
}
