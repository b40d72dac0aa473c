import { Call, COLLECTIVE, describeCall, ON_GPU } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation, Procedure, type Steps } from "../../core/operation";
import type { TransportName } from "../../core/transports";
import type { DeviceArray } from "../../cuda/array";
import { reclaim } from "../../cuda/ipc/reclaim";
import type { Stream } from "../../cuda/stream";
import type { ControlPlane } from "../../job/control/control-plane";
import type { WaitInfo, Watchdog } from "../../job/health/watchdog";
import { RequestPool } from "../../mpi/requests";
import type { NcclHandle } from "../../nccl/handle";
import type { Schedule } from "../../plan/schedule/format";
import { GpuP2pChannel, MpiP2pChannel, ShmP2pChannel } from "../../transport/p2p/channels";
import { MPI_LINGER_MS, PeerConnection } from "../../transport/p2p/peer-connection";
import { Executor, type ExecutorBackend, type P2pChannel } from "../../transport/schedule/executor";
import { GpuLocalOps, type LocalOp, performOnHost } from "../../transport/schedule/local-op";
import type { RankSchedule } from "../../transport/schedule/rank-schedule";
import { RankSchedules } from "../../transport/schedule/rank-schedules";
import { enqueueRounds } from "../../transport/schedule/rounds";
import type { GpuFacts, Route } from "../../transport/select";
import type { RankBuffers } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { CommContext } from "./context";
import { routeOfHop } from "./hop-routes";

/**
 * The ranks that run schedules together: a communicator's members, and then any helpers. Their context is their own,
 * so that a schedule's messages never meet the caller's sends and receives.
 */
export class ScheduleComm implements WaitInfo, ExecutorBackend {
  readonly context: CommContext;
  readonly control: ControlPlane;
  readonly watchdog: Watchdog;
  /** By peer, the bytes sent so far. */
  readonly sent: Float64Array;
  /** The call that its ranks' steps stand for, all through its life. */
  readonly standingCall: Call;
  /** The call under way. A helper that waits for one has none, and no deadline. */
  call: Call | undefined;
  readonly #connections = new Map<number, PeerConnection>();
  readonly #channels = new Map<string, P2pChannel>();
  readonly #owned = new DisposableStack();
  readonly #schedules: (RankSchedules | undefined)[] = [];
  #gpu: { readonly facts: readonly GpuFacts[]; readonly localOps: GpuLocalOps } | undefined;
  #pool: RequestPool | undefined;
  #usesMpi = false;
  #hasRings = false;
  #nccl: NcclHandle | undefined;
  #executor: Executor | undefined;
  /** Where its local operations run, if they are on the GPU. */
  #stream: Stream | undefined;

  /** A failure here is one in the members' own communicator too, and the other way round. */
  constructor(context: CommContext, members?: Watchdog) {
    const { control } = context;
    this.context = context;
    this.control = control;
    this.watchdog = control.watchdog;
    this.sent = new Float64Array(control.members.size);
    this.standingCall = new Call(control.members.size).set(COLLECTIVE.subset);
    this.#pool = context.anyMpi && new RequestPool();
    control.begin(this.standingCall);
    this.watchdog.names ??= members?.names;
    // Spinning on one channel would keep the others waiting.
    control.ring.shared.spins = 0;
    members?.onFailure.push((failure) => this.#owned.disposed || this.watchdog.fail(failure));
    this.watchdog.onFailure.push((failure) => members?.fail(failure));
  }

  get slack(): number {
    return this.call ? this.control.slack : Number.POSITIVE_INFINITY;
  }

  get isSlow(): boolean {
    return this.#executor?.isSlow ?? false;
  }

  get linger(): number {
    return this.#executor && this.#usesMpi ? MPI_LINGER_MS : 0;
  }

  awaited(): number[] {
    return this.#executor?.awaited() ?? (this.call ? this.control.awaited() : []);
  }

  describe(): string {
    return this.call ? describeCall(this.call.code, this.call.count) : "a subset";
  }

  /** Runs a planned collective. A helper has no buffers. */
  *runPlanned(schedule: Schedule, call: Call, buffers: RankBuffers | undefined): Steps {
    const { rank } = this.control.members;
    const isOnGpu = (call.flags & ON_GPU) !== 0;
    if (isOnGpu) yield* this.openGpu();
    else if (this.control.members.spansMachines) yield* this.openMpi();
    const device = isOnGpu ? this.context.gpu.device : undefined;
    this.#schedules[Number(isOnGpu)] ??= this.#owned.use(new RankSchedules(rank, device));
    const schedules = this.#schedules[Number(isOnGpu)]!;
    // A GPU that is full says so before anything is sent, so that the members can still go direct.
    if (isOnGpu && !this.#hasRings) yield* this.control.allGatherResults(() => void schedules.rings());
    this.#hasRings ||= isOnGpu;
    const rankSchedule = schedules.bind(schedule, call, buffers);
    const stream = device && (buffers?.stream ?? device.stream);
    if (stream && !buffers) takeTurn([stream]);
    try {
      if (stream && this.context.settings.transport === "nccl") yield* this.enqueue(rankSchedule, stream);
      else yield* this.run(rankSchedule, stream);
    } finally {
      rankSchedule.buffers = [];
    }
  }

  /** By rank, once a schedule has run on the GPU. */
  get gpuFacts(): readonly GpuFacts[] | undefined {
    return this.#gpu?.facts;
  }

  /** Every rank runs it before its first schedule on the GPU. */
  *openGpu(): Steps {
    if (this.#gpu) return;
    const { context } = this;
    let facts = yield* context.gatherFacts(false, "auto", context.anyMpi);
    try {
      if (!context.anyMpi && context.job.mpiOnDemand) context.routeAmong(facts);
    } catch (error) {
      if (context.needsMpiAfter(error, false)) yield* this.openMpi();
      facts = yield* context.gatherFacts(false, "auto", context.anyMpi);
    }
    this.#gpu = { facts, localOps: new GpuLocalOps(context.gpu.device) };
  }

  /** Every rank runs it before its first schedule that may go through MPI. */
  *openMpi(): Steps {
    yield* this.context.openMpi();
    this.#pool ??= this.context.anyMpi && new RequestPool();
  }

  /** Throws on every rank if NCCL cannot join them. */
  checkNccl(): void {
    this.context.routeAmong(this.#gpu!.facts, { wanted: "nccl" });
  }

  /** Puts this rank's schedule on a stream as NCCL's sends and receives. */
  *enqueue(rankSchedule: RankSchedule, stream: Stream): Steps {
    const { localOps } = this.#gpu!;
    if (!this.#nccl) this.checkNccl();
    this.#nccl ??= yield* this.context.openNccl();
    this.#enter(rankSchedule, stream);
    enqueueRounds([{ rankSchedule, stream, localOps, handle: this.#nccl, sent: this.sent }]);
  }

  /** Drives this rank's schedule to its end: on the host, or on the GPU after the work that is on `stream`. */
  *run(rankSchedule: RankSchedule, stream: Stream | undefined): Steps {
    const localOps = this.#gpu?.localOps;
    if (stream) {
      for (const op of rankSchedule.operators) localOps!.load(rankSchedule.type, op);
      this.#enter(rankSchedule, stream);
      yield* stream.passed();
    }
    this.#stream = stream;
    this.#executor = new Executor(rankSchedule, this);
    try {
      yield this.#executor;
    } finally {
      this.#executor = this.#stream = undefined;
      this.control.ring.shared.isPaced = false;
      this.#pool?.abandon();
      // After a failure, copies may still be running, and freeing the buffers must wait for them.
      for (const channel of this.#channels.values())
        if (stream && channel instanceof GpuP2pChannel && channel.isBusy) stream.waitFor(channel.stream);
    }
  }

  poll(): void {
    // One long message through shared memory must not keep the other channels waiting.
    this.control.ring.shared.isPaced = true;
    this.#pool?.poll();
  }

  perform(localOp: LocalOp): Operation {
    const stream = this.#stream;
    if (stream) this.#gpu!.localOps.enqueue(localOp, stream);
    else performOnHost(localOp);
    return stream ? new Procedure(stream.passed()) : FINISHED;
  }

  /** One end of the way to or from a peer. Left out, the transport is the communicator's own. */
  channel(
    peer: number,
    sends: boolean,
    transport: string | undefined,
    isOnGpu = this.#stream !== undefined,
  ): P2pChannel {
    return this.#channels.getOrInsertComputed(`${peer} ${sends} ${transport} ${isOnGpu}`, () => {
      const { control, shm, layout, anyMpi: mpi, prefersMpi } = this.context;
      const isLocal = control.members.localRankOf(peer) >= 0;
      const route = isOnGpu ? this.routeTo(peer, transport as TransportName | undefined) : undefined;
      const named = transport === undefined ? prefersMpi : transport === "mpi" || (transport === "staged" && !!mpi);
      const overMpi = route === "mpi" || (route !== "nccl" && (named || !isLocal));
      if (transport === "shm" && !isLocal)
        throw this.#unreachable(peer, "The shm transport works only within one machine");
      if (overMpi && !mpi) throw this.#unreachable(peer, "This job has no MPI. Start it with mpirun");
      this.#usesMpi ||= overMpi;
      const connect = (): PeerConnection =>
        new PeerConnection(control, shm.context, layout, peer, sends, overMpi ? mpi : undefined);
      // There is one way through shared memory for each peer and direction, whatever uses it.
      const connection = overMpi ? connect() : this.#connections.getOrInsertComputed(2 * peer + Number(sends), connect);
      if (route) return this.#owned.use(new GpuP2pChannel(this.context.gpu, connection, route));
      return overMpi ? new MpiP2pChannel(mpi!, this.#pool!, peer, sends) : new ShmP2pChannel(connection);
    });
  }

  close(): void {
    using stack = new DisposableStack();
    stack.defer(() => this.context.close());
    stack.use(this.#owned);
    this.context.leave();
  }

  routeTo(peer: number, transport: TransportName = this.context.settings.transport): Route {
    const pair = this.#gpu!.facts.filter(({ rank }) => rank === this.control.members.rank || rank === peer);
    try {
      return routeOfHop(this.context, pair, transport);
    } catch (error) {
      // Only these two ranks have seen it, so it is not one that the communicator survives by itself.
      throw this.#unreachable(peer, (error as BuncclError).message.replace(/\.$/, ""));
    }
  }

  #unreachable(peer: number, why: string): BuncclError {
    const ranks = [this.control.members.rank, peer].map((rank) => this.watchdog.nameOf(rank)).sort((a, b) => a - b);
    return new BuncclError("unavailable", `Ranks ${ranks.join(" and ")} cannot send to each other. ${why}.`, { ranks });
  }

  #enter({ scratch }: RankSchedule, stream: Stream): void {
    reclaim();
    this.context.gpu.watch(stream);
    (scratch.array as DeviceArray | undefined)?.order.startOn(stream);
  }
}
