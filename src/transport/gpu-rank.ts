import { type BuncclError, usageError } from "../core/error";
import type { Device } from "../cuda/device";
import { PeerMemory } from "../cuda/ipc/import";
import { sweep } from "../cuda/ipc/reclaim";
import type { TablePlace } from "../cuda/ipc/table";
import type { Stream } from "../cuda/stream";
import { UsedStreams } from "../cuda/used-streams";
import { type Supervisor, unheard } from "../cuda/wait";
import { heedSignalsInWait } from "../host/signals";
import type { Control } from "../job/control/control-plane";
import { timeoutError } from "../job/health/failure";
import type { Stall } from "../job/health/watchdog";
import { chores, isInQueuedTask, pumpAll } from "../job/progress";
import { type HandleOptions, NcclHandle } from "../nccl/handle";
import { Flags } from "./ipc/flags";
import { Prober } from "./peer-test";

/** How often a wait for the GPU looks at the peers. */
const INSPECT_MS = 1;

/** A kernel's own deadline names the late rank, so the host's comes a little after it, and NCCL's after that. */
const SLACK_MS = 500;

/** One rank's GPU within a communicator: what its collectives and transfers share, and what watches over their work. */
export class GpuRank implements Supervisor {
  readonly device: Device;
  readonly control: Control;
  readonly flags: Flags;
  closed = false;
  readonly #streams = new UsedStreams();
  readonly #peers = new Map<number, PeerMemory>();
  readonly #handles: NcclHandle[] = [];
  #prober: Prober | undefined;
  readonly #work: Stall = { awaited: () => [], describe: () => this.#describeWork(), slack: SLACK_MS };
  #inspectedAt = 0;

  /** `flagsOffset` is where the flags are in each part of the shared memory. */
  constructor(device: Device, control: Control, flagsOffset: number) {
    this.device = device;
    this.control = control;
    this.flags = new Flags(device, control.board.commons, flagsOffset);
    control.watch.onFailure.push((failure) => this.#abort(failure));
    control.watch.beforeThrow.push(() => this.closed || this.drain());
    // A peer that has run out of memory may be waiting for this process to unmap some.
    chores.add(sweep);
  }

  get prober(): Prober {
    this.#prober ??= new Prober(this.device.ordinal, this.control.members);
    return this.#prober;
  }

  get failure(): BuncclError | undefined {
    return this.control.watch.failure;
  }

  get isTold(): boolean {
    return this.control.watch.isTold;
  }

  /** Call before enqueuing work that waits for peers. */
  watch(stream: Stream): void {
    stream.supervise(this);
    this.#streams.add(stream);
  }

  /** A peer's memory. The first call for each peer says where its table is. */
  memoryOf(rank: number, place?: TablePlace): PeerMemory {
    if (place && !this.#peers.has(rank))
      this.#peers.set(rank, new PeerMemory(this.device, place, this.control.watch.timeout));
    return this.#peers.get(rank)!;
  }

  /**
   * An NCCL communicator that is aborted with the first failure, and closed with this. One with peers does not block,
   * or a peer's death while it connects could not be seen. Wait for `isSettled` before its first call.
   */
  openNccl(options: Pick<HandleOptions, "id" | "rank" | "size" | "blocks" | "polled">): NcclHandle {
    const handle = new NcclHandle(this.device, {
      ...options,
      timeout: this.control.watch.timeout + 2 * SLACK_MS,
      blocking: options.size === 1,
      overseer: { check: (waited) => this.check(waited), diagnose: (error) => this.#diagnose(error) },
    });
    this.#handles.push(handle);
    return handle;
  }

  check(waited: number): void {
    const { watch, members } = this.control;
    if (watch.isTold && unheard.drains === 0) {
      this.retire();
      return;
    }
    // A peer's work may wait for a call that this rank has yet to start.
    if (waited > 0) pumpAll();
    try {
      const late = this.flags.lateRanks();
      watch.check();
      if (late)
        throw timeoutError(
          late.map((rank) => watch.nameOf(members.locals[rank]!)),
          watch.timeout,
          this.#describeWork(),
        );
      if (waited < INSPECT_MS || performance.now() - this.#inspectedAt < INSPECT_MS) return;
      this.#inspectedAt = performance.now();
      if (unheard.drains + unheard.polls === 0) heedSignalsInWait();
      for (const chore of chores) if (chore !== sweep) chore();
      watch.inspect(this.#work, waited);
      for (const handle of this.#handles) if (!handle.closed) handle.check(0);
    } catch (error) {
      const failure = watch.fail(error);
      throw unheard.drains + unheard.polls > 0 || isInQueuedTask() ? failure : watch.tell(failure);
    }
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
        this.control.watch.failure ?? usageError("The communicator that this graph was captured from has been closed.")
      );
  }

  /** Waits for the work that has been enqueued, within the deadline. */
  drain(): void {
    this.#streams.drain();
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    using stack = new DisposableStack();
    for (const owned of [this.#prober, this.flags, ...this.#peers.values(), ...this.#handles]) stack.use(owned);
  }

  /** The host runs ahead, and knows only the latest call that the GPU may have reached. */
  #describeWork(): string {
    const latest = this.control.flight.read().findLast((call) => call.includes(" on the GPU"));
    return `work on the GPU${latest ? `, up to ${latest}` : ""}`;
  }

  /** NCCL may see a dying peer's socket close before its death shows here, and cannot say which rank that was. */
  #diagnose(error: BuncclError): BuncclError {
    const { watch } = this.control;
    try {
      for (const start = performance.now(); performance.now() - start < SLACK_MS; Bun.sleepSync(INSPECT_MS))
        watch.inspect(this.#work, 0);
    } catch (cause) {
      return cause as BuncclError;
    }
    return watch.fail(error) as BuncclError;
  }

  #abort(failure: BuncclError): void {
    if (this.closed) return;
    this.flags.abort();
    for (const handle of this.#handles) handle.abort(failure);
  }
}
