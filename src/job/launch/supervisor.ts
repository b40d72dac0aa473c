import { constants } from "node:os";
import { BuncclError } from "../../core/error";
import { collectedViewOf } from "../../host/memory";
import { SharedFile } from "../../host/shared-file";
import { jobMemoryBytes, mapJobMemory } from "../bootstrap/job-memory";
import { describeExit, type Exit, type Failure, type RankTable } from "../health/rank-table";
import { ParentPipe } from "./die-with-parent";

/** After a failure, ranks get this long to report and leave before SIGTERM, and again before SIGKILL. */
const GRACE_MS = 3000;

/** A shell script may take the descriptors up to 9 for itself, so ours come after them. */
const SPARE_FDS = Array<"ignore">(7).fill("ignore");
/** Where a rank finds the first of the `files` that it was started with. */
export const FIRST_FILE_FD = 3 + SPARE_FDS.length + 2;

/** Why a process cannot be started, by the error's code. */
const SHORTAGES: Record<string, (ranks: number) => string> = {
  EMFILE: (ranks) => `${ranks} ranks need about ${3 * ranks + 32} open files. Raise the limit with \`ulimit -n\`.`,
  ENFILE: () => "the system has too many open files. Raise `fs.file-max`.",
  EAGAIN: () => "there are too many processes. Raise the limit with `ulimit -u`.",
};

/** A rank's process or thread. */
export interface Running {
  kill(signal: NodeJS.Signals): void;
}

type Stdio = Bun.Spawn.Readable & Bun.Spawn.Writable;

/** The parent of a job's ranks on one machine. It tells them of each other's ends, and finds the failure that came first. */
export class Supervisor implements Disposable {
  readonly rankTable: RankTable;
  /** The number in the job of this machine's first rank. */
  readonly firstRank: number;
  /** The job's ranks that failed by themselves, in the order that they became known here. */
  readonly failures = new Map<number, Failure>();
  /** Whether it has ended a rank. How the ranks end from then on is no failure of theirs. */
  isKilling = false;
  readonly #file: SharedFile;
  readonly #parentPipe = new ParentPipe();
  readonly #alive = new Map<number, Running>();
  readonly #timers: Timer[] = [];

  constructor(size: number, firstRank = 0) {
    this.#file = SharedFile.create(jobMemoryBytes(size));
    this.rankTable = mapJobMemory(this.#file, size, collectedViewOf).rankTable;
    this.firstRank = firstRank;
  }

  /** What `init()` goes by. `more` may make the job larger than this machine's part. */
  environmentOf(localRank: number, more?: Record<string, string>): Record<string, string | undefined> {
    const size = String(this.rankTable.size);
    return {
      ...process.env,
      BUNCCL_JOB: `${process.pid}:${this.#file.fd}:${this.#file.place.id}`,
      BUNCCL_SIZE: size,
      BUNCCL_LOCAL_SIZE: size,
      BUNCCL_RANK: String(this.firstRank + localRank),
      BUNCCL_LOCAL_RANK: String(localRank),
      BUNCCL_ROLE: "",
      ...more,
    };
  }

  /** Starts a rank that cannot outlive this process. It inherits the files, as from a container /proc would not show them. */
  start<Out extends Stdio>(
    localRank: number,
    cmd: string[],
    [input, output]: [Bun.Spawn.Writable, Out],
    files: readonly number[],
    environment?: Record<string, string>,
  ): Bun.Subprocess<Bun.Spawn.Writable, Out, Out> {
    const env = this.environmentOf(localRank, { ...this.#parentPipe.environment, ...environment });
    try {
      const child = this.#parentPipe.tie((fd) =>
        Bun.spawn({ cmd, env, stdio: [input, output, output, ...SPARE_FDS, fd, this.#file.fd, ...files] }),
      );
      this.add(localRank, child);
      return child;
    } catch (cause) {
      const { code = "", message } = cause as NodeJS.ErrnoException;
      const reason = SHORTAGES[code]?.(this.rankTable.size) ?? `${cmd[0]} cannot be run (${message}).`;
      throw new BuncclError("unavailable", `Cannot start rank ${this.firstRank + localRank}: ${reason}`, { cause });
    }
  }

  add(localRank: number, rank: Running): void {
    this.#alive.set(localRank, rank);
  }

  /** Tells the others that a rank has ended. Returns its failure, if it had one of its own. */
  recordEnd(localRank: number, exit: Exit, hasFailed = exit !== 0): Failure | undefined {
    this.#alive.delete(localRank);
    // Its peers must not take an early exit with status 0 for a good end.
    if (hasFailed && exit === 0) this.rankTable.noteLeaving(localRank, 1);
    this.rankTable.recordExit(localRank, exit);
    if (!hasFailed || this.isKilling) return undefined;
    const rank = this.firstRank + localRank;
    // A signal is no reply to another rank's failure.
    const blames = exit < 0 ? undefined : this.rankTable.blamedBy(localRank);
    return { rank, exit, text: `rank ${rank} ${describeExit(exit)}`, blames };
  }

  /** A survivor can exit before the rank that it lost has been torn down, so the order of exits is not enough. */
  firstFailure(counts: (failure: Failure) => boolean = () => true): Failure | undefined {
    const failures = [...this.failures.values()].filter(counts);
    return failures.find(({ blames }) => !this.failures.has(blames ?? -1)) ?? failures[0];
  }

  signal(signal: NodeJS.Signals): void {
    for (const rank of this.#alive.values()) rank.kill(signal);
  }

  kill(signal: NodeJS.Signals): void {
    this.isKilling ||= this.#alive.size > 0;
    this.signal(signal);
  }

  /** Sends each signal after its milliseconds, unless an end is under way already. */
  windDown(after: { [S in NodeJS.Signals]?: number } = { SIGTERM: GRACE_MS, SIGKILL: 2 * GRACE_MS }): void {
    if (this.#timers.length > 0) return;
    for (const [signal, ms] of Object.entries(after))
      this.#timers.push(setTimeout(() => this.kill(signal as NodeJS.Signals), ms));
  }

  [Symbol.dispose](): void {
    for (const timer of this.#timers) clearTimeout(timer);
    this.kill("SIGKILL");
    this.#parentPipe[Symbol.dispose]();
    this.#file[Symbol.dispose]();
  }
}

export function exitBy(signal: NodeJS.Signals | number): Exit {
  return -(typeof signal === "number" ? signal : constants.signals[signal]);
}

export async function exitOf(child: Bun.Subprocess): Promise<Exit> {
  await child.exited;
  return child.exitCode ?? exitBy(child.signalCode!);
}
