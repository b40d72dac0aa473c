import { constants } from "node:os";
import { BuncclError } from "../../core/error";
import { heeded, isInForeground, onSignals, withHangupIgnored } from "../../host/process";
import { SharedFile } from "../../host/shared-file";
import { jobMemoryBytes, mapJobMemory } from "../bootstrap/job-memory";
import { describeExit, type Exit, type Failure, type RankTable } from "../health/rank-table";
import { reportLastCalls } from "../health/report";
import { ParentPipe } from "./die-with-parent";
import type { Nodes } from "./nodes";
import { StdioForwarder, settlesWithin } from "./stdio";

/** After a failure, ranks get this long to report and leave before SIGTERM, and again before SIGKILL. */
const GRACE_MS = 3000;
/** How long a survivor's errors are held back, so that those of the rank that it lost come first. */
const HOLD_MS = 1000;
/** After a signal from outside, they may have work to save. */
const SIGNAL_GRACE_MS = 60_000;

const ENDING_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"] as const;
const OTHER_SIGNALS = ["SIGUSR1", "SIGUSR2"] as const;

/** A shell script may take the descriptors up to 9 for itself, so ours come after them. */
const SPARE_FDS = Array<"ignore">(7).fill("ignore");

/** Why a process cannot be started, by the error's code. */
const SHORTAGES: Record<string, (ranks: number) => string> = {
  EMFILE: (ranks) => `${ranks} ranks need about ${3 * ranks + 32} open files. Raise the limit with \`ulimit -n\`.`,
  ENFILE: () => "the system has too many open files. Raise `fs.file-max`.",
  EAGAIN: () => "there are too many processes. Raise the limit with `ulimit -u`.",
};

type Rank = Bun.Subprocess<"inherit" | "ignore", "pipe", "pipe">;

interface LaunchOptions {
  /** The other machines' launchers, if this one starts only part of the job. */
  readonly nodes?: Nodes | undefined;
  /** More variables for the ranks. */
  readonly environment?: Record<string, string> | undefined;
  /** The descriptors of more shared files that the ranks open. */
  readonly files?: readonly number[] | undefined;
  /** Whether the survivors of a failure may go on. */
  readonly keepGoing?: boolean | undefined;
}

/**
 * Runs `size` copies of a command on this machine. Resolves to the status of the first failure, or 0. A rank that the
 * survivors have gone on without does not count.
 */
export async function launch(
  size: number,
  command: readonly string[],
  { nodes, environment, files = [], keepGoing = false }: LaunchOptions = {},
): Promise<number> {
  using file = SharedFile.create(jobMemoryBytes(size));
  using parentPipe = new ParentPipe();
  using cleanup = new DisposableStack();
  const job = new RunningJob(mapJobMemory(file, size).rankTable, parentPipe, [file.fd, ...files], nodes, keepGoing);
  cleanup.defer(() => job.end());
  cleanup.use(onSignals(heeded(ENDING_SIGNALS), (signal) => job.stop(signal)));
  cleanup.use(onSignals(OTHER_SIGNALS, (signal) => job.signal(signal)));
  return await job.run(withHangupIgnored(command), {
    BUNCCL_JOB: `${process.pid}:${file.fd}:${file.place.id}`,
    BUNCCL_SIZE: String(size),
    BUNCCL_LOCAL_SIZE: String(size),
    ...nodes?.environment,
    ...parentPipe.environment,
    ...environment,
  });
}

class RunningJob {
  readonly #rankTable: RankTable;
  readonly #parentPipe: ParentPipe;
  /** Ranks inherit these, as one in a container could not find them through /proc. */
  readonly #files: readonly number[];
  readonly #stdio = new StdioForwarder((error, to) => this.#loseOutput(error, to.fd));
  readonly #alive = new Set<Bun.Subprocess>();
  readonly #nodes: Nodes | undefined;
  /** The job's ranks that failed by themselves, in the order that this launcher heard of them. */
  readonly #failures = new Map<number, Failure>();
  readonly #timers: Timer[] = [];
  readonly #keepsGoing: boolean;
  /** For each rank, resolves once it has ended and all about that has been printed. */
  readonly #announced: readonly PromiseWithResolvers<void>[];
  #stoppedBy: NodeJS.Signals | undefined;
  #isKilling = false;
  #hasLostOutput = false;

  constructor(
    rankTable: RankTable,
    parentPipe: ParentPipe,
    files: readonly number[],
    nodes: Nodes | undefined,
    keepGoing: boolean,
  ) {
    this.#keepsGoing = keepGoing;
    if (nodes) nodes.keepsGoing = keepGoing;
    this.#announced = Array.from({ length: rankTable.size }, () => Promise.withResolvers<void>());
    this.#rankTable = rankTable;
    this.#parentPipe = parentPipe;
    this.#files = files;
    this.#nodes = nodes;
  }

  async run(command: string[], environment: Record<string, string>): Promise<number> {
    const children = Array.from({ length: this.#rankTable.size }, (_, i) => this.#start(i, command, environment));
    const ranks = Promise.all(children.map((child, i) => this.#follow(i, child)));
    const ownEnd = ranks.then(() => this.#stdio.finish());
    const isOver = (): boolean => this.#stoppedBy !== undefined;
    await Promise.all([ownEnd, this.#nodes?.follow(ownEnd, (failure) => void this.#fail(failure), isOver)]);

    const first = this.#firstFailure();
    if (!first)
      return this.#stoppedBy && this.#isKilling ? statusOf(exitBy(this.#stoppedBy)) : Number(this.#hasLostOutput);
    // It was said when it happened, but may since have scrolled away.
    if (!this.#stoppedBy && this.#failures.size > 1) await this.#say(`the first failure was that ${first.text}`);
    return statusOf(first.exit);
  }

  signal(signal: NodeJS.Signals): void {
    for (const child of this.#alive) child.kill(signal);
  }

  /** Passes on a signal that should end the job, and makes sure that it does. A second Ctrl-C ends it at once. */
  stop(signal: NodeJS.Signals): void {
    const isRepeat = signal === "SIGINT" && this.#stoppedBy === signal;
    this.#stoppedBy ??= signal;
    // The terminal has sent these two to the ranks as well, and a second would cut their handlers short.
    const isFromTerminal = (signal === "SIGINT" || signal === "SIGQUIT") && isInForeground();
    if (isRepeat) this.#kill("SIGKILL");
    else if (!isFromTerminal) this.signal(signal);
    if (signal === "SIGPIPE") this.#windDown();
    else if (this.#timers.length === 0) this.#timers.push(setTimeout(() => this.#kill("SIGKILL"), SIGNAL_GRACE_MS));
  }

  end(): void {
    for (const timer of this.#timers) clearTimeout(timer);
    this.signal("SIGKILL");
  }

  #start(localRank: number, cmd: string[], environment: Record<string, string>): Rank {
    const rank = (this.#nodes?.firstRank ?? 0) + localRank;
    const env = { ...process.env, ...environment, BUNCCL_RANK: String(rank), BUNCCL_LOCAL_RANK: String(localRank) };
    const input = rank === 0 ? "inherit" : "ignore";
    try {
      const child = this.#parentPipe.tie((fd) =>
        Bun.spawn({ cmd, env, stdio: [input, "pipe", "pipe", ...SPARE_FDS, fd, ...this.#files] }),
      );
      this.#alive.add(child);
      return child;
    } catch (cause) {
      const { code = "", message } = cause as NodeJS.ErrnoException;
      const reason = SHORTAGES[code]?.(this.#rankTable.size) ?? `${cmd[0]} cannot be run (${message}).`;
      throw new BuncclError("unavailable", `Cannot start rank ${rank}: ${reason}`, { cause });
    }
  }

  async #follow(localRank: number, child: Rank): Promise<void> {
    const rank = (this.#nodes?.firstRank ?? 0) + localRank;
    const prompts = rank === 0;
    let hold: Promise<unknown> | undefined;
    const gate = (): typeof hold => (hold ??= this.#holdFor(localRank));
    this.#stdio.add({ from: child.stdout, to: process.stdout, prompts });
    const errors = this.#stdio.add({ from: child.stderr, to: process.stderr, prompts, gate });
    await child.exited;
    this.#alive.delete(child);

    const exit = child.exitCode ?? exitBy(child.signalCode!);
    this.#rankTable.recordExit(localRank, exit);
    this.#nodes?.reportEnd(rank, describeExit(exit));
    if (exit !== 0 && !this.#isKilling) {
      // A signal is no reply to another rank's failure.
      const blames = exit < 0 ? undefined : this.#rankTable.blamedBy(localRank);
      const failure = { rank, exit, text: `rank ${rank} ${describeExit(exit)}`, blames };
      this.#nodes?.reportFailure(failure);
      await this.#fail(failure, errors);
    }
    this.#announced[localRank]!.resolve();
  }

  /** Announces it once the rank's own `errors` are out, unless it only followed from another. */
  async #fail(failure: Failure, errors?: Promise<void>): Promise<void> {
    if (this.#failures.has(failure.rank)) return;
    const { rank, exit, blames, text } = failure;
    this.#failures.set(rank, failure);
    if (!this.#keepsGoing) this.#windDown();
    await settlesWithin(errors, HOLD_MS);
    if (this.#stoppedBy || (blames !== undefined && this.#failures.has(blames))) return;
    const ranks = Array.from({ length: this.#rankTable.size }, (_, i) => (this.#nodes?.firstRank ?? 0) + i);
    const reports = errors && exit < 0 && this.#rankTable.claimReport(`rank ${rank}`);
    await this.#say(reports ? `${text}. ${reportLastCalls(this.#rankTable, ranks, text)}` : text);
  }

  #holdFor(localRank: number): Promise<unknown> | undefined {
    const culprit = this.#rankTable.blamedBy(localRank);
    const announced = culprit === undefined ? undefined : this.#announced[culprit - (this.#nodes?.firstRank ?? 0)];
    return announced && settlesWithin(announced.promise, HOLD_MS);
  }

  /** A job that nobody reads ends, as any command in a pipeline does. One whose log is on a full disk goes on. */
  #loseOutput({ code, message }: NodeJS.ErrnoException, fd: number): void {
    if (code === "EPIPE") {
      this.stop("SIGPIPE");
      return;
    }
    this.#hasLostOutput = true;
    void this.#say(`the ranks' standard ${fd === 1 ? "output" : "error"} is being lost: ${message}`);
  }

  #say(text: string): Promise<void> {
    return this.#stdio.say(`bunccl run: ${text}`);
  }

  #windDown(): void {
    if (this.#timers.length > 0) return;
    this.#timers.push(
      setTimeout(() => this.#kill("SIGTERM"), GRACE_MS),
      setTimeout(() => this.#kill("SIGKILL"), 2 * GRACE_MS),
    );
  }

  #kill(signal: NodeJS.Signals): void {
    this.#isKilling ||= this.#alive.size > 0;
    this.signal(signal);
  }

  /** A survivor can exit before the rank that it lost has been torn down, so the order of exits is not enough. */
  #firstFailure(): Failure | undefined {
    const failures = [...this.#failures.values()].filter(
      ({ rank }) => !(this.#keepsGoing && this.#rankTable.isExcused(rank)),
    );
    return failures.find(({ blames }) => !this.#failures.has(blames ?? -1)) ?? failures[0];
  }
}

function exitBy(signal: NodeJS.Signals | number): Exit {
  return -(typeof signal === "number" ? signal : constants.signals[signal]);
}

/** As a shell reports it. */
function statusOf(exit: Exit): number {
  return exit >= 0 ? exit : 128 - exit;
}
