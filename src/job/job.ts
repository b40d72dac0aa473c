import { type BuncclError, note } from "../core/error";
import { atExit } from "../core/exit";
import { hostKernels } from "../host/kernels";
import { machine } from "../host/machine";
import { unmapWithWorker } from "../host/memory";
import { type FilePlace, SharedFile } from "../host/shared-file";
import type { Introductions } from "./bootstrap/bootstrap";
import { JOB_PAYLOAD_BYTES, type JobMemory, jobMemoryBytes, mapJobMemory } from "./bootstrap/job-memory";
import type { MpiOnDemand } from "./bootstrap/mpi-on-demand";
import { Mailroom } from "./bootstrap/oob";
import { type Placement, readPlacement } from "./bootstrap/placement";
import { Control } from "./control/control-plane";
import { Members } from "./control/members";
import { Commons, type PartedMemory } from "./control/shared-state";
import { Board } from "./control/step-ring";
import type { Flight } from "./health/flight-recorder";
import type { Roster } from "./health/rank-table";
import { reportFlights } from "./health/report";
import type { Lives } from "./health/watchdog";
import { joinTether } from "./launch/die-with-parent";

/** A few microseconds of polling between visits to the scheduler. */
const SPINS = 64;
/** The number of the communicator in which all ranks meet. */
const JOB_CONTEXT = 0;

/** The mail about starting MPI belongs to no communicator. */
const MPI_CONTEXT = Number.POSITIVE_INFINITY;

let joining: Promise<Job> | undefined;

/** This process's membership of its job. It lasts as long as the process, and serves every communicator. */
export class Job implements Lives {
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
  readonly control: Control;
  readonly flight: Flight;
  readonly #machineOf: readonly number[];
  readonly #roster: Roster;
  /** The roster that `bunccl run` reads, which on one machine is the same. */
  readonly #parentRoster: Roster | undefined;
  readonly #mailroom: Mailroom | undefined;
  #contexts = 0;

  /** The first call's timeout serves for finding the other ranks. */
  static join(timeout: number): Promise<Job> {
    // A process joins only once, so bad settings are found first.
    hostKernels();
    joining ??= Job.#join(readPlacement(), timeout);
    return joining;
  }

  static async #join(placement: Placement, timeout: number): Promise<Job> {
    const { rank, size, parent, rendezvous } = placement;
    if (parent) joinTether(parent.pid);
    const parentMemory = parent && openJobMemory(parent, parent.ranks);
    if (parentMemory && !rendezvous) return new Job(placement, rank, Array(size).fill(0), parentMemory, parentMemory);

    using offered = SharedFile.create(0);
    if (size === 1) return new Job(placement, 0, [0], newJobMemory(offered, 1), parentMemory);

    const [{ introduce }, machines] = await Promise.all([
      import("./bootstrap/bootstrap"),
      import("./bootstrap/machines"),
    ]);
    const met = await introduce(placement, machines.ownCard(offered), timeout);
    const mailroom = new Mailroom(met.courier);
    const found = await machines.findMachines(met.cards, met.rank, mailroom.mailbox(JOB_CONTEXT), timeout);
    using file = found.file;
    const { machineOf } = found;
    const locals = machineOf.filter((machine) => machine === machineOf[met.rank]).length;
    if (locals < machineOf.length) met.noteSpread?.();
    machine.name = machines.nameOfMachine(met.cards, machineOf, met.rank);
    machine.hasNamesake = met.cards.some(
      ({ host }, other) => host === met.cards[met.rank]!.host && machineOf[other] !== machineOf[met.rank],
    );
    return new Job(placement, met.rank, machineOf, newJobMemory(file, locals), parentMemory, met, mailroom);
  }

  private constructor(
    placement: Placement,
    rank: number,
    machineOf: readonly number[],
    memory: JobMemory,
    parentMemory: JobMemory | undefined,
    met?: Introductions,
    mailroom?: Mailroom,
  ) {
    this.placement = placement;
    this.members = new Members([...machineOf.keys()], rank, machineOf);
    this.hasMpi = met?.throughMpi ?? false;
    this.provenAddress = met?.provenAddress;
    this.#machineOf = machineOf;
    this.#roster = memory.roster;
    this.#parentRoster = parentMemory?.roster;
    this.#mailroom = mailroom;
    this.mpiOnDemand = met?.openMpiOnDemand?.(this.members, mailroom!.mailbox(MPI_CONTEXT));
    this.#roster.join(this.localRank);
    // The launcher reports a death that no rank has noticed, so where there is one, the records are in its memory.
    this.flight = (this.#parentRoster ?? this.#roster).flightOf(this.#ranksHere.indexOf(rank));
    this.control = this.newControl(this.members, memory, JOB_PAYLOAD_BYTES, JOB_CONTEXT, Number.POSITIVE_INFINITY);
    atExit("communicators", (status) => {
      this.#roster.noteLeaving(this.localRank);
      if (status === 0) this.control.watch.leave();
    });
    if (!Bun.isMainThread) this.#endWithWorker(memory, parentMemory === undefined && machineOf.length === 1);
  }

  /** This rank's position among the job's ranks on its machine. */
  get localRank(): number {
    return this.members.localRankOf(this.members.rank);
  }

  /** A number that no other communicator of the job has. */
  newContext(): number {
    return ++this.#contexts * this.members.size + this.members.rank;
  }

  labelOf(context: number): number {
    return Math.floor(context / this.members.size);
  }

  membersOf(jobRanks: readonly number[]): Members {
    return new Members(jobRanks, this.members.rank, this.#machineOf);
  }

  /** `memory` has a part for each of the members on this machine. */
  newControl(members: Members, memory: PartedMemory, payloadBytes: number, context: number, timeout: number): Control {
    const commons = new Commons(memory, members.localRankOf(members.rank));
    commons.spins = this.#roster.isCrowded(this.localRank) ? 0 : SPINS;
    const mailbox = members.spansMachines ? this.#mailroom!.mailbox(context) : undefined;
    return new Control(members, new Board(commons, payloadBytes), this, mailbox, timeout, context);
  }

  fateOf(rank: number): string | undefined {
    const localRank = this.members.localRankOf(rank);
    const courier = this.#mailroom?.courier;
    if (localRank < 0) return courier!.fateOf(rank) ?? courier!.outage;
    // The roster knows nothing of a rank that died before it took its place there.
    if (!this.#roster.hasJoined(localRank)) this.#mailroom?.collect();
    return this.#roster.fateOf(localRank) ?? courier?.fateOf(rank);
  }

  /** The same, by news that reaches all machines in one order with the mail. */
  agreedFateOf(rank: number): string | undefined {
    const { courier } = this.#mailroom!;
    return courier.fateOf(rank) ?? courier.outage;
  }

  /** The survivors have gone on without these ranks. */
  excuse(ranks: readonly number[]): void {
    const { parent } = this.placement;
    for (const rank of ranks) this.#parentRoster?.excuse(rank);
    if (parent) this.#parentRoster!.forgetBlame(this.members.rank - parent.firstRank);
  }

  report({ code, message }: BuncclError, culprit: number | undefined): void {
    const roster = this.#parentRoster ?? this.#roster;
    if (roster.claimReport(code === "peer-lost" ? `rank ${culprit}` : message))
      note(reportFlights(roster, this.#ranksHere, message));
  }

  networkHint(): string {
    if (!this.members.spansMachines || !(this.hasMpi || this.mpiOnDemand?.hasStarted)) return "";
    return (require("../mpi/network") as typeof import("../mpi/network")).bridgeHint();
  }

  publishAwaited(ranks: readonly number[]): void {
    this.#roster.publishAwaited(this.localRank, ranks);
  }

  awaitedBy(rank: number, within: number): number[] {
    const localRank = this.members.localRankOf(rank);
    return localRank < 0 ? [] : this.#roster.awaitedBy(localRank, within);
  }

  claimNote(within: number): boolean {
    return this.#roster.claimNote(within);
  }

  noteFailure(culprit: number | undefined): void {
    this.#mailroom?.courier.noteFailure?.();
    this.mpiOnDemand?.noteFailure();
    const { parent } = this.placement;
    // A rank that closes on a pending call names itself, and the launcher must still take it for the first failure.
    if (parent && culprit !== undefined && culprit !== this.members.rank)
      this.#parentRoster!.blame(this.members.rank - parent.firstRank, culprit);
  }

  /** A process may start any number of Workers. Only one that is terminated while it has peers leaves its mapping. */
  #endWithWorker({ address, bytes }: JobMemory, isAlone: boolean): void {
    const release = (): void => {
      this.#roster.release(this.localRank, !isAlone);
      unmapWithWorker(address, bytes);
    };
    if (isAlone) release();
    else atExit("memory", release);
  }

  /** The job's ranks whose flights are recorded together with this one's. */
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
