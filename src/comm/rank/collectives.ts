import { completeCounts, ownCounts } from "../../core/bind";
import { CAPTURED, type Call, COLLECTIVE, REPLAY_CALLS, UNEVEN } from "../../core/call";
import { BuncclError, usageError } from "../../core/error";
import { complete, type NativeOperation, type Operation, Procedure, runNow, type Steps } from "../../core/operation";
import { isDefined } from "../../core/operator";
import { KiB } from "../../core/size";
import { infoOf, STREAM_TRANSPORTS } from "../../core/transports";
import { type DeviceArray, type Graph, reclaim, type Stream } from "../../cuda/internal";
import type { ControlPlane } from "../../job/control/control-plane";
import { survivable } from "../../job/health/failure";
import type { WaitInfo } from "../../job/health/watchdog";
import { OpQueue } from "../../job/progress";
import { matched } from "../../transport/matched";
import type { FastCollective, GpuAllocator, RankBuffers, Transport } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { Selector } from "../select/selector";
import { confirmOther, takeOver } from "./ahead";
import type { CommContext } from "./context";
import type { DefinedCalls } from "./defined";
import type { Help, PlannedCalls } from "./planned";
import { Request } from "./request";

/** A call that goes direct does not need the helpers, but their loss must not go unnoticed for long. */
const CALLS_BETWEEN_LOOKS = 64;
/** Our own kernels would have to copy a longer message in an allocator's memory, which was not timed. */
const UNEXPORTED_BYTES = 128 * KiB;

/** Collective calls that bring their own operation, in the order made. */
export class ControlQueue extends OpQueue<Request> {
  readonly control: ControlPlane;
  readonly #waitInfo: WaitInfo;

  constructor(control: ControlPlane, waitInfo: WaitInfo = control) {
    super(control.watchdog, control.ring.shared);
    this.control = control;
    this.#waitInfo = waitInfo;
  }

  start(request: Request): Operation {
    if (!request.hasBegun) this.control.begin(request.call);
    return request.operation ?? this.control.matchCall();
  }

  protected get position(): number {
    return this.control.ring.pendingStep;
  }

  protected get waitInfo(): WaitInfo {
    return this.#waitInfo;
  }
}

/** All of a communicator's collectives, in the order made. Each is given to the transport that is chosen for it. */
export class Collectives extends ControlQueue {
  readonly help: Help | undefined;
  /** It is opened by the first `alloc` on the GPU. */
  allocator: GpuAllocator | undefined;
  readonly #context: CommContext;
  /** The transport for host arrays, if there is nothing to choose. Such a job loads no selector. */
  readonly #host: Transport | undefined;
  /** For host arrays and for GPU buffers. */
  readonly #selectors: (Selector<RankBuffers> | undefined)[] = [];
  #planned: PlannedCalls | undefined;
  #defined: DefinedCalls | undefined;
  #parts = 0;
  /** Where host arrays go through the GPU. */
  #hostStream: Stream | undefined;
  readonly #streams: Stream[] = [];
  readonly #replays = new WeakMap<Graph, Request>();

  constructor(context: CommContext, help?: Help) {
    super(context.control);
    this.help = help;
    this.#context = context;
    const hasChoice = help || context.settings.planner || context.hostTimings;
    this.#host = !hasChoice && context.hostTransport ? matched(context.control, context.hostTransport) : undefined;
    // Helpers are watched from the start.
    if (help) void this.planned;
  }

  get planned(): PlannedCalls {
    this.#planned ??= new (require("./planned") as typeof import("./planned")).PlannedCalls(this.#context, this.help);
    return this.#planned;
  }

  closePlanned(): void {
    this.#planned?.close();
  }

  close(): void {
    this.#hostStream?.close();
  }

  /** Whether a call on host arrays may launch kernels. */
  get stagesHostArrays(): boolean {
    return this.#context.hostRoute === undefined || this.#hostStream !== undefined;
  }

  selector(isOnGpu: boolean): Selector<RankBuffers> {
    return this.#selectors[Number(isOnGpu)] ?? this.#openSelector(isOnGpu);
  }

  override start(request: Request): Operation {
    if (!request.hasBegun) this.control.begin(request.call);
    return request.native ?? request.operation ?? this.startPart(request);
  }

  protected override toNative({ call, buffers }: Request, started: Operation | undefined): NativeOperation | undefined {
    // A wait for the GPU looks at the ring until the calls that ran ahead have matched.
    if (this.control.isAhead || needsCounts(call)) return undefined;
    return this.#host?.lend?.(this.control, call, buffers, started);
  }

  openFastPath(): FastCollective | undefined {
    return this.#host?.openFastPath?.(this.control);
  }

  /** Moves data as a part of the call that has begun. */
  startPart(request: Request): Operation {
    const { call } = request;
    if (call.flags === 0 && call.traits !== 0 && this.#host !== undefined)
      return isDefined(call.op) ? this.#startOn(this.#host, request) : this.#host.start(call, request.buffers);
    if (this.help?.context && ++this.#parts % CALLS_BETWEEN_LOOKS === 0) this.planned.lookAtHelpers();
    if (call.traits === 0) return this.control.matchCall();
    if (request.isOnGpu && this.allocator && !needsCounts(call)) return new Procedure(this.#preferAllocator(request));
    return this.#select(request);
  }

  *#preferAllocator(request: Request): Steps {
    const allocator = this.allocator!;
    const [{ call }, selector] = [request, this.selector(true)];
    const agrees = (yield* allocator.agree(request.buffers)) && !selector.isPlanned(call);
    if (agrees && allocator.suits(call)) yield this.#startOn(allocator.transport, request);
    else if (agrees && call.bytes > UNEXPORTED_BYTES) yield this.#startOn(selector.default!.transport, request);
    else yield this.#select(request);
  }

  #select(request: Request): Operation {
    const { call } = request;
    const selector = this.selector(request.isOnGpu);
    const isPlain = !(call.flags & CAPTURED || needsCounts(call) || selector.isPlanned(call));
    const transport = isPlain ? selector.pick(call) : undefined;
    return transport ? this.#startOn(transport, request) : new Procedure(this.#settleAndRun(selector, request));
  }

  protected override get waitInfo(): WaitInfo {
    return this.#planned?.busy ?? this.control;
  }

  #openSelector(isOnGpu: boolean): Selector<RankBuffers> {
    const { openSelector } = require("./transports") as typeof import("./transports");
    const selector = openSelector(this.#context, this, isOnGpu);
    this.#selectors[Number(isOnGpu)] = selector;
    // Transports for host arrays open without a step.
    if (!isOnGpu && this.#context.hostRoute) runNow(selector.open());
    return selector;
  }

  *#settleAndRun(selector: Selector<RankBuffers>, request: Request): Steps {
    const { call } = request;
    if (needsCounts(call)) yield* this.#shareCounts(call);
    const transport = yield* selector.settle(call);
    if (call.flags & CAPTURED && !infoOf(transport.name)?.onStream) {
      yield* complete(this.control.matchCall());
      const remedy = `Use ${STREAM_TRANSPORTS.join(" or ")}.`;
      throw survivable(
        usageError(`The ${transport.name} transport works on the host, so it cannot be part of a graph. ${remedy}`),
      );
    }
    const isPlanned = selector.isPlanned(call);
    try {
      yield* complete(this.#startOn(transport, request));
    } catch (error) {
      if (!isPlanned) throw error;
      selector.dropPlans(error);
      yield* complete(this.#startOn(yield* selector.settle(call), request));
    }
  }

  #startOn(transport: Transport, { call, buffers, isOnGpu }: Request): Operation {
    if (isOnGpu) {
      this.orderOnGpu(buffers);
    } else if (infoOf(transport.name)?.onStream) {
      buffers.stream = this.#hostStream ??= this.#context.gpu.device.createStream();
      this.#enter(buffers.stream);
    }
    if (!isDefined(call.op)) return transport.start(call, buffers);
    this.#defined ??= new (require("./defined") as typeof import("./defined")).DefinedCalls(this.control);
    return this.#defined.start(transport, call, buffers, isOnGpu);
  }

  /** Puts a call on GPU buffers after their earlier uses, and after the collectives before it. */
  orderOnGpu({ input, output, stream }: RankBuffers): void {
    takeOver(this.#context);
    if (stream.capture) this.#addReplayStep(stream.capture);
    this.#enter(stream);
    (input as DeviceArray | undefined)?.allocation.order.startOn(stream);
    if (output !== input) (output as DeviceArray | undefined)?.allocation.order.startOn(stream);
  }

  #enter(stream: Stream): void {
    reclaim();
    this.#streams[0] = stream;
    takeTurn(this.#streams);
    if (!stream.capture) this.#context.gpu.watch(stream);
  }

  /** A launch is a collective too, so that no rank's kernels wait for a peer that has gone, or launched another graph. */
  #addReplayStep(graph: Graph): void {
    const { calls, members } = this.control;
    const replay = this.#replays.getOrInsertComputed(graph, () => new Request(members.size));
    replay.call.set(COLLECTIVE.replay, undefined, (replay.call.count || calls * REPLAY_CALLS) + 1);
    graph.dependOn(this.#context.gpu, (stream) => {
      this.control.watchdog.check();
      confirmOther(this.#context);
      replay.after = lastGpuCollective.request;
      this.run(replay);
      this.#enter(stream);
    });
  }

  *#shareCounts(call: Call): Steps {
    const own = ownCounts(call, this.control.members.rank);
    const all = yield* this.control.gather(new Uint8Array(own.buffer));
    const disagreement = completeCounts(
      call,
      all.map((bytes) => new Float64Array(Uint8Array.from(bytes).buffer)),
    );
    if (disagreement) throw new BuncclError("mismatch", disagreement.text, { ranks: disagreement.ranks });
  }
}

function needsCounts({ flags, collective }: Call): boolean {
  return (flags & UNEVEN) !== 0 && collective === COLLECTIVE.allToAll;
}

/**
 * The last asynchronous collective that will launch kernels, in any communicator. The next waits for it, so that
 * every rank launches in the order of its calls.
 */
export const lastGpuCollective: { request: Request | undefined } = { request: undefined };
