import { BuncclError, hasCode, showRanks } from "../../core/error";
import type { Steps } from "../../core/operation";
import type { TransportName } from "../../core/transports";
import { Device } from "../../cuda/device";
import { freeSafely } from "../../cuda/release";
import { machine, machineName } from "../../host/machine";
import type { Segment } from "../../host/segment";
import type { ControlPlane } from "../../job/control/control-plane";
import type { Members } from "../../job/control/members";
import { shareSegment } from "../../job/control/share";
import type { PartedMemory } from "../../job/control/shared-state";
import { isSurvivable, mismatchError, survivable } from "../../job/health/failure";
import type { Job } from "../../job/job";
import type { MpiHandle } from "../../mpi/handle";
import type { NcclHandle } from "../../nccl/handle";
import type { Planner } from "../../plan/planner";
import type { GpuRank } from "../../transport/gpu-rank";
import type { GpuFacts, Route, RouteRequest } from "../../transport/select";
import { PAYLOAD_BYTES } from "../../transport/shm/common";
import { ShmLayout } from "../../transport/shm/layout";
import { ShmTransport } from "../../transport/shm/transport";
import { lazy } from "../lazy";
import type { Timings } from "../select/choice";
import type { Algorithm } from "../select/chooser";
import { loadTimings } from "../select/load";
import type { SharedDevice } from "./shared-device";

/** A deadline in MPI ends the job, so a short timeout does not count the time that a split takes on a busy machine. */
const SPLIT_SLACK_MS = 3000;

/** What a communicator passes on to those split from it. */
interface Settings {
  readonly transport: TransportName;
  readonly algorithm: Algorithm;
  /** Rank r of the job is its topology's GPU r. There is none unless `init` was given a topology, or told to plan. */
  readonly planner: Planner | undefined;
  /** The options that all ranks must share, as text. */
  readonly shared: string;
  readonly timeout: number;
  readonly device: SharedDevice;
}

/** Which new communicator a rank wants to be in, and where in it. */
export interface SplitKey {
  readonly color: number | null;
  readonly key: number;
}

/** What one rank of a communicator owns: its control plane, its shared memory, and its hold on MPI and a GPU. */
export class CommContext {
  readonly job: Job;
  readonly settings: Settings;
  readonly control: ControlPlane;
  readonly layout: ShmLayout;
  readonly shm: ShmTransport;
  /** All members, if any data goes through MPI. */
  readonly mpi: MpiHandle | undefined;
  /** All members, if the job has MPI at all or `openMpi` has run. A composed program may name it for any two ranks. */
  anyMpi: MpiHandle | undefined;
  /** Each machine's first member, if this rank is one and there are several. */
  leaders: MpiHandle | undefined;
  /** What `bunccl tune` found for host arrays. */
  readonly hostTimings: Timings | undefined;
  /** How many of its spare step rings have been used. */
  shrinks = 0;
  readonly #segment: Segment;
  #gpu: GpuRank | undefined;

  /** Every rank of `parent` runs it, and those of one colour share a context. `init` splits the job in this way. */
  static *open(
    job: Job,
    parent: ControlPlane,
    parentMpi: MpiHandle | undefined,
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

    let mpi = parentMpi;
    if (parent === job.control) {
      checkReach(transport, job);
      if (transport === "mpi" || job.hasMpi || (transport === "staged" && job.mpiOnDemand)) {
        yield* parent.allGatherResults(() => void lazy.mpi.MpiHandle.world());
        mpi = lazy.mpi.MpiHandle.world();
      }
    }
    const timings = mpi ? yield* shareHostTimings(parent, members, transport) : [];
    const locals = members?.locals.map((rank) => ranks[rank]!) ?? [];
    const layout = new ShmLayout(Math.max(1, locals.length));
    const segment = yield* shareSegment(parent, locals, layout.partBytes, "staging");
    // MPI's splits block. Every rank has just taken the same step, but one may have been stopped since.
    using _killTimer = mpi && killTimerForSplit(parent);
    mpi = mpi?.split(members && ranks[0], members?.rank ?? 0);
    if (!members || !segment) return null;
    const control = job.newControl(members, segment, PAYLOAD_BYTES, all[ranks[0]!]!.commId, settings.timeout);
    return new CommContext(job, settings, control, segment, layout, mpi, timings[ranks[0]!]);
  }

  private constructor(
    job: Job,
    settings: Settings,
    control: ControlPlane,
    segment: Segment,
    layout: ShmLayout,
    mpi: MpiHandle | undefined,
    hostTimings: Timings | undefined,
  ) {
    this.job = job;
    this.settings = settings;
    this.control = control;
    this.layout = layout;
    this.shm = new ShmTransport(control.ring, layout);
    this.anyMpi = mpi;
    this.hostTimings = hostTimings;
    this.mpi = usesMpi(settings.transport, control.members) ? mpi : undefined;
    this.#openLeaders();
    this.#segment = segment;
    settings.device.retain();
  }

  /** Whether host memory goes through MPI even within a machine. */
  get prefersMpi(): boolean {
    return this.mpi !== undefined && (this.settings.transport === "mpi" || this.settings.transport === "staged");
  }

  /** Whether MPI, which the job starts on demand, may be the way that a search for a route did not find. */
  needsMpiAfter(error: unknown, forHostArrays: boolean): boolean {
    const hasNoRoute = isSurvivable(error) && hasCode(error, "unavailable") && this.control.members.spansMachines;
    return hasNoRoute && !this.mpi && !!this.job.mpiOnDemand && (forHostArrays || this.settings.transport === "auto");
  }

  /** Every member runs it. If the job starts MPI on demand, `anyMpi` is set afterwards. */
  *openMpi(): Steps {
    const { mpiOnDemand } = this.job;
    if (this.anyMpi || !mpiOnDemand) return;
    yield* this.control.allGatherResults(() => void mpiOnDemand.start());
    using _killTimer = killTimerForSplit(this.control);
    this.anyMpi = mpiOnDemand.start().among(this.control.members.jobRanks);
    this.#openLeaders();
  }

  #openLeaders(): void {
    const { rank, locals, spansMachines } = this.control.members;
    if (spansMachines && !this.prefersMpi) this.leaders = this.anyMpi?.split(rank === locals[0] ? 0 : undefined, rank);
  }

  get gpu(): GpuRank {
    this.#gpu ??= new lazy.gpu.GpuRank(this.settings.device.get(), this.control, this.layout.flags);
    return this.#gpu;
  }

  /** This rank's side of choosing a route: for GPU buffers, or for host arrays that have no other way. */
  gpuFacts(forHostArrays: boolean, wanted = this.settings.transport, mpi = this.mpi): GpuFacts {
    const lack =
      forHostArrays &&
      (!lazy.gpu.libnccl.isInstalled() ? "NCCL is not installed" : Device.count() === 0 && "there is no GPU");
    if (lack) {
      throw new BuncclError(
        "unavailable",
        `Host arrays move between machines through MPI, or else through NCCL, and here ${lack}. Start the job with mpirun, ` +
          "or install NCCL on machines with GPUs. Barriers, values, and communicators split by machine need neither.",
      );
    }
    // A context on a shared GPU for each of many ranks could fill it, for a script that never asked for one.
    if (forHostArrays && this.job.mpiOnDemand && !this.settings.device.suits(this.job.members.locals.length))
      throw new BuncclError("unavailable", "This machine has more ranks than GPUs, so host arrays go through MPI.");
    if (this.job.members.spansMachines) {
      const filter = lazy.gpu.filterForNccl(
        lazy.gpu.ncclSetting("NCCL_SOCKET_IFNAME"),
        this.job.provenAddress,
        lazy.gpu.ownInterfaces(),
      );
      if (filter) lazy.gpu.setForNccl("NCCL_SOCKET_IFNAME", filter);
    }
    // NCCL goes by the host name, and would look for shared memory where there is none.
    if (machine.hasNamesake && !process.env.NCCL_HOSTID) lazy.gpu.setForNccl("NCCL_HOSTID", machineName());
    return lazy.gpu.factsOf(this.gpu.device, this.control.members.rank, wanted, mpi !== undefined);
  }

  /** Every member runs it, and gets all their facts, with the peer access that they claim put to the test. */
  *gatherFacts(...preferences: Parameters<CommContext["gpuFacts"]>): Steps<readonly GpuFacts[]> {
    const facts = yield* this.control.allGatherResults(() => this.gpuFacts(...preferences));
    return yield* lazy.gpu.testRankPeers(this.gpu, facts, (action) => this.control.allGatherResults(action));
  }

  /** The route between the ranks that these facts came from. All of them get the same, or the same error. */
  routeAmong(
    facts: readonly GpuFacts[],
    preferences?: Pick<RouteRequest, "wanted" | "prefersIpc">,
    mpi = this.mpi,
  ): { route: Route; sharesGpus: boolean } {
    const { members, watchdog } = this.control;
    const all = facts.map((each) => ({ ...each, rank: watchdog.nameOf(each.rank) }));
    const machineByRank = new Map(
      members.machines.flatMap((ranks, m) => ranks.map((rank) => [watchdog.nameOf(rank), m])),
    );
    const machineOf = (rank: number): number => machineByRank.get(rank)!;
    const isLocal = all.every(({ rank }) => machineOf(rank) === machineOf(all[0]!.rank));
    try {
      const route = lazy.gpu.chooseRoute(all, {
        wanted: this.settings.transport,
        ...preferences,
        machineOf,
        hasHostPath: isLocal || mpi !== undefined,
      });
      if (route === "nccl" && lazy.gpu.sharers(all, ({ rank, ncclHost }) => `${machineOf(rank)} ${ncclHost}`))
        lazy.gpu.allowSharedGpus();
      return { route, sharesGpus: lazy.gpu.sharers(all, ({ rank }) => machineOf(rank)) !== undefined };
    } catch (error) {
      throw survivable(error as BuncclError);
    }
  }

  /** Every member runs it. */
  *openNccl(): Steps<NcclHandle> {
    const { rank, size } = this.control.members;
    const [id] = yield* this.control.allGatherResults(() => (rank === 0 ? lazy.gpu.NcclHandle.uniqueId() : undefined));
    const handle = this.gpu.openNccl({ id: id!, rank, size });
    if (size > 1) yield* handle.delegate();
    return handle;
  }

  /** Every member runs it, and those of one colour get a new communicator's context. */
  *split(splitKey: SplitKey, settings = this.settings): Steps<CommContext | null> {
    if (settings.transport === "mpi" || settings.transport === "staged") yield* this.openMpi();
    return yield* CommContext.open(this.job, this.control, this.anyMpi, settings, splitKey);
  }

  /** One of the spare step rings, with a part for each of these members, who are on this machine. */
  spareRing(index: number, ranks: readonly number[]): PartedMemory {
    const { address, bytes, parts } = this.#segment;
    const offset = this.layout.spareRing(index);
    return { address, bytes, parts: ranks.map((rank) => parts[this.control.members.localRankOf(rank)]! + offset) };
  }

  /** After a failure, frees the GPU of this communicator's work. */
  retireGpu(): void {
    if (!this.control.ring.shared.hasFailed) return;
    this.control.watchdog.surface();
    this.#gpu?.retire();
  }

  /** Closing tells the peers that this rank has done all that it started, so its GPU work must have finished first. */
  leave(): void {
    this.#gpu?.drain();
    this.control.leave();
  }

  close(): void {
    using stack = new DisposableStack();
    const unmap = (): number => {
      this.#segment.unmap();
      return 0;
    };
    stack.defer(() => this.settings.device.release());
    // Part of it may be pinned until a stuck stream has finished.
    stack.defer(() => (this.#gpu ? freeSafely("munmap", unmap) : void unmap()));
    stack.defer(() => this.#gpu?.close());
    // MPI would give a later communicator the same context, and with it any message that was left behind.
    const handles = this.control.ring.shared.hasFailed ? [] : [this.anyMpi, this.leaders];
    for (const handle of handles) stack.defer(() => handle?.free());
  }
}

/** Only MPI gives host arrays a second way. Each communicator's first rank reads the choice for all. */
export function* shareHostTimings(
  parent: ControlPlane,
  members: Members | undefined,
  transport: TransportName,
): Steps<(Timings | undefined)[]> {
  if (!["auto", "nccl", "ipc"].includes(transport)) return [];
  return yield* parent.allGatherResults(() =>
    members?.rank === 0 && members.size > 1 ? loadTimings(lazy.tuningKey.onHost(members)) : undefined,
  );
}

/** `calls` has each rank's call, as text. All get the same error if they differ, and the communicator still works. */
export function checkSame(control: ControlPlane, calls: readonly string[]): void {
  if (new Set(calls).size > 1) throw survivable(mismatchError(control.calls, new Map(calls.entries())));
}

function killTimerForSplit(parent: ControlPlane): Disposable {
  const timeout = parent.watchdog.timeout + SPLIT_SLACK_MS;
  return lazy.mpi.armKillTimer(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank in ${parent.describe()}. Look for one that ` +
      "is stopped. If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
  );
}

function usesMpi(transport: TransportName, members: Members): boolean {
  return transport === "mpi" || transport === "staged" || members.spansMachines;
}

function checkReach(transport: TransportName, job: Job): void {
  const { members } = job;
  const hasMpi = job.hasMpi || job.mpiOnDemand;
  if (!members.spansMachines || !(transport === "shm" || transport === "ipc" || (transport === "staged" && !hasMpi)))
    return;
  const reach = transport === "staged" ? "needs mpirun to leave a machine" : "works only within one machine";
  const away = members.machines[1]!;
  throw survivable(
    new BuncclError(
      "unavailable",
      `The ${transport} transport ${reach}, and rank 0's is not that of ${showRanks(away)}. Leave the transport at auto.`,
      { ranks: away },
    ),
  );
}
