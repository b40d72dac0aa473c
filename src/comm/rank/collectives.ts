import { completeCounts, ownCounts } from "../../core/bind";
import { CAPTURED, type Call, COLLECTIVE, REPLAY_CALLS, UNEVEN } from "../../core/call";
import { BuncclError, usageError } from "../../core/error";
import { complete, type Operation, Procedure, type Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/array";
import type { Graph } from "../../cuda/graph";
import { reclaim } from "../../cuda/ipc/reclaim";
import type { Stream } from "../../cuda/stream";
import type { ControlPlane } from "../../job/control/control-plane";
import { survivable } from "../../job/health/failure";
import type { WaitInfo } from "../../job/health/watchdog";
import { OpQueue } from "../../job/progress";
import type { RankBuffers, Transport } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import { lazy } from "../lazy";
import type { CommContext } from "./context";
import { DirectPaths } from "./direct-paths";
import type { DirectPath, GpuPath, Help, PlannedCalls } from "./planned";
import { Request } from "./request";

/** A call that goes direct does not need the helpers, but their loss must not go unnoticed for long. */
const CALLS_BETWEEN_LOOKS = 64;

/** Collective calls that bring their own operation, in the order made. */
export class ControlQueue extends OpQueue<Request> {
  readonly control: ControlPlane;

  constructor(control: ControlPlane) {
    super(control.watchdog, control.ring.shared);
    this.control = control;
  }

  start(request: Request): Operation {
    this.control.begin(request.call);
    return request.operation ?? this.control.matchCall();
  }

  protected get position(): number {
    return this.control.ring.pendingStep;
  }

  protected get waitInfo(): WaitInfo {
    return this.control;
  }
}

/** All of a communicator's collectives, each over the transport that suits its buffers. */
export class Collectives extends ControlQueue implements DirectPath {
  readonly direct: DirectPaths;
  readonly #fewestPlanned: number;
  readonly #hasHelpers: boolean;
  #parts = 0;
  readonly #context: CommContext;
  #planned: PlannedCalls | undefined;
  readonly #streams: Stream[] = [];
  readonly #replays = new WeakMap<Graph, Request>();

  constructor(context: CommContext, help?: Help) {
    super(context.control);
    this.#context = context;
    this.direct = new DirectPaths(context);
    if (help || context.settings.planner) this.#planned = new lazy.planned.PlannedCalls(context, this, help);
    this.#hasHelpers = help?.context !== undefined;
    this.#fewestPlanned = this.#planned?.fewestElements ?? Number.POSITIVE_INFINITY;
  }

  /** With nothing to plan on, it is made only to explain that, or to run a composed program. */
  get planned(): PlannedCalls {
    this.#planned ??= new lazy.planned.PlannedCalls(this.#context, this, undefined);
    return this.#planned;
  }

  closePlanned(): void {
    this.#planned?.close();
  }

  /** Whether a call on host arrays launches kernels. */
  get stagesHostArrays(): boolean {
    return this.direct.hostPath === undefined;
  }

  close(): void {
    this.direct[Symbol.dispose]();
  }

  override start(request: Request): Operation {
    this.control.begin(request.call);
    return request.operation ?? this.startPart(request);
  }

  /** Moves data as a part of the call that has begun. */
  startPart(request: Request): Operation {
    const { call } = request;
    if (this.#hasHelpers && ++this.#parts % CALLS_BETWEEN_LOOKS === 0) this.planned.lookAtHelpers();
    if (call.traits === 0) return this.control.matchCall();
    return (call.count >= this.#fewestPlanned && this.planned.start(request)) || this.startDirect(request);
  }

  protected override get waitInfo(): WaitInfo {
    return this.#planned?.busy ?? this.control;
  }

  startDirect(request: Request): Operation {
    const { call } = request;
    return call.flags === 0 && this.direct.hostPath !== undefined
      ? this.direct.forHost!.start(call, request.buffers)
      : this.#startOther(request);
  }

  *openPath(isOnGpu: boolean): Steps {
    if (!(isOnGpu ? this.direct.forGpu : this.direct.forHost)) yield* this.direct.open(!isOnGpu);
  }

  get gpuFacts(): GpuPath["facts"] | undefined {
    return this.direct.gpuPath?.facts;
  }

  *openGpuPath(): Steps<GpuPath> {
    yield* this.openPath(true);
    return this.direct.gpuPath!;
  }

  #startOther(request: Request): Operation {
    const { call } = request;
    const transport = request.isOnGpu ? this.direct.forGpu : this.direct.forHost;
    const isReady = transport !== undefined && !(call.flags & CAPTURED) && !needsCounts(call);
    return isReady ? this.#startOn(transport, request) : new Procedure(this.#prepareAndRun(request));
  }

  *#prepareAndRun(request: Request): Steps {
    const { call, isOnGpu } = request;
    if (needsCounts(call)) yield* this.#shareCounts(call);
    yield* this.openPath(isOnGpu);
    const route = this.direct.gpuPath?.route;
    if (call.flags & CAPTURED && (route === "mpi" || route === "staged")) {
      yield* complete(this.control.matchCall());
      throw survivable(
        usageError(`The ${route} transport works on the host, so it cannot be part of a graph. Use nccl or ipc.`),
      );
    }
    yield* complete(this.#startOn((isOnGpu ? this.direct.forGpu : this.direct.forHost)!, request));
  }

  #startOn(transport: Transport, { call, buffers, isOnGpu }: Request): Operation {
    if (isOnGpu) {
      this.orderOnGpu(buffers);
    } else if (this.stagesHostArrays) {
      buffers.stream = this.direct.hostStream;
      this.#enter(buffers.stream);
    }
    return transport.start(call, buffers);
  }

  orderOnGpu({ input, output, stream }: RankBuffers): void {
    if (stream.capture) this.#addReplayStep(stream.capture);
    this.#enter(stream);
    (input as DeviceArray | undefined)?.order.startOn(stream);
    (output as DeviceArray | undefined)?.order.startOn(stream);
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
