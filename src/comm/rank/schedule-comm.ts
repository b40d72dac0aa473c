import { Call, COLLECTIVE, describeCall, ON_GPU } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation, Procedure, type Steps } from "../../core/operation";
import { infoOf, type TransportChoice, type TransportName } from "../../core/transports";
import { type DeviceArray, reclaim, type Stream } from "../../cuda/internal";
import { GpuLocalOps } from "../../cuda/kernels/schedule";
import type { ControlPlane } from "../../job/control/control-plane";
import type { WaitInfo, Watchdog } from "../../job/health/watchdog";
import type { Schedule } from "../../plan/schedule/format";
import type { LocalOp } from "../../plan/schedule/local-op";
import type { GpuFacts } from "../../transport/gpu-facts";
import { GpuTransfers } from "../../transport/p2p/gpu";
import type { PeerConnection } from "../../transport/p2p/peer-connection";
import { moduleOf } from "../../transport/registry";
import { GpuP2pChannel, HostP2pChannel } from "../../transport/schedule/channels";
import { Executor, type ExecutorBackend, type P2pChannel } from "../../transport/schedule/executor";
import { performOnHost } from "../../transport/schedule/local-op";
import type { EnqueuedRank, RankSchedule } from "../../transport/schedule/rank-schedule";
import { RankSchedules } from "../../transport/schedule/rank-schedules";
import { chooseHostRoute } from "../../transport/select";
import { chooseGpuRoute, findGpuRoute, gatherFacts } from "../../transport/select-gpu";
import type { HostChannel, RankBuffers } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { CommContext } from "./context";

/** The transport of a plan's hop between two GPUs. It throws `unavailable` if there is none. */
export function routeOfHop(context: CommContext, pair: readonly GpuFacts[], wanted = context.wanted): TransportName {
  return chooseGpuRoute(context, pair, { wanted, hasMpi: context.hasMpi, isHop: true }).name;
}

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
  readonly #polls = new Set<() => void>();
  #linger = 0;
  #hasRings = false;
  readonly #enqueuers = new Map<TransportName, (rank: EnqueuedRank) => void>();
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
    control.begin(this.standingCall);
    this.watchdog.names ??= members?.names;
    // Spinning on one channel would keep the others waiting.
    control.ring.shared.spins = 0;
    members?.onFailure.push((failure) => this.#owned.disposed || this.watchdog.fail(failure));
    this.watchdog.onFailure.push((failure) => members?.fail(failure));
    if (members) this.watchdog.link(members);
  }

  get slack(): number {
    return this.call ? this.control.slack : Number.POSITIVE_INFINITY;
  }

  get isSlow(): boolean {
    return this.#executor?.isSlow ?? false;
  }

  get linger(): number {
    return this.#executor ? this.#linger : this.control.linger;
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
    else if (this.control.members.spansMachines && !this.context.hasUcx) yield* this.context.openMpi();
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
      yield* this.run(rankSchedule, stream, stream && this.enqueuerOf(["auto"]));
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
    // A search for a route starts MPI if it finds no other.
    const route =
      !context.hasMpi && context.job.mpiOnDemand ? yield* findGpuRoute(context, context, "auto") : undefined;
    const facts = route?.facts ?? (yield* gatherFacts(context, context, "auto"));
    this.#gpu = { facts, localOps: new GpuLocalOps(context.gpu.device) };
  }

  /**
   * The transport that puts a whole schedule on a stream, if all its hops name one that does. It throws on every rank if
   * that cannot join them.
   */
  enqueuerOf(transports: readonly TransportChoice[]): TransportName | undefined {
    const { context } = this;
    const [name, ...others] = new Set(transports.map((each) => (each === "auto" ? context.wanted : each)));
    if (others.length > 0 || !infoOf(name) || !moduleOf(name as TransportName).gpu?.openSchedules) return undefined;
    return chooseGpuRoute(context, this.#gpu!.facts, { wanted: name!, hasMpi: context.hasMpi }).name;
  }

  /** Runs this rank's schedule: on the host, or on the GPU after the work that is on `stream`. Without an `enqueuer`, to its end. */
  *run(rankSchedule: RankSchedule, stream: Stream | undefined, enqueuer?: TransportName): Steps {
    if (enqueuer) {
      const enqueue = this.#enqueuers.get(enqueuer) ?? (yield* moduleOf(enqueuer).gpu!.openSchedules!(this.context));
      this.#enqueuers.set(enqueuer, enqueue);
      this.#enter(rankSchedule, stream!);
      return enqueue({ rankSchedule, stream: stream!, localOps: this.#gpu!.localOps, sent: this.sent });
    }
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
      // After a failure, copies may still be running, and freeing the buffers must wait for them.
      for (const channel of this.#channels.values())
        if (stream && channel instanceof GpuP2pChannel && channel.isBusy) stream.waitFor(channel.transfers.stream);
    }
  }

  poll(): void {
    // One long message through shared memory must not keep the other channels waiting.
    this.control.ring.shared.isPaced = true;
    for (const poll of this.#polls) poll();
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
      const { context } = this;
      const wanted = (transport ?? context.wanted) as TransportChoice;
      // There is one ring for each peer and direction, whatever uses it.
      const connection = this.#connections.getOrInsertComputed(2 * peer + Number(sends), () =>
        context.connect(peer, sends),
      );
      connection.mpi ??= context.mpi && { handle: context.mpi, rank: peer };
      const host = chooseHostRoute(wanted, { ...context.site, isLocal: connection.ring !== undefined })?.name;
      const onGpu = isOnGpu ? this.#routeTo(peer, wanted) : undefined;
      if (!host && !onGpu) {
        const isConfined = infoOf(wanted)?.reach === "machine";
        const why = isConfined
          ? `The ${wanted} transport works only within one machine`
          : wanted === "mpi"
            ? "This job has no MPI. Start it with mpirun"
            : "This job has neither MPI nor UCX. Install UCX, or start it with mpirun";
        throw this.#unreachable(peer, why);
      }
      if (!onGpu) return new HostP2pChannel(host!, connection, this.#connect(host!, connection));
      const below = infoOf(onGpu)!.onStream ? undefined : this.#connect(host!, connection);
      return new GpuP2pChannel(this.#owned.use(new GpuTransfers(onGpu, context.gpu, connection, () => below!)));
    });
  }

  close(): void {
    using stack = new DisposableStack();
    stack.defer(() => this.context.close());
    stack.use(this.#owned);
    this.context.leave();
  }

  #connect(name: TransportName, connection: PeerConnection): HostChannel {
    const channel = moduleOf(name).host!.connect(this.context, connection, true);
    if (channel.poll) this.#polls.add(channel.poll);
    this.#linger = Math.max(this.#linger, channel.linger ?? 0);
    return channel;
  }

  #routeTo(peer: number, transport: TransportChoice): TransportName {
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
