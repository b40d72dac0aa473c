import { MAX_JOB_RANKS } from "../core/call";
import { type BuncclError, note } from "../core/error";
import { atExit } from "../core/exit";
import type { Network } from "../core/network";
import { cpuQuota, homeCpuAmong } from "../host/cpus";
import { hostKernels } from "../host/kernels";
import { machine } from "../host/machine";
import { unmapWithWorker } from "../host/memory";
import { type FilePlace, SharedFile } from "../host/shared-file";
import type { Bootstrap } from "./bootstrap/bootstrap";
import { JOB_PAYLOAD_BYTES, JOB_SPARES, type JobMemory, jobMemoryBytes, mapJobMemory } from "./bootstrap/job-memory";
import type { MpiOnDemand } from "./bootstrap/mpi-on-demand";
import { KIND, type OobChannel, OobRouter } from "./bootstrap/oob";
import { type Placement, readPlacement } from "./bootstrap/placement";
import type { RendezvousClient } from "./bootstrap/rendezvous/client";
import type { PeerInfo } from "./bootstrap/rendezvous/protocol";
import type { UcxAccess } from "./bootstrap/ucx";
import { ControlPlane } from "./control/control-plane";
import { Members } from "./control/members";
import { type PartedMemory, SharedState } from "./control/shared-state";
import { SPARE_BYTES } from "./control/spare-rings";
import { StepRing } from "./control/step-ring";
import type { FlightRecorder } from "./health/flight-recorder";
import type { RankTable } from "./health/rank-table";
import { reportLastCalls } from "./health/report";
import type { Liveness } from "./health/watchdog";
import { dieWithParent } from "./launch/die-with-parent";

/** A few microseconds of polling between visits to the scheduler. */
const SPINS = 64;
/** Waking from a sleep takes tens of microseconds, so a waiter stays awake for many times that, unless peers need its quota. */
const [AWAKE_US, RATIONED_AWAKE_US] = [2000, 30];
/** The number of the communicator in which all ranks meet. */
const JOB_CONTEXT = 0;

/** The messages about starting MPI, those to newcomers, and those of ranks that fail belong to no communicator. */
const [MPI_CONTEXT, INVITATIONS, BAD_EXITS] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY, Number.MAX_VALUE];

let joining: Promise<Job> | undefined;

/** This process's membership of its job. It lasts as long as the process, and serves every communicator. */
export class Job implements Liveness {
  readonly placement: Placement;
  /** This rank's number in the job. Newcomers' follow those of the ranks that it started with. */
  readonly rank: number;
  /** The ranks that the job started with or, for a newcomer, itself alone. */
  readonly members: Members;
  /** Whether the ranks met through MPI, which is then there for data too. */
  readonly hasMpi: boolean;
  /** Under srun with PMI, starts MPI for the data that has no other way. */
  readonly mpiOnDemand: MpiOnDemand | undefined;
  readonly rendezvous: RendezvousClient | undefined;
  /** What it told the rendezvous of itself. */
  readonly info: PeerInfo | undefined;
  /** It is false for a newcomer until a communicator has taken it in. */
  hasPlace: boolean;
  /** The ranks for which a communicator has failed here. */
  readonly #culprits = new Set<number>();
  /** Where ranks meet to open communicators. */
  readonly control: ControlPlane;
  readonly recorder: FlightRecorder;
  readonly #machineOf: Map<number, number>;
  /** For the ranks in the rank table, their places in it. */
  readonly #localRanks: ReadonlyMap<number, number>;
  readonly #memory: JobMemory;
  readonly #rankTable: RankTable;
  /** The rank table that `bunccl run` reads, which on one machine is the same. */
  readonly #parentTable: RankTable | undefined;
  readonly #router: OobRouter | undefined;
  /** By rank. Containers on one kernel are several machines, but may fill its CPUs together. */
  readonly #cpuSets: readonly (string | undefined)[] | undefined;
  #commIds = 0;
  #ucx: UcxAccess | undefined;

  /** The first call's timeout serves for finding the other ranks. */
  static join(timeout: number): Promise<Job> {
    // A process joins only once, so bad settings are found first.
    hostKernels();
    joining ??= Job.#join(readPlacement(), timeout);
    return joining;
  }

  static async #join(placement: Placement, timeout: number): Promise<Job> {
    const { rank, size, parent, rendezvous } = placement;
    if (parent) dieWithParent(parent.pid);
    const parentMemory = parent && openJobMemory(parent, parent.ranks);
    if (parentMemory && !rendezvous)
      return new Job(placement, rank, new Map(Array(size).fill(0).entries()), parentMemory, parentMemory);

    using offered = SharedFile.create(0);
    if (size === 1 && !(parent && rendezvous))
      return new Job(placement, 0, new Map([[0, 0]]), newJobMemory(offered, 1), parentMemory);

    const [{ bootstrap }, machines] = await Promise.all([
      import("./bootstrap/bootstrap"),
      import("./bootstrap/machines"),
    ]);
    const met = await bootstrap(placement, machines.ownInfo(offered), timeout);
    const router = new OobRouter(met.transport);
    if (placement.isNewcomer)
      return new Job(
        placement,
        met.rank,
        new Map([[met.rank, met.rank]]),
        newJobMemory(offered, 1),
        parentMemory,
        met,
        router,
      );
    const found = await machines.findMachines(met.peers, met.rank, router.channel(JOB_CONTEXT), timeout);
    using file = found.file;
    const { machineOf } = found;
    const locals = machineOf.filter((machine) => machine === machineOf[met.rank]).length;
    if (locals < machineOf.length) met.noteSpread?.();
    machine.name = machines.nameOfMachine(met.peers, machineOf, met.rank);
    machine.hasNamesake = met.peers.some(
      ({ host }, other) => host === met.peers[met.rank]!.host && machineOf[other] !== machineOf[met.rank],
    );
    const memory = newJobMemory(file, locals);
    return new Job(placement, met.rank, new Map(machineOf.entries()), memory, parentMemory, met, router);
  }

  private constructor(
    placement: Placement,
    rank: number,
    machineOf: Map<number, number>,
    memory: JobMemory,
    parentMemory: JobMemory | undefined,
    met?: Bootstrap,
    router?: OobRouter,
  ) {
    this.placement = placement;
    this.rank = rank;
    this.#machineOf = machineOf;
    this.members = this.membersOf([...machineOf.keys()]);
    this.#localRanks = new Map(this.members.locals.map((local, i) => [this.members.jobRanks[local]!, i]));
    this.#memory = memory;
    this.hasPlace = !placement.isNewcomer;
    this.hasMpi = met?.throughMpi ?? false;
    this.rendezvous = met?.rendezvous;
    this.info = met?.info;
    this.#cpuSets = met?.peers.map(({ cpus }) => cpus);
    this.#rankTable = memory.rankTable;
    this.#parentTable = parentMemory?.rankTable;
    this.#router = router;
    this.mpiOnDemand = met?.openMpiOnDemand?.(this.members, router!.channel(MPI_CONTEXT));
    this.#rankTable.join(this.#place);
    // The launcher reports a death that no rank has noticed, so where there is one, the records are in its memory.
    this.recorder = this.#parentTable?.recorderOf(this.#placeInParent) ?? this.#rankTable.recorderOf(this.#place);
    if (placement.isNewcomer) this.#parentTable?.noteJobRank(this.#placeInParent, rank);
    this.control = this.newControl(this.members, memory, JOB_PAYLOAD_BYTES, JOB_CONTEXT, Number.POSITIVE_INFINITY);
    atExit("communicators", (status) => {
      this.#rankTable.noteLeaving(this.#place, status);
      if (status === 0) this.control.sayGoodbye();
      else if (this.rendezvous) router!.channel(BAD_EXITS).send(KIND.closed, this.#ranksElsewhere);
    });
    if (!Bun.isMainThread) this.#endWithWorker(memory, parentMemory === undefined && machineOf.size === 1);
  }

  /** This rank's position among the job's ranks on its machine. A replacement has that of the rank that it replaces. */
  get localRank(): number {
    return this.placement.isNewcomer ? this.#placeInParent : this.#place;
  }

  get spansMachines(): boolean {
    return new Set(this.#machineOf.values()).size > 1;
  }

  /** An address of this machine that another has talked to, if one is known. */
  get provenAddress(): string | undefined {
    return this.rendezvous?.provenAddress;
  }

  /** In a job that has a rendezvous. */
  get invitations(): OobChannel {
    return this.#router!.channel(INVITATIONS);
  }

  get ucx(): UcxAccess {
    // Ranks that met on loopback, or share a machine, need no other interface.
    const isNear = !this.members.spansMachines || !this.hasMpi;
    const address = this.provenAddress ?? (isNear ? "127.0.0.1" : undefined);
    this.#ucx ??= new (require("./bootstrap/ucx") as typeof import("./bootstrap/ucx")).UcxAccess(address);
    return this.#ucx;
  }

  /** A number that no other communicator of the job has. */
  newCommId(): number {
    return ++this.#commIds * MAX_JOB_RANKS + this.rank;
  }

  labelOf(commId: number): number {
    return Math.floor(commId / MAX_JOB_RANKS);
  }

  membersOf(jobRanks: readonly number[]): Members {
    return new Members(jobRanks, this.rank, (rank) => this.machineOf(rank));
  }

  machineOf(rank: number): number {
    return this.#machineOf.get(rank)!;
  }

  learnMachines(ranks: readonly number[], machines: readonly number[]): void {
    for (const [i, rank] of ranks.entries()) this.#machineOf.set(rank, machines[i]!);
  }

  /** These ranks have a new communicator, and have gone on without those before them that have ended. */
  noteGrowth(ranks: readonly number[]): void {
    this.hasPlace = true;
    this.excuse(this.rendezvous!.lostRanks.filter((rank) => !ranks.includes(rank)));
  }

  /** One of the spare step rings, with a part for each of these of `members`, who are on this machine. */
  spareRing(index: number, ranks: readonly number[]): PartedMemory {
    const { address, bytes, parts } = this.#memory;
    const offset = JOB_SPARES + index * SPARE_BYTES;
    return { address, bytes, parts: ranks.map((rank) => parts[this.members.localRankOf(rank)]! + offset) };
  }

  /** `memory` has a part for each of the members on this machine. */
  newControl(
    members: Members,
    memory: PartedMemory,
    payloadBytes: number,
    commId: number,
    timeout: number,
    network?: Network,
  ): ControlPlane {
    const shared = new SharedState(memory, members.localRankOf(members.rank));
    const neighbours = Math.max(this.members.locals.length, shared.size);
    shared.spins = this.#rankTable.isCrowded(this.#place, neighbours - this.#rankTable.size) ? 0 : SPINS;
    shared.homeCpu = homeCpuAmong(this.#cpuSets ?? this.#rankTable.cpuSets(), this.rank);
    shared.awakeMicroseconds = neighbours > cpuQuota() ? RATIONED_AWAKE_US : AWAKE_US;
    const oob = members.spansMachines ? this.#router!.channel(commId) : undefined;
    return new ControlPlane(members, new StepRing(shared, payloadBytes), this, oob, timeout, commId, network);
  }

  exitReasonOf(rank: number): string | undefined {
    const localRank = this.#localRanks.get(rank);
    const transport = this.#router?.transport;
    if (localRank === undefined) {
      // Where a newcomer shares a machine, their communicator may have no other reason to read messages.
      if (this.machineOf(rank) === this.machineOf(this.rank)) this.#router!.collect();
      return transport!.exitReasonOf(rank) ?? transport!.outage;
    }
    // The rank table knows nothing of a rank that died before it took its place there.
    if (!this.#rankTable.hasJoined(localRank)) this.#router?.collect();
    return this.#rankTable.exitReasonOf(localRank) ?? transport?.exitReasonOf(rank);
  }

  /** Whether a rank has said that it is exiting with an error. A `using` block closes its communicator before that. */
  hasExitedBadly(rank: number): boolean {
    const localRank = this.#localRanks.get(rank);
    if (localRank !== undefined) return this.#rankTable.isLeavingBadly(localRank);
    this.#router!.collect();
    return this.#router!.channel(BAD_EXITS).closedRanks.has(rank);
  }

  /** The survivors have gone on without these ranks. */
  excuse(ranks: readonly number[]): void {
    for (const rank of ranks) this.#parentTable?.excuse(rank);
    this.#parentTable?.forgetBlame(this.#placeInParent);
  }

  report({ code, message }: BuncclError, culprit: number | undefined): void {
    const rankTable = this.#parentTable ?? this.#rankTable;
    if (rankTable.claimReport(code === "peer-lost" ? `rank ${culprit}` : message))
      note(reportLastCalls(rankTable, this.#ranksHere, message));
  }

  networkHint(): string {
    if (!this.members.spansMachines || !(this.hasMpi || this.mpiOnDemand?.hasStarted)) return "";
    return (require("../mpi/network") as typeof import("../mpi/network")).bridgeHint();
  }

  publishAwaited(ranks: readonly number[]): void {
    this.#rankTable.publishAwaited(this.#place, ranks);
  }

  awaitedBy(rank: number, within: number): number[] {
    const localRank = this.#localRanks.get(rank);
    return localRank === undefined ? [] : this.#rankTable.awaitedBy(localRank, within);
  }

  claimNote(within: number): boolean {
    return this.#rankTable.claimNote(within);
  }

  noteFailure(culprit: number | undefined): void {
    this.#router?.transport.noteFailure?.();
    this.mpiOnDemand?.noteFailure();
    // A rank that closes on a pending call names itself, and the launcher must still take it for the first failure.
    if (culprit === undefined || culprit === this.rank) return;
    this.blame(culprit);
    this.#culprits.add(culprit);
  }

  /** Tells the launcher that if this rank fails now, it is for the loss of that one. */
  blame(culprit: number): void {
    this.#parentTable?.blame(this.#placeInParent, culprit);
  }

  /** Whether a call has failed for a rank that has ended. A failure can come through shared memory ahead of the news of that end. */
  get hasLostRank(): boolean {
    if (this.#culprits.size === 0 || this.hasMpi || this.mpiOnDemand) return false;
    this.#router?.collect();
    return this.#culprits.values().some((culprit) => this.exitReasonOf(culprit) !== undefined);
  }

  /** A process may start any number of Workers. Only one that is terminated while it has peers leaves its mapping. */
  #endWithWorker({ address, bytes }: JobMemory, isAlone: boolean): void {
    const release = (): void => {
      this.#rankTable.release(this.#place, !isAlone);
      unmapWithWorker(address, bytes);
    };
    if (isAlone) release();
    else atExit("memory", release);
  }

  get #place(): number {
    return this.#localRanks.get(this.rank)!;
  }

  /** Those that this one knows of, outside its rank table. */
  get #ranksElsewhere(): number[] {
    return [...this.#machineOf.keys()].filter((rank) => !this.#localRanks.has(rank));
  }

  get #placeInParent(): number {
    return this.placement.rank - this.placement.parent!.firstRank;
  }

  /** The job's ranks whose calls are recorded together with this one's. */
  get #ranksHere(): readonly number[] {
    const { parent } = this.placement;
    return parent ? Array.from({ length: parent.ranks }, (_, i) => parent.firstRank + i) : this.members.locals;
  }
}

/** Every rank of the machine gives the file the same size. */
function newJobMemory(file: SharedFile, size: number): JobMemory {
  file.resize(jobMemoryBytes(size));
  return mapJobMemory(file, size);
}

function openJobMemory(place: FilePlace, size: number): JobMemory {
  using file = SharedFile.open(place);
  return mapJobMemory(file, size);
}
