import { type BuncclError, note } from "../core/error";
import { atExit } from "../core/exit";
import type { Network } from "../core/network";
import { cpuQuota } from "../host/cpus";
import { hostKernels } from "../host/kernels";
import { machine } from "../host/machine";
import { unmapWithWorker } from "../host/memory";
import { type FilePlace, SharedFile } from "../host/shared-file";
import type { Bootstrap } from "./bootstrap/bootstrap";
import { JOB_PAYLOAD_BYTES, type JobMemory, jobMemoryBytes, mapJobMemory } from "./bootstrap/job-memory";
import type { MpiOnDemand } from "./bootstrap/mpi-on-demand";
import { OobRouter } from "./bootstrap/oob";
import { type Placement, readPlacement } from "./bootstrap/placement";
import type { UcxAccess } from "./bootstrap/ucx";
import { ControlPlane } from "./control/control-plane";
import { Members } from "./control/members";
import { type PartedMemory, SharedState } from "./control/shared-state";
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

/** The messages about starting MPI belongs to no communicator. */
const MPI_CONTEXT = Number.POSITIVE_INFINITY;

let joining: Promise<Job> | undefined;

/** This process's membership of its job. It lasts as long as the process, and serves every communicator. */
export class Job implements Liveness {
  readonly placement: Placement;
  /** All of the job's ranks. */
  readonly members: Members;
  /** Whether the ranks met through MPI, which is then there for data too. */
  readonly hasMpi: boolean;
  /** Under srun with PMI, starts MPI for the data that has no other way. */
  readonly mpiOnDemand: MpiOnDemand | undefined;
  /** An address of this machine that another has talked to, if one is known. */
  readonly provenAddress: string | undefined;
  /** Where ranks meet to open communicators. */
  readonly control: ControlPlane;
  readonly recorder: FlightRecorder;
  readonly #machineOf: readonly number[];
  readonly #rankTable: RankTable;
  /** The rank table that `bunccl run` reads, which on one machine is the same. */
  readonly #parentTable: RankTable | undefined;
  readonly #router: OobRouter | undefined;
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
    if (parentMemory && !rendezvous) return new Job(placement, rank, Array(size).fill(0), parentMemory, parentMemory);

    using offered = SharedFile.create(0);
    if (size === 1) return new Job(placement, 0, [0], newJobMemory(offered, 1), parentMemory);

    const [{ bootstrap }, machines] = await Promise.all([
      import("./bootstrap/bootstrap"),
      import("./bootstrap/machines"),
    ]);
    const met = await bootstrap(placement, machines.ownInfo(offered), timeout);
    const router = new OobRouter(met.transport);
    const found = await machines.findMachines(met.peers, met.rank, router.channel(JOB_CONTEXT), timeout);
    using file = found.file;
    const { machineOf } = found;
    const locals = machineOf.filter((machine) => machine === machineOf[met.rank]).length;
    if (locals < machineOf.length) met.noteSpread?.();
    machine.name = machines.nameOfMachine(met.peers, machineOf, met.rank);
    machine.hasNamesake = met.peers.some(
      ({ host }, other) => host === met.peers[met.rank]!.host && machineOf[other] !== machineOf[met.rank],
    );
    return new Job(placement, met.rank, machineOf, newJobMemory(file, locals), parentMemory, met, router);
  }

  private constructor(
    placement: Placement,
    rank: number,
    machineOf: readonly number[],
    memory: JobMemory,
    parentMemory: JobMemory | undefined,
    met?: Bootstrap,
    router?: OobRouter,
  ) {
    this.placement = placement;
    this.members = new Members([...machineOf.keys()], rank, machineOf);
    this.hasMpi = met?.throughMpi ?? false;
    this.provenAddress = met?.provenAddress;
    this.#machineOf = machineOf;
    this.#rankTable = memory.rankTable;
    this.#parentTable = parentMemory?.rankTable;
    this.#router = router;
    this.mpiOnDemand = met?.openMpiOnDemand?.(this.members, router!.channel(MPI_CONTEXT));
    this.#rankTable.join(this.localRank);
    // The launcher reports a death that no rank has noticed, so where there is one, the records are in its memory.
    this.recorder = (this.#parentTable ?? this.#rankTable).recorderOf(this.#ranksHere.indexOf(rank));
    this.control = this.newControl(this.members, memory, JOB_PAYLOAD_BYTES, JOB_CONTEXT, Number.POSITIVE_INFINITY);
    atExit("communicators", (status) => {
      this.#rankTable.noteLeaving(this.localRank);
      if (status === 0) this.control.sayGoodbye();
    });
    if (!Bun.isMainThread) this.#endWithWorker(memory, parentMemory === undefined && machineOf.length === 1);
  }

  /** This rank's position among the job's ranks on its machine. */
  get localRank(): number {
    return this.members.localRankOf(this.members.rank);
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
    return ++this.#commIds * this.members.size + this.members.rank;
  }

  labelOf(commId: number): number {
    return Math.floor(commId / this.members.size);
  }

  membersOf(jobRanks: readonly number[]): Members {
    return new Members(jobRanks, this.members.rank, this.#machineOf);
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
    shared.spins = this.#rankTable.isCrowded(this.localRank) ? 0 : SPINS;
    shared.awakeMicroseconds = this.members.locals.length > cpuQuota() ? RATIONED_AWAKE_US : AWAKE_US;
    const oob = members.spansMachines ? this.#router!.channel(commId) : undefined;
    return new ControlPlane(members, new StepRing(shared, payloadBytes), this, oob, timeout, commId, network);
  }

  exitReasonOf(rank: number): string | undefined {
    const localRank = this.members.localRankOf(rank);
    const transport = this.#router?.transport;
    if (localRank < 0) return transport!.exitReasonOf(rank) ?? transport!.outage;
    // The rank table knows nothing of a rank that died before it took its place there.
    if (!this.#rankTable.hasJoined(localRank)) this.#router?.collect();
    return this.#rankTable.exitReasonOf(localRank) ?? transport?.exitReasonOf(rank);
  }

  /** The survivors have gone on without these ranks. */
  excuse(ranks: readonly number[]): void {
    const { parent } = this.placement;
    for (const rank of ranks) this.#parentTable?.excuse(rank);
    if (parent) this.#parentTable!.forgetBlame(this.members.rank - parent.firstRank);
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
    this.#rankTable.publishAwaited(this.localRank, ranks);
  }

  awaitedBy(rank: number, within: number): number[] {
    const localRank = this.members.localRankOf(rank);
    return localRank < 0 ? [] : this.#rankTable.awaitedBy(localRank, within);
  }

  claimNote(within: number): boolean {
    return this.#rankTable.claimNote(within);
  }

  noteFailure(culprit: number | undefined): void {
    this.#router?.transport.noteFailure?.();
    this.mpiOnDemand?.noteFailure();
    const { parent } = this.placement;
    // A rank that closes on a pending call names itself, and the launcher must still take it for the first failure.
    if (parent && culprit !== undefined && culprit !== this.members.rank)
      this.#parentTable!.blame(this.members.rank - parent.firstRank, culprit);
  }

  /** A process may start any number of Workers. Only one that is terminated while it has peers leaves its mapping. */
  #endWithWorker({ address, bytes }: JobMemory, isAlone: boolean): void {
    const release = (): void => {
      this.#rankTable.release(this.localRank, !isAlone);
      unmapWithWorker(address, bytes);
    };
    if (isAlone) release();
    else atExit("memory", release);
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
