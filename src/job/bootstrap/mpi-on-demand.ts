// Under srun, MPI starts only once some data has no other way, because an MPI that does not suit Slurm ends the process.
import { libmpi } from "../../../ffi/mpi";
import { attempt, BuncclError, hasCode, showRanks } from "../../core/error";
import { atExit } from "../../core/exit";
import { WaitClock } from "../../core/wait-clock";
import { nap } from "../../host/wait";
import { MpiHandle } from "../../mpi/handle";
import { beforeMpiStarts, hasMpiStarted, mpiLibrary } from "../../mpi/runtime";
import type { Members } from "../control/members";
import { peerLostError, timeoutError } from "../health/failure";
import { heedSignalsInCall, idleHooks } from "../progress";
import { armKillTimer } from "./kill-timer";
import { KIND, type OobChannel } from "./oob";

/** What a rank tells all the others, once each. */
const VOTE = { ready: 0, lacksMpi: 1, exits: 2 } as const;

/** How often a rank that is idle in its event loop looks for votes. */
const LOOK_MS = 20;
/** How long a rank that has seen a failure waits at exit for the others, one of which may be stuck for good. */
const PARTING_MS = 10_000;

const STARTING = "the start of MPI";
const WHY = "to move arrays between machines (with --mpi=none, NCCL moves them if there are GPUs)";

/**
 * MPI_Init takes every rank of the job, while the need may come from two. So a rank that needs it says that it is
 * ready, the others answer as soon as they wait, idle or exit, and none enters MPI before all have.
 */
export class MpiOnDemand {
  readonly #members: Members;
  readonly #oob: OobChannel;
  readonly #timeout: number;
  readonly #tags = new Map<number, number>();
  #world: MpiHandle | undefined;
  #failure: unknown;
  #isStarting = false;
  #hasAnswered = false;
  #hasSeenFailure = false;

  /** `members` are all of the job's ranks. */
  constructor(members: Members, oob: OobChannel, timeout: number) {
    this.#members = members;
    this.#oob = oob;
    this.#timeout = timeout;
    const answer = (): void => this.#answer();
    idleHooks.add(answer);
    setInterval(answer, LOOK_MS).unref();
    beforeMpiStarts.push(() => void (this.#isStarting || this.start()));
    atExit("communicators", (status) => status === 0 && this.#stay());
    if (hasMpiStarted()) this.start();
  }

  get hasStarted(): boolean {
    return this.#world !== undefined;
  }

  get isInstalled(): boolean {
    return libmpi.isInstalled();
  }

  /** Blocks until MPI has started, and returns a handle in which each rank has its number in the job. */
  start(): MpiHandle {
    if (this.#world) return this.#world;
    this.#hasAnswered = true;
    if (this.#failure) throw this.#failure;
    try {
      this.#awaitAll();
      this.#isStarting = true;
      using _guard = guardMpiStart(this.#timeout, WHY);
      using _killTimer = this.#oob.transport.armKillOnLoss?.(
        `bunccl: ending the job, because a rank was lost in ${STARTING}.`,
      );
      this.#world = MpiHandle.world().split(0, this.#members.rank)!;
      return this.#world;
    } catch (error) {
      // A rank that was late may yet come.
      if (!hasCode(error, "timeout", "interrupted")) this.#failure = error;
      throw error;
    } finally {
      this.#isStarting = false;
    }
  }

  /** A tag on that handle that this rank has not yet given out for messages from the peer. */
  newTag(peer: number): number {
    const tag = (this.#tags.get(peer) ?? 0) + 1;
    this.#tags.set(peer, tag);
    return tag;
  }

  noteFailure(): void {
    this.#hasSeenFailure = true;
  }

  #awaitAll(): void {
    try {
      libmpi.load();
    } catch (error) {
      this.#vote(VOTE.lacksMpi);
      throw lackError([this.#members.rank], ` ${(error as Error).message}`);
    }
    this.#vote(VOTE.ready);
    for (const clock = new WaitClock(); ; nap()) {
      heedSignalsInCall();
      this.#oob.collect();
      const lacking = this.#ranks((rank) => this.#hasVoted(rank, VOTE.lacksMpi));
      if (lacking.length > 0) throw lackError(lacking);
      const [lost] = this.#ranks((rank) => this.#exitReasonOf(rank) !== undefined);
      if (lost !== undefined) throw peerLostError(lost, this.#exitReasonOf(lost)!, STARTING);
      const late = this.#ranks((rank) => !this.#hasVoted(rank, VOTE.ready));
      if (late.length === 0) return;
      if (clock.read() > this.#timeout) {
        const hint = "MPI starts when an array first needs it, and takes every rank of the job. ";
        throw timeoutError(late, this.#timeout, STARTING, hint);
      }
    }
  }

  /** Takes part if another rank has asked. */
  #answer(): void {
    if (this.#world || this.#failure) return;
    this.#oob.collect();
    if (this.#oob.votes.size === 0) return;
    const isReady = (rank: number): boolean => this.#hasVoted(rank, VOTE.ready);
    const { jobRanks } = this.#members;
    // A rank that has waited in vain once does not hold up its script again.
    if (!(this.#hasAnswered ? jobRanks.every(isReady) : jobRanks.some(isReady))) return;
    // The ranks that need MPI throw the same error.
    attempt(() => this.start());
  }

  /** At exit, waits for as long as another rank could still need this one to start MPI. */
  #stay(): void {
    this.#vote(VOTE.exits);
    this.#waitAtExit(() => {
      this.#answer();
      const isOver = (rank: number): boolean =>
        Boolean(this.#exitReasonOf(rank)) || this.#hasVoted(rank, VOTE.lacksMpi);
      const { jobRanks } = this.#members;
      return (
        this.hasStarted ||
        !!this.#failure ||
        jobRanks.some(isOver) ||
        jobRanks.every((rank) => this.#hasVoted(rank, VOTE.exits))
      );
    });
    if (!this.hasStarted) return;
    // MPI_Finalize would wait for ever for a rank that has died. Throwing aborts the job instead.
    const missing = (): number[] => this.#ranks((rank) => !this.#hasVoted(rank, VOTE.exits));
    this.#waitAtExit(() => missing().every((rank) => this.#exitReasonOf(rank)));
    const ranks = missing();
    if (ranks.length > 0)
      throw new BuncclError(
        "peer-lost",
        `Ending the job, because MPI cannot be finalized without ${showRanks(ranks)}.`,
        { ranks },
      );
  }

  #waitAtExit(isDone: () => boolean): void {
    const patience = this.#hasSeenFailure ? PARTING_MS : Number.POSITIVE_INFINITY;
    for (const clock = new WaitClock(); !isDone() && clock.read() < patience; this.#oob.collect()) Bun.sleepSync(1);
  }

  #vote(vote: number): void {
    const { rank } = this.#members;
    if (this.#hasVoted(rank, vote)) return;
    this.#oob.deliver(KIND.vote, rank, Uint8Array.of(vote));
    this.#oob.send(
      KIND.vote,
      this.#ranks((other) => other !== rank),
      Uint8Array.of(vote),
    );
  }

  #hasVoted(rank: number, vote: number): boolean {
    return ((this.#oob.votes.get(rank) ?? 0) & (1 << vote)) !== 0;
  }

  #exitReasonOf(rank: number): string | undefined {
    const { transport } = this.#oob;
    return rank === this.#members.rank ? undefined : (transport.exitReasonOf(rank) ?? transport.outage);
  }

  #ranks(matches: (rank: number) => boolean): number[] {
    return this.#members.jobRanks.filter(matches);
  }
}

function lackError(ranks: readonly number[], detail = ""): BuncclError {
  return new BuncclError(
    "unavailable",
    `The job needs MPI, and none that suits this srun is installed for ${showRanks(ranks)}. Open MPI needs --mpi=pmix, ` +
      `and MPICH --mpi=pmi2. With NCCL and a GPU for each rank, arrays cross machines without MPI.${detail}`,
    { ranks },
  );
}

/** Gives a start of MPI under srun a deadline, and says what to do if MPI ends the process. Dispose of it afterwards. */
export function guardMpiStart(timeout: number, why: string): Disposable {
  const { path, version } = mpiLibrary();
  const advice =
    `bunccl: a rank ended while it started ${version} (${path}), ${why}. That MPI may not be built for this Slurm. ` +
    "Pass the --mpi that it was built for (`srun --mpi=list` shows them), set MPI_HOME to another MPI, or start the job " +
    "with that MPI's mpirun.";
  const stack = new DisposableStack();
  // MPI ends a process with _exit or a signal, so only another process can speak. Its input closes when this one ends.
  if (Bun.which("sh")) {
    const witness = Bun.spawn(["sh", "-c", 'read -r _; printf "%s\\n" "$0" >&2', advice], {
      stdio: ["pipe", "ignore", "inherit"],
    });
    witness.unref();
    stack.defer(() => witness.kill("SIGKILL"));
  }
  stack.use(armKillTimer(timeout, `bunccl: ending the job, because MPI has not started within ${timeout} ms.`));
  return stack;
}
