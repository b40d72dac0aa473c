import { completeCounts, ownCounts } from "../core/bind";
import { CAPTURED, type Call, COLLECTIVE, REPLAY_CALLS, UNEVEN } from "../core/call";
import { BuncclError, usageError } from "../core/error";
import { complete, type Operation, Procedure, type Steps } from "../core/operation";
import type { DeviceArray } from "../cuda/array";
import type { Graph } from "../cuda/graph";
import { sweep } from "../cuda/ipc/sweep";
import type { Stream } from "../cuda/stream";
import type { Control } from "../job/control";
import { survivable } from "../job/failure";
import { Track } from "../job/track";
import type { Stall } from "../job/watch";
import { Agreed } from "../transport/agreed";
import { IpcJobTransport } from "../transport/ipc/job";
import { MachinesTransport } from "../transport/machines";
import { MpiTransport } from "../transport/mpi";
import { forOneRank, NcclTransport } from "../transport/nccl";
import { StagedTransport } from "../transport/staged";
import type { RankBuffers, Transport } from "../transport/transport";
import type { Connection } from "./connection";
import { takeTurn } from "./launch-order";
import { type DirectPath, type GpuPath, type Help, PlannedCalls } from "./planned/member";
import { Request } from "./request";

/** A call that goes direct does not need the helpers, but their loss must not go unnoticed for long. */
const CALLS_BETWEEN_LOOKS = 64;

/** Collective calls that bring their own operation, in the order made. */
export class Meetings extends Track<Request> {
  readonly control: Control;

  constructor(control: Control) {
    super(control.watch, control.board.commons);
    this.control = control;
  }

  start(request: Request): Operation {
    this.control.begin(request.call);
    return request.operation ?? this.control.agree();
  }

  protected get position(): number {
    return this.control.board.pendingStep;
  }

  protected get stall(): Stall {
    return this.control;
  }
}

/** All of a communicator's collectives, each over the transport that suits its buffers. */
export class Collectives extends Meetings implements DirectPath {
  readonly planned: PlannedCalls;
  readonly #fewestPlanned: number;
  readonly #hasHelpers: boolean;
  readonly #connection: Connection;
  /** For host arrays, after the ranks have agreed. There is none between machines without MPI. */
  readonly #hostPath: Transport | undefined;
  #forHost: Transport | undefined;
  #forGpu: Transport | undefined;
  /** What GPU buffers take, once it is known. */
  #gpuPath: GpuPath | undefined;
  #nccl: Transport | undefined;
  /** Where host arrays go through NCCL. */
  #hostStream!: Stream;
  readonly #owned = new DisposableStack();
  readonly #streams: Stream[] = [];
  readonly #replays = new WeakMap<Graph, Request>();

  constructor(connection: Connection, help?: Help) {
    const { control, shm, mpi, speakers } = connection;
    super(control);
    this.#connection = connection;
    if (mpi && connection.prefersMpi) this.#hostPath = new MpiTransport(mpi);
    else if (mpi)
      this.#hostPath = new MachinesTransport(
        control.members,
        shm,
        new MpiTransport(mpi),
        speakers && new MpiTransport(speakers),
      );
    else if (!control.members.spansMachines) this.#hostPath = shm;
    this.#forHost = this.#hostPath === shm ? shm : this.#hostPath && new Agreed(control, this.#hostPath);
    this.planned = new PlannedCalls(connection, this, help);
    this.#hasHelpers = help?.connection !== undefined;
    this.#fewestPlanned = this.planned.fewestElements;
  }

  /** The transports in use for host arrays and for GPU buffers. One that no call has needed yet may be unknown. */
  get transports(): { host: string | undefined; gpu: string | undefined } {
    return { host: this.#hostPath?.name ?? (this.#forHost && "nccl"), gpu: this.#gpuPath?.route };
  }

  /** Whether a call on host arrays launches kernels. */
  get stagesHostArrays(): boolean {
    return this.#hostPath === undefined;
  }

  close(): void {
    this.#owned.dispose();
  }

  override start(request: Request): Operation {
    const { call } = request;
    this.control.begin(call);
    if (request.operation !== undefined) return request.operation;
    if (this.#hasHelpers && this.control.calls % CALLS_BETWEEN_LOOKS === 0) this.planned.lookAtHelpers();
    if (call.traits === 0) return this.control.agree();
    return (call.count >= this.#fewestPlanned && this.planned.start(request)) || this.startDirect(request);
  }

  protected override get stall(): Stall {
    return this.planned.busy ?? this.control;
  }

  startDirect(request: Request): Operation {
    const { call } = request;
    return call.marks === 0 && this.#hostPath !== undefined
      ? this.#forHost!.start(call, request.buffers)
      : this.#startOther(request);
  }

  *openGpuPath(): Steps<GpuPath> {
    if (!this.#forGpu) yield* this.#openGpuPath(false);
    return this.#gpuPath!;
  }

  #startOther(request: Request): Operation {
    const { call } = request;
    const transport = request.isOnGpu ? this.#forGpu : this.#forHost;
    const isReady = transport !== undefined && !(call.marks & CAPTURED) && !needsCounts(call);
    return isReady ? this.#startOn(transport, request) : new Procedure(this.#prepareAndRun(request));
  }

  *#prepareAndRun(request: Request): Steps {
    const { call, isOnGpu } = request;
    if (needsCounts(call)) yield* this.#shareCounts(call);
    if (!(isOnGpu ? this.#forGpu : this.#forHost)) yield* this.#openGpuPath(!isOnGpu);
    const route = this.#gpuPath?.route;
    if (call.marks & CAPTURED && (route === "mpi" || route === "staged")) {
      yield* complete(this.control.agree());
      throw survivable(
        usageError(`The ${route} transport works on the host, so it cannot be part of a graph. Use nccl or ipc.`),
      );
    }
    yield* complete(this.#startOn((isOnGpu ? this.#forGpu : this.#forHost)!, request));
  }

  #startOn(transport: Transport, { call, buffers, isOnGpu }: Request): Operation {
    if (isOnGpu) {
      this.orderOnGpu(buffers);
    } else if (this.stagesHostArrays) {
      buffers.stream = this.#hostStream;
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
    sweep();
    this.#streams[0] = stream;
    takeTurn(this.#streams);
    if (!stream.capture) this.#connection.gpu.watch(stream);
  }

  /** A launch is a collective too, so that no rank's kernels wait for a peer that has gone, or launched another graph. */
  #addReplayStep(graph: Graph): void {
    const { calls, members } = this.control;
    const replay = this.#replays.getOrInsertComputed(graph, () => new Request(members.size));
    replay.call.set(COLLECTIVE.replay, undefined, (replay.call.count || calls * REPLAY_CALLS) + 1);
    graph.dependOn(this.#connection.gpu, (stream) => {
      this.control.watch.check();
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

  *#openGpuPath(forHostArrays: boolean): Steps {
    const connection = this.#connection;
    const { control } = this;
    const { rank } = control.members;
    const facts = yield* connection.gatherFacts(forHostArrays);
    const { route, sharesGpus } = connection.routeAmong(facts);
    const { gpu } = connection;
    const own = (transport: Transport): Transport => this.#owned.adopt(transport, () => transport.close());
    const agreed = (transport: Transport): Transport => new Agreed(control, own(transport));

    if (route === "nccl") this.#nccl ??= own(forOneRank(new NcclTransport([yield* connection.openNccl()])));
    if (forHostArrays) {
      this.#hostStream = this.#owned.use(gpu.device.createStream());
      this.#forHost = agreed(new StagedTransport(gpu.device, rank, "gpu", this.#nccl!));
      return;
    }
    if (route === "nccl") this.#forGpu = new Agreed(control, this.#nccl!);
    else if (route === "ipc") this.#forGpu = own(yield* IpcJobTransport.open(gpu, sharesGpus));
    else if (route === "mpi") this.#forGpu = agreed(new MpiTransport(connection.mpi!, gpu.device));
    else this.#forGpu = agreed(new StagedTransport(gpu.device, rank, "pinned", this.#hostPath!));
    this.#gpuPath = { route, sharesGpus, facts };
  }
}

function needsCounts({ marks, collective }: Call): boolean {
  return (marks & UNEVEN) !== 0 && collective === COLLECTIVE.allToAll;
}

/**
 * The last asynchronous collective that will launch kernels, in any communicator. The next waits for it, so that
 * every rank launches in the order of its calls.
 */
export const lastGpuCollective: { request: Request | undefined } = { request: undefined };

/** The calls of `init` that have not ended. */
export const pendingInits = { count: 0 };
