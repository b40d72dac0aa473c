import { Call, COLLECTIVE, describeCall, ON_GPU } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation, Procedure, type Steps } from "../../core/operation";
import type { TransportName } from "../../core/transports";
import type { DeviceArray } from "../../cuda/array";
import { sweep } from "../../cuda/ipc/reclaim";
import type { Stream } from "../../cuda/stream";
import type { Control } from "../../job/control/control-plane";
import type { Stall, Watch } from "../../job/health/watchdog";
import { RequestPool } from "../../mpi/requests";
import type { NcclHandle } from "../../nccl/handle";
import type { Schedule } from "../../plan/schedule/format";
import { GpuWire, MpiWire, ShmWire } from "../../transport/p2p/channels";
import { Link, MPI_LINGER_MS } from "../../transport/p2p/peer-connection";
import { Executor, type Means, type Wire } from "../../transport/schedule/executor";
import { GpuJobs, type Job, performOnHost } from "../../transport/schedule/local-op";
import type { Part } from "../../transport/schedule/rank-schedule";
import { PlannedParts } from "../../transport/schedule/rank-schedules";
import { enqueueRounds } from "../../transport/schedule/rounds";
import type { GpuFacts, Route } from "../../transport/select";
import type { RankBuffers } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { Connection } from "./context";
import { routeOfHop } from "./hop-routes";

/**
 * The ranks that run schedules together: a communicator's members, and then any helpers. Their connection is their own,
 * so that a schedule's messages never meet the caller's sends and receives.
 */
export class Team implements Stall, Means {
  readonly connection: Connection;
  readonly control: Control;
  readonly watch: Watch;
  /** By peer, the bytes sent so far. */
  readonly sent: Float64Array;
  /** The call that its ranks' steps stand for, all through its life. */
  readonly meeting: Call;
  /** The call under way. A helper that waits for one has none, and no deadline. */
  call: Call | undefined;
  readonly #links = new Map<number, Link>();
  readonly #wires = new Map<string, Wire>();
  readonly #owned = new DisposableStack();
  readonly #parts: (PlannedParts | undefined)[] = [];
  #gpu: { readonly facts: readonly GpuFacts[]; readonly jobs: GpuJobs } | undefined;
  #pool: RequestPool | undefined;
  #usesMpi = false;
  #hasRings = false;
  #nccl: NcclHandle | undefined;
  #executor: Executor | undefined;
  /** Where its local jobs run, if they are on the GPU. */
  #stream: Stream | undefined;

  /** A failure here is one in the members' own communicator too, and the other way round. */
  constructor(connection: Connection, members?: Watch) {
    const { control } = connection;
    this.connection = connection;
    this.control = control;
    this.watch = control.watch;
    this.sent = new Float64Array(control.members.size);
    this.meeting = new Call(control.members.size).set(COLLECTIVE.subset);
    this.#pool = connection.anyMpi && new RequestPool();
    control.begin(this.meeting);
    this.watch.names ??= members?.names;
    // Spinning on one wire would keep the others waiting.
    control.board.commons.spins = 0;
    members?.onFailure.push((failure) => this.#owned.disposed || this.watch.fail(failure));
    this.watch.onFailure.push((failure) => members?.fail(failure));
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
    const isOnGpu = (call.marks & ON_GPU) !== 0;
    if (isOnGpu) yield* this.openGpu();
    else if (this.control.members.spansMachines) yield* this.openMpi();
    const device = isOnGpu ? this.connection.gpu.device : undefined;
    this.#parts[Number(isOnGpu)] ??= this.#owned.use(new PlannedParts(rank, device));
    const parts = this.#parts[Number(isOnGpu)]!;
    // A GPU that is full says so before anything is sent, so that the members can still go direct.
    if (isOnGpu && !this.#hasRings) yield* this.control.together(() => void parts.rings());
    this.#hasRings ||= isOnGpu;
    const part = parts.bind(schedule, call, buffers);
    const stream = device && (buffers?.stream ?? device.stream);
    if (stream && !buffers) takeTurn([stream]);
    try {
      if (stream && this.connection.settings.transport === "nccl") yield* this.enqueue(part, stream);
      else yield* this.run(part, stream);
    } finally {
      part.buffers = [];
    }
  }

  /** By rank, once a part has run on the GPU. */
  get gpuFacts(): readonly GpuFacts[] | undefined {
    return this.#gpu?.facts;
  }

  /** Every rank runs it before its first part on the GPU. */
  *openGpu(): Steps {
    if (this.#gpu) return;
    const { connection } = this;
    let facts = yield* connection.gatherFacts(false, "auto", connection.anyMpi);
    try {
      if (!connection.anyMpi && connection.job.mpiOnDemand) connection.routeAmong(facts);
    } catch (error) {
      if (connection.needsMpiAfter(error, false)) yield* this.openMpi();
      facts = yield* connection.gatherFacts(false, "auto", connection.anyMpi);
    }
    this.#gpu = { facts, jobs: new GpuJobs(connection.gpu.device) };
  }

  /** Every rank runs it before its first part that may go through MPI. */
  *openMpi(): Steps {
    yield* this.connection.openMpi();
    this.#pool ??= this.connection.anyMpi && new RequestPool();
  }

  /** Throws on every rank if NCCL cannot join them. */
  checkNccl(): void {
    this.connection.routeAmong(this.#gpu!.facts, { wanted: "nccl" });
  }

  /** Puts a part on a stream as NCCL's sends and receives. */
  *enqueue(part: Part, stream: Stream): Steps {
    const { jobs } = this.#gpu!;
    if (!this.#nccl) this.checkNccl();
    this.#nccl ??= yield* this.connection.openNccl();
    this.#enter(part, stream);
    enqueueRounds([{ part, stream, jobs, handle: this.#nccl, sent: this.sent }]);
  }

  /** Drives a part to its end: on the host, or on the GPU after the work that is on `stream`. */
  *run(part: Part, stream: Stream | undefined): Steps {
    const jobs = this.#gpu?.jobs;
    if (stream) {
      for (const op of part.operators) jobs!.load(part.type, op);
      this.#enter(part, stream);
      yield* stream.passed();
    }
    this.#stream = stream;
    this.#executor = new Executor(part, this);
    try {
      yield this.#executor;
    } finally {
      this.#executor = this.#stream = undefined;
      this.control.board.commons.isPaced = false;
      this.#pool?.abandon();
      // After a failure, copies may still be running, and freeing the buffers must wait for them.
      for (const wire of this.#wires.values())
        if (stream && wire instanceof GpuWire && wire.isBusy) stream.waitFor(wire.stream);
    }
  }

  poll(): void {
    // One long message through shared memory must not keep the other wires waiting.
    this.control.board.commons.isPaced = true;
    this.#pool?.poll();
  }

  perform(job: Job): Operation {
    const stream = this.#stream;
    if (stream) this.#gpu!.jobs.enqueue(job, stream);
    else performOnHost(job);
    return stream ? new Procedure(stream.passed()) : FINISHED;
  }

  /** One end of the way to or from a peer. Left out, the transport is the communicator's own. */
  wire(peer: number, sends: boolean, transport: string | undefined, isOnGpu = this.#stream !== undefined): Wire {
    return this.#wires.getOrInsertComputed(`${peer} ${sends} ${transport} ${isOnGpu}`, () => {
      const { control, shm, layout, anyMpi: mpi, prefersMpi } = this.connection;
      const isLocal = control.members.localRankOf(peer) >= 0;
      const route = isOnGpu ? this.routeTo(peer, transport as TransportName | undefined) : undefined;
      const named = transport === undefined ? prefersMpi : transport === "mpi" || (transport === "staged" && !!mpi);
      const overMpi = route === "mpi" || (route !== "nccl" && (named || !isLocal));
      if (transport === "shm" && !isLocal)
        throw this.#unreachable(peer, "The shm transport works only within one machine");
      if (overMpi && !mpi) throw this.#unreachable(peer, "This job has no MPI. Start it with mpirun");
      this.#usesMpi ||= overMpi;
      const newLink = (): Link => new Link(control, shm.context, layout, peer, sends, overMpi ? mpi : undefined);
      // There is one way through shared memory for each peer and direction, whatever uses it.
      const link = overMpi ? newLink() : this.#links.getOrInsertComputed(2 * peer + Number(sends), newLink);
      if (route) return this.#owned.use(new GpuWire(this.connection.gpu, link, route));
      return overMpi ? new MpiWire(mpi!, this.#pool!, peer, sends) : new ShmWire(link);
    });
  }

  close(): void {
    using stack = new DisposableStack();
    stack.defer(() => this.connection.close());
    stack.use(this.#owned);
    this.connection.leave();
  }

  routeTo(peer: number, transport: TransportName = this.connection.settings.transport): Route {
    const pair = this.#gpu!.facts.filter(({ rank }) => rank === this.control.members.rank || rank === peer);
    try {
      return routeOfHop(this.connection, pair, transport);
    } catch (error) {
      // Only these two ranks have seen it, so it is not one that the communicator survives by itself.
      throw this.#unreachable(peer, (error as BuncclError).message.replace(/\.$/, ""));
    }
  }

  #unreachable(peer: number, why: string): BuncclError {
    const ranks = [this.control.members.rank, peer].map((rank) => this.watch.nameOf(rank)).sort((a, b) => a - b);
    return new BuncclError("unavailable", `Ranks ${ranks.join(" and ")} cannot send to each other. ${why}.`, { ranks });
  }

  #enter({ scratch }: Part, stream: Stream): void {
    sweep();
    this.connection.gpu.watch(stream);
    (scratch.array as DeviceArray | undefined)?.order.startOn(stream);
  }
}
