import { libnccl, NCCL } from "../../ffi/nccl";
import { stableAddressOf } from "../../ffi/struct";
import { BuncclError, usageError } from "../core/error";
import type { Steps } from "../core/operation";
import { WaitClock } from "../core/wait-clock";
import { type Device, type Graph, Resource, type Stream, type StreamWatchdog, UsedStreams } from "../cuda/internal";
import { yieldCpu } from "../host/wait";
import { type DataCall, NcclCallThread } from "./call-thread";
import { configOf } from "./config";
import { abortTogether, destroyInBackground } from "./destroy";
import { exportNcclSettings } from "./environment";
import { grouped, isGrouping, settleAfterGroup, type Unsettled } from "./group";
import { emptyJobSlot, hasJobSlots } from "./job-slot";
import { objectionToAge, prepareSharing } from "./limits";
import { hasFailed, nccl, ncclError, ncclVersion } from "./status";

/** A call thread that is still inside NCCL after this long is waiting for a peer. */
const RETURN_MS = 100;

export interface HandleOptions {
  readonly id: Uint8Array;
  readonly rank: number;
  readonly size: number;
  readonly timeout: number;
  readonly blocking: boolean;
  /** If it is not blocking: the caller waits for `isSettled` after each call, and the call itself does not. */
  readonly polled?: boolean;
  /** How many thread blocks NCCL may use. */
  readonly blocks?: number | undefined;
  /** With one, the constructor does not wait for NCCL to start. */
  readonly watchdog?: NcclWatchdog;
}

/** Knows the ranks, which NCCL's own errors do not name. */
interface NcclWatchdog {
  /** Called while the host waits for NCCL. It throws, and aborts the communicator, if a peer is lost. */
  check(waited: number): void;
  /** Given an error that NCCL found in the background, returns the one to throw. */
  diagnose(error: BuncclError): BuncclError;
}

/** Owns an `ncclComm_t`, and watches over the streams that it has work on. */
export class NcclHandle extends Resource implements StreamWatchdog, Unsettled {
  readonly rank: number;
  readonly size: number;
  /** Set while its calls are known to wait for no peer. This thread then makes them itself. */
  isConnected = false;
  readonly #timeout: number;
  readonly #watchdog: NcclWatchdog | undefined;
  readonly #settlesItself: boolean;
  readonly #hasJobSlots: boolean;
  /** Whether its jobs start on a call thread, whose slot is free. The rank makes other NCCL calls while they run. */
  readonly #borrowsSlots: boolean;
  /** NCCL writes here until a grouped start has ended, so it is memory that cannot move. */
  readonly #slot = new BigUint64Array(new ArrayBuffer(8));
  readonly #state = new Int32Array(1);
  readonly #streams = new UsedStreams();
  readonly #clock = new WaitClock();
  /** NCCL lets go of a communicator only once the graphs that captured its work are gone. */
  readonly #graphs = new Set<Graph>();
  #lastStream: Stream | undefined;
  /** The ranks in this process, which must be aborted together. */
  #siblings: readonly NcclHandle[] = [this];
  /** Where NCCL puts the blocking communicator that will replace this one. */
  readonly #next = new BigUint64Array(new ArrayBuffer(8));
  readonly #nextConfig: Uint8Array;
  #delegates = false;
  #thread: NcclCallThread | undefined;
  /** The call thread in whose slot its job is. */
  #lender: NcclCallThread | undefined;
  #comm = 0;
  #failure: BuncclError | undefined;

  static uniqueId(): Uint8Array {
    const id = new Uint8Array(128);
    libnccl.load();
    exportNcclSettings();
    nccl.ncclGetUniqueId(id);
    return id;
  }

  /** One rank for each device. They are all the ranks, unless `part` says which they are among those of other processes. */
  static openAll(
    devices: readonly Device[],
    timeout: number,
    part?: Pick<HandleOptions, "id" | "size" | "blocks"> & { readonly first: number },
  ): NcclHandle[] {
    const fitting = prepareSharing(devices);
    const blocks = part?.blocks ?? fitting;
    const { id, first, size } = part ?? { id: NcclHandle.uniqueId(), first: 0, size: devices.length };
    const handles: NcclHandle[] = [];
    try {
      grouped(() => {
        for (const [i, device] of devices.entries()) {
          handles.push(new NcclHandle(device, { id, rank: first + i, size, timeout, blocking: true, blocks }));
        }
      });
    } catch (error) {
      // NCCL has freed the communicators of a failed group.
      for (const handle of handles) handle.#slot[0] = 0n;
      for (const handle of handles) handle.close();
      throw error;
    }
    for (const handle of handles) handle.#siblings = handles;
    return handles;
  }

  constructor(device: Device, { id, rank, size, timeout, blocking, polled = false, blocks, watchdog }: HandleOptions) {
    device.activate();
    const objection = objectionToAge(ncclVersion());
    if (objection) throw objection;
    super(device, "NCCL communicator");
    this.rank = rank;
    this.size = size;
    this.#timeout = timeout;
    this.#watchdog = watchdog;
    this.#settlesItself = !blocking && !polled;
    this.#hasJobSlots = hasJobSlots();
    this.#borrowsSlots = this.#hasJobSlots && !blocking && watchdog !== undefined;
    this.#nextConfig = configOf(true, blocks);
    exportNcclSettings();
    const config = configOf(blocking, blocks);
    try {
      if (this.#borrowsSlots) {
        this.#lender = NcclCallThread.acquire(device.ordinal);
        this.#lender.addInit(this.#slot, size, id, rank, config);
        this.#lender.run();
        return;
      }
      const status = libnccl.raw.ncclCommInitRankConfig(this.#slot, size, id, rank, config);
      if (!watchdog || hasFailed(status)) this.accept("ncclCommInitRankConfig", status);
    } catch (error) {
      this.#slot[0] = 0n;
      this.#returnSlot();
      this.close();
      throw error;
    }
  }

  /** The `ncclComm_t`. It throws if the communicator has failed or is closed. */
  get comm(): number {
    if (this.isReleased) this.checkOpen();
    if (this.#failure) throw this.#failure;
    this.#comm ||= Number(this.#slot[0]);
    return this.#comm;
  }

  /** Whether NCCL still has the communicator. */
  get isAlive(): boolean {
    return !this.closed && !this.#failure;
  }

  /** Readies a stream for a call, and returns its handle. */
  on(stream: Stream): number {
    if (stream.capture) this.#runIn(stream.capture);
    else if (!stream.watchdogs.has(this) || stream !== this.#lastStream) this.#watch(stream);
    return stream.admit();
  }

  /**
   * Replaces a non-blocking communicator, whose start could be watched, with a blocking one whose calls a thread makes.
   * Every rank runs it, before its first call.
   */
  *delegate(): Steps {
    if (!this.#borrowsSlots) NcclCallThread.prepare();
    while (!this.isSettled()) yield;
    this.device.activate();
    this.#launch(
      "ncclCommSplit",
      this.comm,
      0,
      this.rank,
      stableAddressOf(this.#next),
      stableAddressOf(this.#nextConfig),
    );
    while (!this.isSettled() || this.#next[0] === 0n) yield;
    destroyInBackground(this.comm);
    [this.#comm, this.#next[0], this.#delegates] = [Number(this.#next[0]), 0n, true];
  }

  /** Makes a call, whose arguments are as in nccl.h. */
  call(name: DataCall, a: number, b: number, c: number, d: number, e: number, f: number, g = 0, h = 0): void {
    if (this.#delegates && this.isConnected) {
      this.device.activate();
      const status = libnccl.raw[name as "ncclReduce"](a, b, c, d, e, f, g, h);
      if (hasFailed(status)) throw ncclError(name, status);
      // NCCL_COMM_BLOCKING=0 overrules a communicator's own setting.
      if (status !== 0 || isGrouping()) settleAfterGroup(this);
    } else if (this.#delegates) {
      this.#thread ??= NcclCallThread.acquire(this.device.ordinal);
      this.#thread.add(name, a, b, c, d, e, f, g, h);
      settleAfterGroup(this);
    } else {
      this.#launch(name, a, b, c, d, e, f, g, h);
      if (this.#settlesItself) settleAfterGroup(this);
    }
  }

  /** Checks the status of a call on this communicator. */
  accept(name: string, status: number): void {
    if (hasFailed(status)) throw ncclError(name, status);
    if (this.#settlesItself) settleAfterGroup(this);
  }

  isSettled(): boolean {
    if (this.#poll(0) === NCCL.ncclInProgress) return false;
    this.#endJob();
    return true;
  }

  settle(): void {
    const thread = this.#thread;
    this.#clock.restart();
    try {
      if (this.isAlive) thread?.start();
      for (let waited = 0; thread?.isBusy || this.#poll(waited) === NCCL.ncclInProgress; ) {
        if (thread?.isBusy) this.#poll(waited);
        this.#watchdog?.check(waited);
        yieldCpu();
        waited = this.#clock.read();
      }
      const error = thread?.error;
      if (error) throw this.fail(error);
      this.#endJob();
    } finally {
      this.#thread = undefined;
      thread?.release();
    }
  }

  /** Waits for its work, within the deadline. */
  drain(): void {
    this.#streams.drain();
  }

  check(waited: number): void {
    this.#poll(waited);
  }

  /** Aborts it because of an error of NCCL's, and returns the error to throw, which names the cause if it can. */
  fail(error: BuncclError): BuncclError {
    return this.abort(this.#watchdog?.diagnose(error) ?? error);
  }

  /** Stops all work on the communicator. Later calls, and waits on its streams, throw `reason`. */
  abort(reason: BuncclError): BuncclError {
    const live = this.#siblings.filter(({ isAlive }) => isAlive);
    const comms = live.map((handle) => handle.comm);
    for (const handle of live) {
      handle.#failure = reason;
      for (const graph of handle.#graphs) graph.closeNow();
    }
    if (live.includes(this)) this.#recallThread(this.#comm);
    // NCCL 2.18 stops a job only if it is in the aborting thread's slot.
    if (this.#lender && comms.length > 0) this.#lender.abort(comms[0]!);
    else abortTogether(comms);
    this.#returnSlot();
    if (this.#next[0] !== 0n) libnccl.raw.ncclCommAbort(Number(this.#next[0]));
    this.#next[0] = 0n;
    return this.#failure ?? reason;
  }

  protected release(): void {
    if (this.#slot[0] === 0n) return;
    this.drain();
    for (const graph of this.#graphs) graph.close();
    // A communicator that is still connecting cannot be destroyed.
    if (!this.#failure && this.#lender) this.abort(usageError("The NCCL communicator was closed while it connected."));
    if (this.#failure) return;
    if (this.#siblings.length < this.size) return void destroyInBackground(this.comm);
    const status = libnccl.raw.ncclCommDestroy(this.comm);
    if (hasFailed(status)) throw ncclError("ncclCommDestroy", status);
  }

  #launch(
    name: DataCall | "ncclCommSplit",
    a: number,
    b: number,
    c: number,
    d: number,
    e: number,
    f = 0,
    g = 0,
    h = 0,
  ): void {
    if (this.#borrowsSlots) {
      this.#lender = NcclCallThread.acquire(this.device.ordinal);
      this.#lender.add(name, a, b, c, d, e, f, g, h);
      this.#lender.run();
      return;
    }
    const status = libnccl.raw[name as "ncclReduce"](a, b, c, d, e, f, g, h);
    if (hasFailed(status)) throw ncclError(name, status);
  }

  /** Once NCCL says that the last call has ended. */
  #endJob(): void {
    const status = this.#hasJobSlots ? emptyJobSlot(this.comm) : 0;
    if (status !== 0) throw this.fail(ncclError("ncclCommCount", status));
    this.#returnSlot();
  }

  #returnSlot(): void {
    this.#lender?.release();
    this.#lender = undefined;
  }

  /** An abort frees the communicator, so the thread must be out of it first. Before NCCL 2.28.7, only an abort gets it out. */
  #recallThread(comm: number): void {
    if (!this.#thread || this.#thread.recall(RETURN_MS) || !libnccl.has("ncclCommRevoke")) return;
    libnccl.raw.ncclCommRevoke(comm, 0);
    this.#thread.recall(10 * RETURN_MS);
  }

  #watch(stream: Stream): void {
    stream.addWatchdog(this);
    this.#streams.add(stream);
    this.#lastStream = stream;
  }

  #runIn(graph: Graph): void {
    for (const old of this.#graphs) if (old.closed) this.#graphs.delete(old);
    this.#graphs.add(graph);
    graph.dependOn(this, (stream) => this.#watch(stream));
  }

  #poll(waited: number): number {
    nccl.ncclCommGetAsyncError(this.comm, this.#state);
    const state = this.#state[0]!;
    if (hasFailed(state)) throw this.fail(ncclError("ncclCommGetAsyncError", state));
    if (waited <= this.#timeout) return state;
    throw this.abort(
      new BuncclError(
        "timeout",
        `NCCL rank ${this.rank} waited ${this.#timeout} ms, and its communicator was aborted. Check that every rank ` +
          "makes the same calls. If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
      ),
    );
  }
}
