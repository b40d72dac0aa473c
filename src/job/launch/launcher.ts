import { constants } from "node:os";
import { BuncclError } from "../../core/error";
import { heeded, isInForeground, onSignals, withHangupIgnored } from "../../host/process";
import { SharedFile } from "../../host/shared-file";
import { jobMemoryBytes, mapJobMemory } from "../bootstrap/job-memory";
import { describeExit, type Exit, type Failure } from "../health/rank-table";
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
  const { rankTable } = mapJobMemory(file, size);
  const firstRank = nodes?.firstRank ?? 0;
  /** Ranks inherit these, as one in a container could not find them through /proc. */
  const inherited = [file.fd, ...files];
  const stdio = new StdioForwarder((error, to) => loseOutput(error, to.fd));
  const alive = new Set<Bun.Subprocess>();
  /** The job's ranks that failed by themselves, in the order that this launcher heard of them. */
  const failures = new Map<number, Failure>();
  const timers: Timer[] = [];
  /** For each rank, resolves once it has ended and all about that has been printed. */
  const announced = Array.from({ length: size }, () => Promise.withResolvers<void>());
  let stoppedBy: NodeJS.Signals | undefined;
  let isKilling = false;
  let hasLostOutput = false;

  if (nodes) nodes.keepsGoing = keepGoing;
  cleanup.defer(end);
  cleanup.use(onSignals(heeded(ENDING_SIGNALS), stop));
  cleanup.use(onSignals(OTHER_SIGNALS, signalAll));
  const cmd = withHangupIgnored(command);
  const variables = {
    BUNCCL_JOB: `${process.pid}:${file.fd}:${file.place.id}`,
    BUNCCL_SIZE: String(size),
    BUNCCL_LOCAL_SIZE: String(size),
    ...nodes?.environment,
    ...parentPipe.environment,
    ...environment,
  };
  const children = Array.from({ length: size }, (_, localRank) => start(localRank));
  const ownEnd = Promise.all(children.map((child, i) => follow(i, child))).then(() => stdio.finish());
  const isOver = (): boolean => stoppedBy !== undefined;
  await Promise.all([ownEnd, nodes?.follow(ownEnd, (failure) => void fail(failure), isOver)]);

  const first = firstFailure();
  if (!first) return stoppedBy && isKilling ? statusOf(exitBy(stoppedBy)) : Number(hasLostOutput);
  // It was said when it happened, but may since have scrolled away.
  if (!stoppedBy && failures.size > 1) await say(`the first failure was that ${first.text}`);
  return statusOf(first.exit);

  function signalAll(signal: NodeJS.Signals): void {
    for (const child of alive) child.kill(signal);
  }

  /** Passes on a signal that should end the job, and makes sure that it does. A second Ctrl-C ends it at once. */
  function stop(signal: NodeJS.Signals): void {
    const isRepeat = signal === "SIGINT" && stoppedBy === signal;
    stoppedBy ??= signal;
    // The terminal has sent these two to the ranks as well, and a second would cut their handlers short.
    const isFromTerminal = (signal === "SIGINT" || signal === "SIGQUIT") && isInForeground();
    if (isRepeat) kill("SIGKILL");
    else if (!isFromTerminal) signalAll(signal);
    if (signal === "SIGPIPE") windDown();
    else if (timers.length === 0) timers.push(setTimeout(() => kill("SIGKILL"), SIGNAL_GRACE_MS));
  }

  function end(): void {
    for (const timer of timers) clearTimeout(timer);
    signalAll("SIGKILL");
  }

  function start(localRank: number): Rank {
    const rank = firstRank + localRank;
    const env = { ...process.env, ...variables, BUNCCL_RANK: String(rank), BUNCCL_LOCAL_RANK: String(localRank) };
    const input = rank === 0 ? "inherit" : "ignore";
    try {
      const child = parentPipe.tie((fd) =>
        Bun.spawn({ cmd, env, stdio: [input, "pipe", "pipe", ...SPARE_FDS, fd, ...inherited] }),
      );
      alive.add(child);
      return child;
    } catch (cause) {
      const { code = "", message } = cause as NodeJS.ErrnoException;
      const reason = SHORTAGES[code]?.(size) ?? `${cmd[0]} cannot be run (${message}).`;
      throw new BuncclError("unavailable", `Cannot start rank ${rank}: ${reason}`, { cause });
    }
  }

  async function follow(localRank: number, child: Rank): Promise<void> {
    const rank = firstRank + localRank;
    const prompts = rank === 0;
    let hold: Promise<unknown> | undefined;
    const gate = (): typeof hold => (hold ??= holdFor(localRank));
    stdio.add({ from: child.stdout, to: process.stdout, prompts });
    const errors = stdio.add({ from: child.stderr, to: process.stderr, prompts, gate });
    await child.exited;
    alive.delete(child);

    const exit = child.exitCode ?? exitBy(child.signalCode!);
    rankTable.recordExit(localRank, exit);
    nodes?.reportEnd(rank, describeExit(exit));
    if (exit !== 0 && !isKilling) {
      // A signal is no reply to another rank's failure.
      const blames = exit < 0 ? undefined : rankTable.blamedBy(localRank);
      const failure = { rank, exit, text: `rank ${rank} ${describeExit(exit)}`, blames };
      nodes?.reportFailure(failure);
      await fail(failure, errors);
    }
    announced[localRank]!.resolve();
  }

  /** Announces it once the rank's own `errors` are out, unless it only followed from another. */
  async function fail(failure: Failure, errors?: Promise<void>): Promise<void> {
    if (failures.has(failure.rank)) return;
    const { rank, exit, blames, text } = failure;
    failures.set(rank, failure);
    if (!keepGoing) windDown();
    await settlesWithin(errors, HOLD_MS);
    if (stoppedBy || (blames !== undefined && failures.has(blames))) return;
    const ranks = Array.from({ length: size }, (_, i) => firstRank + i);
    const reports = errors && exit < 0 && rankTable.claimReport(`rank ${rank}`);
    await say(reports ? `${text}. ${reportLastCalls(rankTable, ranks, text)}` : text);
  }

  function holdFor(localRank: number): Promise<unknown> | undefined {
    const culprit = rankTable.blamedBy(localRank);
    const its = culprit === undefined ? undefined : announced[culprit - firstRank];
    return its && settlesWithin(its.promise, HOLD_MS);
  }

  /** A job that nobody reads ends, as any command in a pipeline does. One whose log is on a full disk goes on. */
  function loseOutput({ code, message }: NodeJS.ErrnoException, fd: number): void {
    if (code === "EPIPE") {
      stop("SIGPIPE");
      return;
    }
    hasLostOutput = true;
    void say(`the ranks' standard ${fd === 1 ? "output" : "error"} is being lost: ${message}`);
  }

  function say(text: string): Promise<void> {
    return stdio.say(`bunccl run: ${text}`);
  }

  function windDown(): void {
    if (timers.length > 0) return;
    timers.push(
      setTimeout(() => kill("SIGTERM"), GRACE_MS),
      setTimeout(() => kill("SIGKILL"), 2 * GRACE_MS),
    );
  }

  function kill(signal: NodeJS.Signals): void {
    isKilling ||= alive.size > 0;
    signalAll(signal);
  }

  /** A survivor can exit before the rank that it lost has been torn down, so the order of exits is not enough. */
  function firstFailure(): Failure | undefined {
    const counted = [...failures.values()].filter(({ rank }) => !(keepGoing && rankTable.isExcused(rank)));
    return counted.find(({ blames }) => !failures.has(blames ?? -1)) ?? counted[0];
  }
}

function exitBy(signal: NodeJS.Signals | number): Exit {
  return -(typeof signal === "number" ? signal : constants.signals[signal]);
}

/** As a shell reports it. */
function statusOf(exit: Exit): number {
  return exit >= 0 ? exit : 128 - exit;
}
