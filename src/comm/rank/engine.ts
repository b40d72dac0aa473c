import { checkExtentsApart, type Extent, overlaps, runSynchronously } from "../../core/arguments";
import { timeoutOf } from "../../core/environment";
import { type BuncclError, callSite, hasCode, thrownAt, usageError } from "../../core/error";
import { turnIfDue } from "../../core/event-loop";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import type { Device, DeviceArray, Stream } from "../../cuda/internal";
import { hasSignal, heedSignals, isPutOff, listenerRun, refuseInListener } from "../../host/signals";
import type { SharedState } from "../../job/control/shared-state";
import { closedError, peerLostError } from "../../job/health/failure";
import { thrown, type Watchdog } from "../../job/health/watchdog";
import { buffersReleased } from "../../job/lending";
import { drive, hasQueuedOps, progressAll } from "../../job/progress";
import { ncclGroups, refuseInNcclGroup } from "../../nccl/group-state";
import type { fusedCalls } from "../fused/rank";
import type { Messages } from "../messages/messages";
import type { CallOptions, TimeoutOption } from "../types";
import { confirmOther, isOtherAhead } from "./ahead";
import { closeAtExit } from "./at-exit";
import { Collectives, lastGpuCollective } from "./collectives";
import type { CommContext } from "./context";
import { FastPath } from "./fast-path";
import { P2pQueues } from "./p2p";
import type { Help } from "./planned";
import { Binder, type Options, Request } from "./request";

/** Runs one communicator's requests, blocking or not, and ends them when it closes. */
export class Engine {
  readonly context: CommContext;
  readonly collectives: Collectives;
  readonly p2p: P2pQueues;
  readonly fastPath: FastPath;
  readonly asyncFastPath: FastPath;
  /** For calls that have finished when they return, and for those that may not have. */
  readonly binder: Binder;
  readonly lastingBinder: Binder;
  /** Compiled programs and the like, which close with it at the latest. */
  readonly dependents = new Set<Disposable>();
  /** Between the looks of a `grow()`, which are collectives that the script does not see. */
  isGrowing = false;
  readonly #watchdog: Watchdog;
  readonly #shared: SharedState;
  readonly #cancelExit: () => void;
  /** The transfers of the group that is open. */
  #group: Request[] | undefined;
  #fused: ReturnType<typeof fusedCalls> | undefined;
  #messages: Messages | undefined;
  #closed = false;
  /** The asynchronous calls whose promises have yet to settle. */
  #unsettled = 0;

  constructor(context: CommContext, help?: Help) {
    const { members, watchdog } = context.control;
    this.context = context;
    this.collectives = new Collectives(context, help);
    this.binder = new Binder(members.rank, false, () => this.device);
    this.lastingBinder = new Binder(members.rank, true, () => this.device);
    this.p2p = new P2pQueues(context);
    this.#watchdog = watchdog;
    this.#shared = context.control.ring.shared;
    this.fastPath = new FastPath(this);
    this.asyncFastPath = new FastPath(this, this.fastPath);
    this.#cancelExit = closeAtExit(this, context);
  }

  get device(): Device {
    this.#checkOpen();
    return this.context.settings.device.get();
  }

  get messages(): Messages {
    refuseInListener();
    if (this.#closed || this.#group !== undefined) this.#refuse();
    return this.#messages ?? this.openMessages();
  }

  get isInGroup(): boolean {
    return this.#group !== undefined;
  }

  /** Whether a call has nothing to wait for, or to be refused for, in this process. */
  isIdle(): boolean {
    const isBusy = this.#closed || this.#group !== undefined || this.#unsettled > 0 || ncclGroups.count > 0;
    return !(isBusy || this.isGrowing || hasQueuedOps() || hasSignal() || listenerRun() > 0);
  }

  newRequest(collective?: number, operation?: Operation): Request {
    return new Request(this.context.control.members.size, collective, operation);
  }

  /** The request for an all-reduce or a broadcast of a tree. */
  fuse(binder: Binder, collective: number, tree: object, options: Options | undefined): Request {
    this.checkCollective();
    this.#fused ??= (require("../fused/rank") as typeof import("../fused/rank")).fusedCalls(this);
    return this.#fused(binder, collective, tree, options);
  }

  /** Throws unless a collective may be made now. */
  checkCollective(): void {
    refuseInListener();
    if (this.#closed || this.#group !== undefined || this.isGrowing) this.#refuse();
  }

  /** Blocks until a collective has finished or, on the GPU, is on its stream. */
  run(request: Request): void {
    this.checkCollective();
    this.#check(request);
    if (lastGpuCollective.request !== undefined && this.#launches(request)) request.after = lastGpuCollective.request;
    this.collectives.run(request);
    request.clear();
  }

  /** The same for a tree. */
  runFused(request: Request): void {
    try {
      this.run(request);
    } catch (error) {
      request.explain!(error);
      throw error;
    }
  }

  /** The same for a collective that moves no arrays. */
  meet<T>(request: Request, steps: Steps<T>): T {
    const procedure = new Procedure(steps);
    request.operation = procedure;
    this.run(request);
    return procedure.result;
  }

  /** The same as a promise. */
  async meetLater<T>(request: Request, steps: Steps<T>): Promise<T> {
    const procedure = new Procedure(steps);
    request.operation = procedure;
    await this.start(request);
    return procedure.result;
  }

  /** For a transfer with no peer. */
  skipTransfer(options: CallOptions | undefined): void {
    this.#checkOpen();
    timeoutOf(options, "dtype", "stream");
  }

  /** Runs a transfer, or adds it to the open group. */
  transfer(request: Request): void {
    this.#checkOpen();
    this.#check(request);
    if (this.#group !== undefined) {
      this.#group.push(request);
    } else {
      this.p2p.run(request);
      request.clear();
    }
  }

  /** The same for a send and a receive. */
  swap(pair: readonly [Request, Request]): void {
    checkApart(pair);
    this.#checkOpen();
    this.#check(pair);
    if (this.#group !== undefined) {
      this.#group.push(...pair);
    } else {
      this.p2p.runTogether(pair);
      pair[0].clear();
      pair[1].clear();
    }
  }

  /** The transfers that `calls` makes, none of which has started. There are none inside another group. */
  collect(calls: () => void, options: TimeoutOption | undefined): Request[] {
    const timeout = timeoutOf(options);
    this.#checkOpen();
    const outer = this.#group;
    const requests: Request[] = [];
    this.#group = requests;
    try {
      runSynchronously("group", calls);
    } finally {
      this.#group = outer;
    }
    for (const request of requests) request.timeout ??= timeout;
    if (outer) {
      for (const request of requests) outer.push(request);
      return [];
    }
    for (const { isOnGpu, buffers } of requests) {
      if (!isOnGpu) continue;
      (buffers.input as DeviceArray).allocation.checkOpen();
      buffers.stream.checkOpen();
    }
    checkApart(requests);
    this.#checkOpen();
    this.#check(requests);
    return requests;
  }

  /** Starts a collective, and resolves once it has finished, on the GPU too. */
  async start(request: Request): Promise<void> {
    const started = this.#hold(request, false);
    if (this.#launches(request)) {
      request.after = lastGpuCollective.request;
      lastGpuCollective.request = request;
    }
    this.collectives.add(request);
    drive();
    const site = mayFail(request) ? callSite() : undefined;
    this.#unsettled++;
    try {
      await started;
      if (request.isOnGpu) await this.#finished(request.buffers.stream);
    } catch (error) {
      if (!this.#closed) request.explain?.(error);
      throw this.#rejection(site, error);
    } finally {
      this.#unsettled--;
      // A transport keeps the buffers of its last call.
      request.clear();
    }
    await turnIfDue();
  }

  /** The same for transfers, which progress together. All have ended before the first error is thrown. */
  async startTransfers(requests: readonly Request[]): Promise<void> {
    checkApart(requests);
    const holds = requests.map((request) => this.#hold(request, true));
    // A queue's transfers finish in order, so only the last one on the GPU waits for its stream.
    const lasts = new Map(requests.filter(({ isOnGpu }) => isOnGpu).map((each) => [this.p2p.of(each), each]));
    const ends = holds.map(async (started, i) => {
      this.p2p.add(requests[i]!);
      await started;
      const queue = this.p2p.of(requests[i]!);
      if (lasts.get(queue) === requests[i]) await this.#finished(queue.stream);
    });
    drive();
    const site = requests.some(mayFail) ? callSite() : undefined;
    this.#unsettled++;
    const failed = (await Promise.allSettled(ends)).find((end) => end.status === "rejected");
    this.#unsettled--;
    if (failed) {
      for (const request of requests) this.p2p.orderAfter(request);
      throw this.#rejection(site, failed.reason);
    }
    await turnIfDue();
  }

  /** Blocks until the collectives that are pending have ended, as they all do at once after a failure. */
  settle(): void {
    this.checkCollective();
    while (this.collectives.queued > 0) progressAll();
  }

  close(): void {
    if (this.#closed || isPutOff(() => this.close())) return;
    this.#closed = true;
    this.#cancelExit();
    const queues = this.p2p.all;
    using stack = new DisposableStack();
    stack.defer(() => this.context.close());
    for (const queue of [this.collectives, ...queues]) stack.defer(() => queue.close());
    for (const dependent of this.dependents) stack.use(dependent);
    stack.defer(() => this.collectives.closePlanned());

    // A peer may have launched its side of a call that will now never be launched here.
    const strands =
      this.collectives.queued > 0 || queues.some((queue) => queue.queued > 0 && queue.connection.isEngaged);
    const rank = this.#watchdog.nameOf(this.context.control.members.rank);
    if (strands)
      this.#watchdog.fail(peerLostError(rank, "closed its communicator", "an asynchronous call that it had started"));
    const cancelled = closedError();
    for (const queue of [this.collectives, ...queues]) queue.cancel(cancelled);
    const refusal = this.#watchdog.failure
      ? undefined
      : queues.map(({ connection }) => connection.refusal()).find(Boolean);
    const failure = refusal && this.#watchdog.fail(refusal);
    this.context.leave();
    if (hasCode(failure, "mismatch")) throw failure;
  }

  openMessages(): Messages {
    this.#messages ??= new (require("../messages/messages") as typeof import("../messages/messages")).Messages(
      this.context,
    );
    this.dependents.add(this.#messages);
    return this.#messages;
  }

  #rejection(site: BuncclError | undefined, error: unknown): unknown {
    if (error === this.#watchdog.failure) {
      this.#watchdog.isRejected = true;
      thrown.count++;
    }
    this.#watchdog.letGo();
    return thrownAt(site, error);
  }

  /** A failure releases the GPU's waits, so work that has ended since may not have been done. */
  async #finished(stream: Stream | undefined): Promise<void> {
    if (stream?.closed === false) await stream.finished();
    if (this.#watchdog.failure) throw this.#watchdog.failure;
  }

  #launches(request: Request): boolean {
    return request.isOnGpu || (this.collectives.stagesHostArrays && request.buffers.input !== undefined);
  }

  /** Keeps other uses of a request's GPU arrays behind it. The promise settles when its queue is done with it. */
  #hold(request: Request, isTransfer: boolean): Promise<void> {
    this.checkCollective();
    refuseInNcclGroup();
    if (request.isOnGpu) confirmOther(this.context);
    const { input, output, stream } = request.buffers;
    const orders = request.isOnGpu
      ? [input, output, ...request.others].flatMap((array) => (array as DeviceArray | undefined)?.order ?? [])
      : [];
    if (request.isOnGpu) {
      stream.device.refuseInCapture("An asynchronous call");
      stream.device.unstartedCalls++;
      if (!isTransfer) stream.collectives.add(request);
    }
    for (const order of orders) {
      if (isTransfer) order.transfers.add(request);
      else order.collective = request;
    }
    const { promise, resolve, reject } = Promise.withResolvers<void>();
    request.onDone = () => {
      for (const order of orders) {
        order.transfers.delete(request);
        if (order.collective === request) order.collective = undefined;
      }
      if (request.isOnGpu) {
        stream.device.unstartedCalls--;
        stream.collectives.delete(request);
      }
      if (lastGpuCollective.request === request) lastGpuCollective.request = undefined;
      const settle = (): void => (request.error ? reject(request.error) : resolve());
      if (!buffersReleased()?.then(settle)) settle();
    };
    if (!this.#launches(request)) return promise;
    // Even one that has started counts until the caller's code yields, so a group() straight after is refused on every rank.
    ncclGroups.pendingCalls++;
    return promise.finally(() => ncclGroups.pendingCalls--);
  }

  #check(requests: Request | readonly Request[]): void {
    if (hasSignal()) heedSignalsFor([requests].flat());
    refuseInNcclGroup();
    if (this.#shared.hasFailed) throw this.#watchdog.surface();
    if (isOtherAhead(this.context) && isAnyOnGpu(requests)) confirmOther(this.context);
  }

  #checkOpen(): void {
    if (this.#closed) throw usageError("This communicator is closed. Call init() for a new one.");
  }

  #refuse(): never {
    this.#checkOpen();
    if (this.isGrowing) throw usageError("This communicator is still in grow(). Await that first.");
    throw usageError("Only send, recv and sendRecv can be inside group(), in their blocking forms.");
  }
}

/** Runs the listeners that are due before a call starts. They may take away the buffers that it has just been given. */
function heedSignalsFor(requests: readonly Request[]): void {
  for (const request of requests) request.measureBuffers();
  try {
    heedSignals();
    for (const request of requests) request.checkBuffers();
  } catch (error) {
    for (const request of requests) request.clear();
    throw error;
  }
}

function isAnyOnGpu(requests: Request | readonly Request[]): boolean {
  return [requests].flat().some(({ isOnGpu }) => isOnGpu);
}

/** For a request that has been started. */
function mayFail({ done, error, isOnGpu }: Request): boolean {
  return !done || isOnGpu || error !== undefined;
}

/** A blocking sendRecv allocates nothing, so a pair that is apart is passed without a list. */
function checkApart(requests: readonly Request[]): void {
  if (requests.length < 2) return;
  const a = requests[0]!;
  const b = requests[1]!;
  if (requests.length > 2 || overlaps(a.buffers.inputAddress, a.call.bytes, b.buffers.inputAddress, b.call.bytes))
    checkExtentsApart(requests.map(extentOf));
}

function extentOf({ buffers, call, sends }: Request): Extent {
  return { address: buffers.inputAddress, bytes: call.bytes, isWritten: !sends };
}
