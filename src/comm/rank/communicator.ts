import { checkNoOptions, checkWhole, isBranch, type NoOptions } from "../../core/arguments";
import { scanOf } from "../../core/bind";
import { COLLECTIVE, MAX_JOB_RANKS, ON_GPU } from "../../core/call";
import { type ArrayOf, type DType, type ElementType, elementType } from "../../core/element";
import { timeoutOf } from "../../core/environment";
import { show, usageError } from "../../core/error";
import type { Steps } from "../../core/operation";
import { byteLengthOf, hostByteLengthOf } from "../../core/size";
import type { MemorySpace, TransportChoice } from "../../core/transports";
import type { Device, DeviceArray } from "../../cuda/internal";
import { refuseInListener } from "../../host/signals";
import type { Composition } from "../composed/composition";
import type { Message } from "../messages/unclaimed";
import type { ExplainedCall, ExplainOptions, Explanation } from "../select/explain";
import type { LinkTraffic } from "../select/traffic";
import type { SparseAllReduce, SparseOptions } from "../sparse/sparse";
import type {
  AllGatherOptions,
  AllReduceOptions,
  AllToAllOptions,
  AnyBuffer,
  BroadcastOptions,
  BroadcastValueOptions,
  CallOptions,
  GatherOptions,
  RecvValueOptions,
  ReduceOptions,
  ReduceScatterOptions,
  ScanOptions,
  SendValueOptions,
  TimeoutOption,
  Tree,
} from "../types";
import { AsyncCalls, values } from "./async";
import type { CommContext } from "./context";
import type { Engine } from "./engine";
import type { FastPath } from "./fast-path";
import type { Helper } from "./helper";
import type { Help } from "./planned";
import type { Binder, Request } from "./request";
import type { SubsetOptions } from "./subset";

function memoryNamed(option: MemorySpace | undefined): MemorySpace {
  const on = option ?? "host";
  if (on === "host" || on === "gpu") return on;
  throw usageError(`on must be "host" or "gpu", but got ${show(on)}.`);
}

/** The calls of `init` that have not ended. */
export const pendingInits = { count: 0 };

/**
 * One rank's end of a job. Get it from `init()`.
 *
 * Every rank must make the same collective calls in the same order. A call on host arrays has finished when it
 * returns, and one on GPU buffers is on its stream. After a `mismatch`, `peer-lost` or `timeout` error, every later
 * call throws that error again, and the output of the failed call is undefined.
 */
export class Communicator implements Disposable {
  /** From 0 to `size` - 1. */
  readonly rank: number;
  /** The number of ranks, on all machines. */
  readonly size: number;
  /** This rank's position among the communicator's ranks on its machine. */
  readonly localRank: number;
  /** How many of the communicator's ranks are on that machine. */
  readonly localSize: number;
  /** That machine's position among the communicator's, which are in the order of their first ranks. */
  readonly machine: number;
  /** Whether this rank came into a running job with this communicator. */
  readonly isNewcomer: boolean;
  /** It tells a subset's members from its helpers. */
  readonly isMember = true;
  /** The same calls, as promises. The event loop runs while they wait. */
  readonly async: AsyncCalls;
  readonly #engine: Engine;
  readonly #fast: FastPath;
  readonly #request: Request;
  readonly #barrier: Request;
  readonly #pair: readonly [Request, Request];

  /** @internal */
  constructor(context: CommContext, help?: Help, isNewcomer = false) {
    const { members } = context.control;
    const engine = new (require("./engine") as typeof import("./engine")).Engine(context, help);
    this.rank = members.rank;
    this.size = members.size;
    this.localRank = members.localRankOf(members.rank);
    this.localSize = members.locals.length;
    this.machine = members.machines.indexOf(members.locals);
    this.isNewcomer = isNewcomer;
    this.async = new AsyncCalls(engine);
    this.#engine = engine;
    this.#fast = engine.fastPath;
    this.#request = engine.newRequest();
    this.#pair = [engine.newRequest(), engine.newRequest()];
    this.#barrier = engine.newRequest(COLLECTIVE.barrier);
  }

  /** This rank's GPU, opened on first use. It closes with the last communicator split from the same `init()`. */
  get gpu(): Device {
    return this.#engine.device;
  }

  /** @internal */
  get context(): CommContext {
    return this.#engine.context;
  }

  /**
   * The transports that collectives use, except where another was timed to be faster: see `explain()`. The one for GPU
   * buffers is settled by the first call that has any.
   */
  get transports(): { readonly host: string | undefined; readonly gpu: string | undefined } {
    const { collectives, context } = this.#engine;
    const host = context.hostTransport ?? collectives.selector(false).default?.transport;
    return { host: host?.name, gpu: context.gpuRoute && collectives.selector(true).default?.transport.name };
  }

  /**
   * Combines `x` over all ranks, element by element. Every rank gets the same bits. A tree of arrays is
   * combined in place, with the small ones fused into buckets.
   *
   * @example comm.allReduce(gradients, { op: "avg" });
   */
  allReduce<T>(x: AnyBuffer | Tree<T>, options?: AllReduceOptions): void {
    if (this.#fast.whole(COLLECTIVE.allReduce, x, options)) return;
    if (isBranch(x)) this.#engine.runFused(this.#engine.fuse(this.#binder, COLLECTIVE.fused, x, options));
    else this.#engine.run(this.#binder.whole(this.#request, COLLECTIVE.allReduce, x as AnyBuffer, options));
  }

  /**
   * An all-reduce for one float32 gradient that sends only its largest elements, and keeps the rest for later. It is
   * not collective, but its calls are.
   *
   * @example using sparse = comm.sparse({ density: 0.01, momentum: 0.9 });
   */
  sparse(options?: SparseOptions): SparseAllReduce {
    const { SparseAllReduce } = require("../sparse/sparse") as typeof import("../sparse/sparse");
    return new SparseAllReduce(this.#engine, options);
  }

  /** The same, but only the root gets the result. The other ranks' buffers stay as they were. */
  reduce(x: AnyBuffer, options?: ReduceOptions): void {
    if (this.#fast.whole(COLLECTIVE.reduce, x, options)) return;
    this.#engine.run(this.#binder.whole(this.#request, COLLECTIVE.reduce, x, options));
  }

  /**
   * Gives rank r the inputs of ranks 0 to r, combined in that order.
   *
   * @example comm.scan(counts, { out: offsets, exclusive: true });
   */
  scan(x: AnyBuffer, options?: ScanOptions): void {
    const collective = scanOf(options);
    if (this.#fast.whole(collective, x, options)) return;
    this.#engine.run(this.#binder.whole(this.#request, collective, x, options));
  }

  /**
   * Copies the root's `x`, which may be a tree, to every rank. The root may reuse `x` on return, which can be before the others have
   * called; it then hears of a failure in a later call.
   *
   * @example comm.broadcast(weights, { root: 0 });
   */
  broadcast<T>(x: AnyBuffer | Tree<T>, options?: BroadcastOptions): void {
    if (this.#fast.whole(COLLECTIVE.broadcast, x, options)) return;
    if (isBranch(x)) this.#engine.runFused(this.#engine.fuse(this.#binder, COLLECTIVE.fusedBroadcast, x, options));
    else this.#engine.run(this.#binder.whole(this.#request, COLLECTIVE.broadcast, x as AnyBuffer, options));
  }

  /** Gives every rank every rank's `x`, packed in rank order in `out`. `x` may be this rank's block of `out`. */
  allGather(x: AnyBuffer, out: AnyBuffer, options?: AllGatherOptions): void {
    if (this.#fast.collective(COLLECTIVE.allGather, x, out, options)) return;
    this.#engine.run(this.#binder.blocks(this.#request, COLLECTIVE.allGather, x, out, options));
  }

  /** The same, but only the root gets them. The other ranks' `out` is ignored. */
  gather(x: AnyBuffer, out?: AnyBuffer | null, options?: GatherOptions): void {
    if (this.#fast.collective(COLLECTIVE.gather, x, out ?? x, options)) return;
    this.#engine.run(this.#binder.blocks(this.#request, COLLECTIVE.gather, x, out, options));
  }

  /** Combines `x` over all ranks, and gives rank r block r of the result. `out` may be this rank's block of `x`. */
  reduceScatter(x: AnyBuffer, out: AnyBuffer, options?: ReduceScatterOptions): void {
    if (this.#fast.collective(COLLECTIVE.reduceScatter, x, out, options)) return;
    this.#engine.run(this.#binder.blocks(this.#request, COLLECTIVE.reduceScatter, x, out, options));
  }

  /** Gives rank r block r of the root's `x`. The other ranks' `x` is ignored. */
  scatter(x: AnyBuffer | null | undefined, out: AnyBuffer, options?: GatherOptions): void {
    if (this.#fast.collective(COLLECTIVE.scatter, x ?? out, out, options)) return;
    this.#engine.run(this.#binder.blocks(this.#request, COLLECTIVE.scatter, x, out, options));
  }

  /** Block r of `x` goes to rank r, and block r of `out` comes from it. The two must not overlap. */
  allToAll(x: AnyBuffer, out: AnyBuffer, options?: AllToAllOptions): void {
    if (this.#fast.collective(COLLECTIVE.allToAll, x, out, options)) return;
    this.#engine.run(this.#binder.allToAll(this.#request, x, out, options));
  }

  /** Sends `x` to one rank, whose next `recv` from this one must match it. It may wait for that `recv`. To `null` it does nothing. */
  send(x: AnyBuffer, to: number | null, options?: CallOptions): void {
    if (to === null) this.#engine.skipTransfer(options);
    else if (!this.#fast.transfer(true, x, to, options))
      this.#engine.transfer(this.#bindTransfer(0, true, x, to, options));
  }

  /** Fills `x` with the next message from one rank. It must have the same type and length, and live in the same way. */
  recv(x: AnyBuffer, from: number | null, options?: CallOptions): void {
    if (from === null) this.#engine.skipTransfer(options);
    else if (!this.#fast.transfer(false, x, from, options))
      this.#engine.transfer(this.#bindTransfer(0, false, x, from, options));
  }

  /**
   * A send and a receive that progress together, so a swap or a ring cannot deadlock. Either peer may be this rank,
   * or `null` to leave out that half.
   *
   * @example comm.sendRecv(edge, (comm.rank + 1) % comm.size, ghost, (comm.rank + comm.size - 1) % comm.size);
   */
  sendRecv(x: AnyBuffer, to: number | null, out: AnyBuffer, from: number | null, options?: CallOptions): void {
    if (to === null) this.recv(out, from, options);
    else if (from === null) this.send(x, to, options);
    else if (!this.#fast.sendRecv(x, to, out, from, options)) {
      const sending = this.#bindTransfer(0, true, x, to, options);
      const receiving = this.#bindTransfer(1, false, out, from, options);
      this.#engine.swap(this.#engine.isInGroup ? [sending, receiving] : this.#pair);
    }
  }

  /** Starts the sends and receives that `calls` makes together, once it has returned. If it throws, none starts. */
  group(calls: () => void, options?: TimeoutOption): void {
    this.#engine.p2p.runTogether(this.#engine.collect(calls, options));
  }

  /** Returns once every rank has called it. It does not wait for work on the GPU. */
  barrier(options?: TimeoutOption): void {
    if (this.#fast.barrier(options)) return;
    refuseInListener();
    this.#engine.run(this.#barrier.within(options));
  }

  /** Returns a copy of the root's value, which is anything that `structuredClone` takes. The others' is ignored. */
  broadcastValue<T>(value: T | undefined, options?: BroadcastValueOptions): T {
    return this.#engine.meet(...values().broadcastValue<T>(this.#engine, value, options));
  }

  /** Returns a copy of every rank's value, in rank order. */
  allGatherValues<T>(value: T, options?: TimeoutOption): T[] {
    return this.#engine.meet(...values().allGatherValues(this.#engine, value, options));
  }

  /**
   * Sends one rank a copy of anything that `structuredClone` takes. It waits only if that rank has over 4 MiB to receive.
   *
   * @example comm.sendValue({ id, pixels }, worker, { tag: "task" });
   */
  sendValue(value: unknown, to: number | null, options?: SendValueOptions): void {
    this.#engine.messages.send(value, to, options);
  }

  /**
   * The next message from a rank or with a tag, or from any with any. It works after a loss, and a timeout takes nothing.
   * From any rank, it throws `peer-lost` once for each that has died.
   *
   * @example const { value, from } = comm.recvValue({ tag: "result" });
   */
  recvValue<T = unknown>(options?: RecvValueOptions): Message<T> {
    return this.#engine.messages.receive(options) as Message<T>;
  }

  /**
   * An array of zeros that peers on this machine can reach without a copy, which makes large collectives faster. All
   * ranks call it together, with the same arguments. It is an ordinary typed array: it outlives the communicator, and
   * the collector frees it.
   */
  alloc<D extends DType>(dtype: D, length: number, options?: TimeoutOption & { readonly on?: "host" }): ArrayOf[D];
  /**
   * The same on the GPU. The array is registered with NCCL or mapped to the peers, and is closed like any other.
   *
   * @example using x = comm.alloc("float32", 2 ** 20, { on: "gpu" });
   */
  alloc<D extends DType>(dtype: D, length: number, options: TimeoutOption & { readonly on: "gpu" }): DeviceArray<D>;
  alloc(dtype: DType, length: number, options?: TimeoutOption & { readonly on?: MemorySpace }): AnyBuffer {
    const request = this.#engine.newRequest().within(options, "on");
    const type = elementType(dtype);
    if (memoryNamed(options?.on) === "gpu") return this.#allocOnGpu(request, type, length);
    hostByteLengthOf(type, length);
    const { shm, control } = this.#engine.context;
    return this.#engine.meet(
      request,
      shm.alloc(control, request.call.set(COLLECTIVE.alloc, type, length)),
    ) as AnyBuffer;
  }

  /**
   * A new communicator of the ranks that pass the same colour, ordered by key and then by their rank here. Every rank
   * calls it; one that passes `null` joins none. Colours and keys are any integers.
   *
   * @example using row = comm.split(Math.floor(comm.rank / 4));
   */
  split(color: number, key?: number, options?: TimeoutOption): Communicator;
  split(color: number | null, key?: number, options?: TimeoutOption): Communicator | null;
  split(color: number | null, key = 0, options?: TimeoutOption): Communicator | null {
    if (color !== null && !Number.isInteger(color))
      throw usageError(`A colour is an integer or null, but got ${show(color)}.`);
    if (!Number.isInteger(key)) throw usageError(`A key is an integer, but got ${show(key)}.`);
    const context = this.#open(COLLECTIVE.split, this.context.split({ color, key }), options);
    return context && new Communicator(context);
  }

  /**
   * After a lost peer, a new communicator of the ranks that are left, in the same order. Every rank that lives calls it, or
   * closes this one. It keeps the options and the `gpu`. What the failed call was writing is undefined.
   *
   * @example
   * try { comm.allReduce(x); } catch (error) { if (error.code === "peer-lost") comm = comm.shrink(); }
   */
  shrink(options?: TimeoutOption): Communicator {
    const timeout = timeoutOf(options);
    this.#engine.settle();
    const { shrink } = require("./shrink") as typeof import("./shrink");
    return new Communicator(shrink(this.context, this.context.settings, timeout));
  }

  /**
   * Waits for that many newcomers, and resolves with a new communicator: these ranks in the same order, and then they. Every
   * rank calls it. This one stays open, and the new one has its options and its `gpu`.
   *
   * @example comm = await comm.grow({ ranks: 1 });
   */
  grow(options: TimeoutOption & { readonly ranks: number }): Promise<Communicator>;
  /** The same with whoever is waiting now. It resolves with `null` if nobody is. */
  grow(options?: TimeoutOption & { readonly ranks?: undefined }): Promise<Communicator | null>;
  async grow(options?: TimeoutOption & { readonly ranks?: number | undefined }): Promise<Communicator | null> {
    const timeout = timeoutOf(options, "ranks");
    if (options?.ranks !== undefined) checkWhole("ranks", options.ranks, 1, MAX_JOB_RANKS - this.size);
    this.#engine.checkCollective();
    const context = await (require("./grow") as typeof import("./grow")).grow(this.#engine, options?.ranks, timeout);
    return context ? new Communicator(context) : null;
  }

  /** @internal The same as `split`, with a transport of its own. */
  splitOver(transport: TransportChoice, color = 0): Communicator {
    const steps = this.context.split({ color, key: 0 }, { ...this.context.settings, transport });
    return new Communicator(this.#open(COLLECTIVE.split, steps)!);
  }

  /**
   * A communicator of some ranks, in the order given, whose large collectives also go through `helpers`. Every rank
   * calls it with the same arguments. Those that are not members get an object to `serve()` with.
   *
   * @example
   * using pair = comm.subset([0, 1], { helpers: [2, 3] });
   * if (pair.isMember) pair.broadcast(x);
   * else pair.serve();
   */
  subset(members: readonly number[], options?: SubsetOptions): Communicator | Helper {
    const { openSubset } = require("./subset") as typeof import("./subset");
    const { Helper } = require("./helper") as typeof import("./helper");
    const steps = openSubset(this.#engine.context, members, options);
    const { own, ...help } = this.#open(COLLECTIVE.subset, steps, { timeout: options?.timeout });
    return own ? new Communicator(own, help) : new Helper(help, Communicator.prototype);
  }

  /**
   * Starts a collective of your own, made of multicasts, reductions and fences. Every rank composes the same.
   *
   * @example using sum = await comm.compose().reduce(x, y, { from: "all", to: 0 }).compile();
   */
  compose(options?: NoOptions): Composition {
    checkNoOptions(options);
    const { Composition } = require("../composed/composition") as typeof import("../composed/composition");
    return new Composition(this.#engine);
  }

  /** Only the ranks of a subset that are not members can serve. */
  serve(): never {
    throw usageError("serve() is for the ranks of a subset that are not members. Check isMember.");
  }

  /**
   * Says what a call would run on (the transport, and any planned trees), and why. `on` is `"host"` by default. It is not collective.
   *
   * @example console.log(pair.explain("broadcast", { bytes: 2 ** 26, on: "gpu" }).reason);
   */
  explain(
    collective: ExplainedCall = "allReduce",
    options?: ExplainOptions & { readonly on?: "host" | "gpu" },
  ): Explanation {
    const on = memoryNamed(options?.on);
    return this.#engine.collectives.selector(on === "gpu").explain(collective, options, on);
  }

  /** The bytes that this rank has sent to each GPU in planned calls. */
  traffic(options?: NoOptions): LinkTraffic[] {
    checkNoOptions(options);
    return this.#engine.collectives.planned.traffic();
  }

  /**
   * Leaves once this rank's GPU work has finished, without waiting for any peer to close. A peer that still needs this
   * rank gets `peer-lost`, and pending promises reject. It throws only if a call that this rank ran ahead with has
   * failed, and it closes even then.
   */
  close(): void {
    this.#engine.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** A signal's listener may not fill in the reused requests, which the call that it interrupted has. */
  get #binder(): Binder {
    refuseInListener();
    return this.#engine.binder;
  }

  /** Both this and `init` block in MPI, so ranks that took them in different orders would wait for each other. */
  #open<T>(collective: number, steps: Steps<T>, options?: TimeoutOption): T {
    if (pendingInits.count > 0 && this.context.hasMpi)
      throw usageError("MPI opens one communicator at a time. Await init() before calling split() or subset().");
    return this.#engine.meet(this.#engine.newRequest(collective).within(options), steps);
  }

  #allocOnGpu(request: Request, type: ElementType, length: number): DeviceArray {
    const { allocOnGpu } = require("./gpu-alloc") as typeof import("./gpu-alloc");
    const engine = this.#engine;
    byteLengthOf(type, length);
    engine.device.refuseInCapture("alloc()");
    request.call.set(COLLECTIVE.alloc, type, length).flags = ON_GPU;
    return engine.meet(request, allocOnGpu(engine.context, engine.collectives, request.call));
  }

  #bindTransfer(which: 0 | 1, sends: boolean, x: AnyBuffer, peer: number, options: CallOptions | undefined): Request {
    const engine = this.#engine;
    if (engine.isInGroup) return engine.lastingBinder.transfer(engine.newRequest(), sends, x, peer, options);
    return this.#binder.transfer(this.#pair[which], sends, x, peer, options);
  }
}
