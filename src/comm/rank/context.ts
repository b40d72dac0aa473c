import { BuncclError, showRanks } from "../../core/error";
import type { Network } from "../../core/network";
import type { Steps } from "../../core/operation";
import {
  type Accumulation,
  asksForMpi,
  carrying,
  hostHasChoice,
  infoOf,
  type TransportChoice,
  type TransportName,
} from "../../core/transports";
import { freeSafely } from "../../cuda/internal";
import { listMapping, unlistMapping } from "../../host/leftovers";
import { forsake, unmap } from "../../host/memory";
import type { Segment } from "../../host/segment";
import type { ControlPlane } from "../../job/control/control-plane";
import type { Members } from "../../job/control/members";
import { shareSegment } from "../../job/control/share";
import type { PartedMemory } from "../../job/control/shared-state";
import { mismatchError, survivable } from "../../job/health/failure";
import type { Job } from "../../job/job";
import type { MpiHandle } from "../../mpi/handle";
import type { Planner } from "../../plan/planner";
import type { GpuRank } from "../../transport/gpu-rank";
import { ringBytes } from "../../transport/messages/layout";
import type { PeerConnection } from "../../transport/p2p/peer-connection";
import { moduleOf } from "../../transport/registry";
import { chooseHostRoute, reaches, type Site } from "../../transport/select";
import type { GpuRoute, RouteRanks } from "../../transport/select-gpu";
import { ShmTransport } from "../../transport/shm/collectives";
import { PAYLOAD_BYTES } from "../../transport/shm/common";
import { ShmLayout } from "../../transport/shm/layout";
import type { HostRoute, RankContext, Transport } from "../../transport/transport";
import type { Algorithm } from "../select/policy";
import type { Timings } from "../select/timings";
import { forget, isCallerWarned } from "./ahead";
import type { SharedDevice } from "./shared-device";

/** A deadline in MPI ends the job, so a short timeout does not count the time that a split takes on a busy machine. */
const SPLIT_SLACK_MS = 3000;

/** What a communicator passes on to those split from it. */
export interface Settings {
  readonly transport: TransportChoice;
  readonly algorithm: Algorithm;
  readonly accumulate: Accumulation;
  /** Rank r of the job is its topology's GPU r. There is none unless `init` was given a topology, or told to plan. */
  readonly planner: Planner | undefined;
  /** The options that all ranks must share, as text. */
  readonly shared: string;
  readonly timeout: number;
  readonly device: SharedDevice;
}

/** What a communicator's ranks all have, to reach each other. */
interface Libraries {
  readonly mpi?: MpiHandle | undefined;
  readonly hasUcx?: boolean;
  /** Whether they are joining, and so have yet to see what their options need. */
  readonly isFirst?: boolean;
}

/** Which new communicator a rank wants to be in, and where in it. */
export interface SplitKey {
  readonly color: number | null;
  readonly key: number;
}

/** What one rank of a communicator owns: its control plane, its shared memory, and its hold on MPI and a GPU. */
export class CommContext implements RankContext, RouteRanks {
  readonly job: Job;
  readonly settings: Settings;
  readonly wanted: TransportChoice;
  readonly control: ControlPlane;
  readonly layout: ShmLayout;
  readonly shm: ShmTransport;
  mpi: MpiHandle | undefined;
  hasUcx: boolean;
  /** Whether it had MPI from the start. The two ends of a transfer can rely on no later one. */
  readonly opensWithMpi: boolean;
  hostRoute: HostRoute | undefined;
  /** What `bunccl tune` found for host arrays. */
  hostTimings: Timings | undefined;
  /** It is settled by the first collective that needs a GPU. */
  gpuRoute: GpuRoute | undefined;
  /** How many of its spare step rings have been used. */
  shrinks = 0;
  readonly #segment: Segment;
  readonly #owned = new DisposableStack();
  readonly #onGpu = new Map<TransportName, Transport>();
  #onHost: Transport | undefined;
  #gpu: GpuRank | undefined;
  #keepsMemory = false;

  /** Every rank of `parent` runs it, and those of one colour share a context. `init` splits the job in this way. */
  static *open(
    job: Job,
    parent: ControlPlane,
    inherited: Libraries,
    settings: Settings,
    splitKey: SplitKey,
  ): Steps<CommContext | null> {
    const { transport, shared } = settings;
    const all = yield* parent.allGatherResults(() => ({ ...splitKey, shared, commId: job.newCommId() }));
    checkSame(
      parent,
      all.map((other) => other.shared),
    );
    const ranks = [...all.keys()]
      .filter((rank) => splitKey.color !== null && all[rank]!.color === splitKey.color)
      .sort((a, b) => all[a]!.key - all[b]!.key);
    const members =
      splitKey.color === null ? undefined : job.membersOf(ranks.map((rank) => parent.members.jobRanks[rank]!));

    let { mpi, hasUcx = false } = inherited;
    const { needsUcx } = infoOf(transport) ?? {};
    const everyone = inherited.isFirst ? job.membersOf(parent.members.jobRanks) : undefined;
    const isOnlyWay = everyone?.spansMachines && !job.hasMpi && !job.mpiOnDemand;
    if (!hasUcx && (needsUcx || isOnlyWay)) hasUcx = yield* job.ucx.connect(parent);
    if (needsUcx && !hasUcx) throw survivable(job.ucx.problem!);
    if (everyone) {
      checkReach(transport, job, everyone, hasUcx);
      if (infoOf(transport)?.needsMpi || job.hasMpi || (asksForMpi(transport) && job.mpiOnDemand)) {
        const { MpiHandle } = require("../../mpi/handle") as typeof import("../../mpi/handle");
        yield* parent.allGatherResults(() => void MpiHandle.world());
        mpi = MpiHandle.world();
      }
    }
    const timings = hostHasChoice(!!mpi) ? yield* shareHostTimings(parent, members, transport, !!mpi) : [];
    const locals = members?.locals.map((rank) => ranks[rank]!) ?? [];
    const layout = new ShmLayout(Math.max(1, locals.length), members?.spansMachines);
    const segment = yield* shareSegment(parent, locals, layout.partBytes, "staging", ringBytes(locals.length));
    // MPI's splits block. Every rank has just taken the same step, but one may have been stopped since.
    using _killTimer = mpi && killTimerForSplit(parent);
    mpi = mpi?.split(members && ranks[0], members?.rank ?? 0);
    if (!members || !segment) return null;
    const { commId } = all[ranks[0]!]!;
    const network = members.spansMachines ? controlNetwork(job, commId, members, { mpi, hasUcx }) : undefined;
    const control = job.newControl(members, segment, PAYLOAD_BYTES, commId, settings.timeout, network);
    return new CommContext(job, settings, control, segment, layout, { mpi, hasUcx }, timings[ranks[0]!]);
  }

  private constructor(
    job: Job,
    settings: Settings,
    control: ControlPlane,
    segment: Segment,
    layout: ShmLayout,
    { mpi, hasUcx = false }: Libraries,
    hostTimings: Timings | undefined,
  ) {
    this.job = job;
    this.settings = settings;
    this.control = control;
    this.layout = layout;
    this.shm = new ShmTransport(control.ring, layout);
    this.wanted = settings.transport;
    this.hasUcx = hasUcx;
    this.opensWithMpi = mpi !== undefined;
    this.hostTimings = hostTimings;
    this.#segment = segment;
    listMapping(segment.address, segment.mappedBytes);
    this.#routeHostArrays(mpi);
    settings.device.retain();
  }

  get accumulate(): Accumulation {
    return this.settings.accumulate;
  }

  get hasMpi(): boolean {
    return this.mpi !== undefined;
  }

  get site(): Site {
    return { isLocal: !this.control.members.spansMachines, hasMpi: this.hasMpi, hasUcx: this.hasUcx };
  }

  /** Where the rings of its messages are. */
  get ringsAddress(): number {
    return this.#segment.address + this.#segment.bytes;
  }

  get hostTransport(): Transport | undefined {
    const route = this.hostRoute;
    this.#onHost ??= route && this.own(moduleOf(route.name).host!.open(this, route.isNamed));
    return this.#onHost;
  }

  get gpu(): GpuRank {
    if (!this.#gpu) {
      const { GpuRank } = require("../../transport/gpu-rank") as typeof import("../../transport/gpu-rank");
      // A stream may outlive this thread, and still need its flags.
      unlistMapping(this.#segment.address);
      this.#gpu = new GpuRank(this.settings.device.get(), this.control, this.layout.flags);
    }
    return this.#gpu;
  }

  /** Whether host arrays may go through the GPU where MPI could be started instead. */
  get canUseGpu(): boolean {
    return this.settings.device.isAskedFor || this.wanted !== "auto" || !this.job.mpiOnDemand?.isInstalled;
  }

  allGatherResults<T>(action: () => T): Steps<T[]> {
    return this.control.allGatherResults(action);
  }

  /** Every member runs it. If the job starts MPI on demand, `mpi` is set afterwards. */
  *openMpi(): Steps {
    const { control, job } = this;
    const { mpiOnDemand } = job;
    if (this.mpi || !mpiOnDemand) return;
    yield* control.allGatherResults(() => void mpiOnDemand.start());
    [this.hostTimings] = yield* shareHostTimings(control, control.members, this.wanted, true);
    using _killTimer = killTimerForSplit(control);
    this.#routeHostArrays(mpiOnDemand.start().among(control.members.jobRanks));
  }

  /** Every member runs it. It throws on all of them if UCX does not work. */
  *openUcx(): Steps {
    this.hasUcx ||= yield* this.job.ucx.connect(this.control);
    if (!this.hasUcx) throw survivable(this.job.ucx.problem!);
  }

  keepMemory(): void {
    this.#keepsMemory = true;
  }

  /** Every member runs it, once `gpuRoute` is settled. Each transport is opened once. */
  *openOnGpu(name: TransportName): Steps<Transport> {
    if (!this.#onGpu.has(name)) {
      const opening = moduleOf(name).gpu!.open(this, this.gpuRoute!);
      this.#onGpu.set(name, this.own("start" in opening ? opening : yield* opening));
    }
    return this.#onGpu.get(name)!;
  }

  /** This rank's end of the way to or from a peer. */
  connect(peer: number, sends: boolean): PeerConnection {
    const { PeerConnection } =
      require("../../transport/p2p/peer-connection") as typeof import("../../transport/p2p/peer-connection");
    return new PeerConnection(this.control, this.layout, peer, sends);
  }

  /** Has a transport closed with this. */
  own<T extends { close(): void }>(transport: T): T {
    return this.#owned.adopt(transport, () => transport.close());
  }

  /** Every member runs it, and those of one colour get a new communicator's context. */
  *split(splitKey: SplitKey, settings = this.settings): Steps<CommContext | null> {
    if (asksForMpi(settings.transport)) yield* this.openMpi();
    return yield* CommContext.open(this.job, this.control, { mpi: this.mpi, hasUcx: this.hasUcx }, settings, splitKey);
  }

  /** One of the spare step rings, with a part for each of these members, who are on this machine. */
  spareRing(index: number, ranks: readonly number[]): PartedMemory {
    const { address, bytes, parts } = this.#segment;
    const offset = this.layout.spareRing(index);
    return { address, bytes, parts: ranks.map((rank) => parts[this.control.members.localRankOf(rank)]! + offset) };
  }

  /** After a failure, frees the GPU of this communicator's work. */
  retireGpu(): void {
    this.#gpu?.catchUp();
    if (!this.control.ring.shared.hasFailed) return;
    this.control.watchdog.surface();
    this.#gpu?.retire();
  }

  /** Waits until the peers have made the calls that ran ahead. It throws if they never will, unless the caller knows. */
  confirm(): void {
    this.#gpu?.catchUp();
    const { isAhead, watchdog } = this.control;
    if (isAhead && watchdog.failure && !watchdog.isSurfaced && !watchdog.isRejected) throw watchdog.surface();
  }

  /** Closing tells the peers that this rank has done all that it started, so its GPU work must have finished first. */
  leave(): void {
    forget(this);
    this.#gpu?.drain();
    this.control.leave();
    // Thrown as a `using` block unwinds, it would hide the first error.
    if (!isCallerWarned() || this.control.watchdog.failure?.code === "mismatch") this.confirm();
  }

  close(): void {
    using stack = new DisposableStack();
    const release = (): number => {
      (this.#keepsMemory ? forsake : unmap)(this.#segment.address, this.#segment.mappedBytes);
      return 0;
    };
    stack.defer(() => this.settings.device.release());
    // Part of it may be pinned until a stuck stream has finished.
    stack.defer(() => (this.#gpu ? freeSafely("munmap", release) : void release()));
    stack.defer(() => this.#gpu?.close());
    // MPI would give a later communicator the same context, and with it any message that was left behind.
    if (!this.control.ring.shared.hasFailed) stack.defer(() => this.mpi?.free());
    stack.use(this.#owned);
  }

  #routeHostArrays(mpi: MpiHandle | undefined): void {
    this.mpi = mpi;
    this.hostRoute = chooseHostRoute(this.wanted, this.site);
  }
}

/** With neither library, steps between machines go through the rendezvous. */
function controlNetwork(job: Job, commId: number, members: Members, { mpi, hasUcx }: Libraries): Network | undefined {
  if (mpi) return new (require("../../mpi/messages") as typeof import("../../mpi/messages")).MpiNetwork(mpi);
  return hasUcx ? job.ucx.networkOf(commId, members) : undefined;
}

/** Each communicator's first rank reads the choice for all. */
function* shareHostTimings(
  parent: ControlPlane,
  members: Members | undefined,
  transport: TransportChoice,
  hasMpi: boolean,
): Steps<(Timings | undefined)[]> {
  if (transport !== "auto" && !infoOf(transport)!.onStream) return [];
  const { loadTimings, onHost } = require("../select/tuning-key") as typeof import("../select/tuning-key");
  return yield* parent.allGatherResults(() =>
    members?.rank === 0 && members.size > 1 ? loadTimings(onHost(members, hasMpi)) : undefined,
  );
}

/** `calls` has each rank's call, as text. All get the same error if they differ, and the communicator still works. */
export function checkSame(control: ControlPlane, calls: readonly string[]): void {
  if (new Set(calls).size > 1) throw survivable(mismatchError(control.calls, new Map(calls.entries())));
}

function killTimerForSplit(parent: ControlPlane): Disposable {
  const timeout = parent.watchdog.timeout + SPLIT_SLACK_MS;
  const { armKillTimer } = require("../../job/bootstrap/kill-timer") as typeof import("../../job/bootstrap/kill-timer");
  return armKillTimer(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank in ${parent.describe()}. Look for one that ` +
      "is stopped. If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
  );
}

function checkReach(transport: TransportChoice, { hasMpi, mpiOnDemand }: Job, members: Members, hasUcx: boolean): void {
  const info = infoOf(transport);
  const site = { isLocal: !members.spansMachines, hasMpi: hasMpi || !!mpiOnDemand, hasUcx };
  const lacksHostPath = info?.stagesThrough && !carrying("host").some((name) => reaches(name, site));
  if (site.isLocal || !(info?.reach === "machine" || lacksHostPath)) return;
  const reach = lacksHostPath ? "needs MPI or UCX to leave a machine" : "works only within one machine";
  const away = members.machines[1]!;
  throw survivable(
    new BuncclError(
      "unavailable",
      `The ${transport} transport ${reach}, and rank 0's is not that of ${showRanks(away)}. Leave the transport at auto.`,
      { ranks: away },
    ),
  );
}
