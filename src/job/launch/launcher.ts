import { heeded, isInForeground, onSignals, withHangupIgnored } from "../../host/process";
import type { Role } from "../bootstrap/placement";
import { describeExit, type Exit, type Failure } from "../health/rank-table";
import { reportLastCalls } from "../health/report";
import type { Nodes } from "./nodes";
import { StdioForwarder, settlesWithin } from "./stdio";
import { exitBy, exitOf, Supervisor } from "./supervisor";

/** How long a survivor's errors are held back, so that those of the rank that it lost come first. */
const HOLD_MS = 1000;
/** After a signal from outside, they may have work to save. */
const SIGNAL_GRACE_MS = 60_000;

const ENDING_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"] as const;
const OTHER_SIGNALS = ["SIGUSR1", "SIGUSR2"] as const;

type Rank = Bun.Subprocess<Bun.Spawn.Writable, "pipe", "pipe">;

interface LaunchOptions {
  /** The other machines' launchers, if this one starts only part of the job. */
  readonly nodes?: Nodes | undefined;
  /** More variables for the ranks. */
  readonly environment?: Record<string, string> | undefined;
  /** The descriptors of more shared files that the ranks open. */
  readonly files?: readonly number[] | undefined;
  /** Whether the survivors of a failure may go on. */
  readonly keepGoing?: boolean | undefined;
  /** How many ranks that fail are started again, as newcomers. */
  readonly restarts?: number | undefined;
  /** Whether its ranks come to a job that has started. */
  readonly joins?: boolean | undefined;
}

/**
 * Runs `size` copies of a command on this machine. Resolves to the status of the first failure, or 0. A rank that the
 * survivors have gone on without does not count.
 */
export async function launch(
  size: number,
  command: readonly string[],
  { nodes, environment, files = [], keepGoing = false, restarts = 0, joins = false }: LaunchOptions = {},
): Promise<number> {
  using supervisor = new Supervisor(size, nodes?.firstRank);
  const { rankTable, firstRank, failures } = supervisor;
  using owned = new DisposableStack();
  /** Each replacement has one of its own, with a fresh rank table. */
  const supervisors = [supervisor];
  /** Failures that count unless the job has gone on without these of its ranks. */
  const jobRanks = new Map<Failure, number | undefined>();
  const stdio = new StdioForwarder((error, to) => loseOutput(error, to.fd));
  /** For each rank, resolves once it has ended and all about that has been printed. */
  const announced = Array.from({ length: size }, () => Promise.withResolvers<void>());
  let stoppedBy: NodeJS.Signals | undefined;
  let hasLostOutput = false;

  if (nodes) nodes.keepsGoing = keepGoing;
  using _ending = onSignals(heeded(ENDING_SIGNALS), stop);
  using _others = onSignals(OTHER_SIGNALS, (signal) => each((one) => one.signal(signal)));
  const [cmd, variables] = [withHangupIgnored(command), { ...nodes?.environment, ...environment }];
  const children = Array.from({ length: size }, (_, i) =>
    supervisor.start(i, cmd, [firstRank + i === 0 && !joins ? "inherit" : "ignore", "pipe"], files, variables),
  );
  const ownEnd = Promise.all(children.map((child, i) => follow(i, child))).then(() => stdio.finish());
  const isOver = (): boolean => stoppedBy !== undefined;
  const excusedHere = (): number[] => supervisors.flatMap((one) => one.rankTable.excused);
  await Promise.all([ownEnd, nodes?.follow(ownEnd.then(excusedHere), (failure) => void fail(failure), isOver)]);

  // Where ranks exchange messages, those of only one machine may have heard of a loss.
  const hasSurvivor = children.some(({ exitCode }) => exitCode === 0);
  const excused = new Set([...excusedHere(), ...(nodes && hasSurvivor ? nodes.excused : [])]);
  const first = supervisor.firstFailure((failure) => !(keepGoing && isExcused(failure)));
  if (!first)
    return stoppedBy && supervisors.some(({ isKilling }) => isKilling)
      ? statusOf(exitBy(stoppedBy))
      : Number(hasLostOutput);
  // It was said when it happened, but may since have scrolled away.
  if (!stoppedBy && failures.size > 1) await say(`the first failure was that ${first.text}`);
  if (!stoppedBy && !keepGoing && isExcused(first))
    await say(`the others had gone on without rank ${first.rank}. To let such a job finish, pass --keep-going`);
  return statusOf(first.exit);

  /** Passes on a signal that should end the job, and makes sure that it does. A second Ctrl-C ends it at once. */
  function stop(signal: NodeJS.Signals): void {
    const isRepeat = signal === "SIGINT" && stoppedBy === signal;
    stoppedBy ??= signal;
    // The terminal has sent these two to the ranks as well, and a second would cut their handlers short.
    const isFromTerminal = (signal === "SIGINT" || signal === "SIGQUIT") && isInForeground();
    if (isRepeat) each((one) => one.kill("SIGKILL"));
    else if (!isFromTerminal) each((one) => one.signal(signal));
    each((one) => one.windDown(signal === "SIGPIPE" ? undefined : { SIGKILL: SIGNAL_GRACE_MS }));
  }

  function each(action: (one: Supervisor) => void): void {
    for (const one of supervisors) action(one);
  }

  function isExcused(failure: Failure): boolean {
    const rank = jobRanks.has(failure) ? jobRanks.get(failure) : failure.rank;
    return rank !== undefined && excused.has(rank);
  }

  async function follow(localRank: number, child: Rank): Promise<void> {
    const rank = firstRank + localRank;
    const prompts = rank === 0 && !joins;
    let hold: Promise<unknown> | undefined;
    const gate = (): typeof hold => (hold ??= holdFor(localRank));
    stdio.add({ from: child.stdout, to: process.stdout, prompts });
    const errors = stdio.add({ from: child.stderr, to: process.stderr, prompts, gate });
    const exit = await exitOf(child);
    const failure = supervisor.recordEnd(localRank, exit);
    nodes?.reportEnd(rank, describeExit(exit));
    if (failure) {
      if (joins) jobRanks.set(failure, rankTable.jobRankOf(localRank));
      nodes?.reportFailure(failure);
      await fail(failure, errors);
    }
    announced[localRank]!.resolve();
    if (failure) await replace(localRank, failure);
  }

  /** A rank that has failed only for the loss of another did not go on without it, and so neither would its replacement. */
  async function replace(localRank: number, { blames }: Failure): Promise<void> {
    if (stoppedBy || blames !== undefined || supervisors.length > restarts) return;
    const own = owned.use(new Supervisor(size, firstRank));
    supervisors.push(own);
    const name = `rank ${firstRank + localRank}`;
    void say(`starting ${name} again, as a newcomer`);
    const environment = { ...variables, BUNCCL_ROLE: "replacement" satisfies Role, BUNCCL_TRACE: "" };
    const child = own.start(localRank, cmd, ["ignore", "pipe"], [], environment);
    stdio.add({ from: child.stdout, to: process.stdout, prompts: false });
    const errors = stdio.add({ from: child.stderr, to: process.stderr, prompts: false });
    const failure = own.recordEnd(localRank, await exitOf(child));
    if (!failure) return;
    await settlesWithin(errors, HOLD_MS);
    const text = `the replacement of ${name} ${describeExit(failure.exit)}`;
    if (!stoppedBy) await say(text);
    const rank = own.rankTable.jobRankOf(localRank);
    if (rank !== undefined) failures.set(rank, { ...failure, rank, text });
    await replace(localRank, failure);
  }

  /** Announces it once the rank's own `errors` are out, unless it only followed from another. */
  async function fail(failure: Failure, errors?: Promise<void>): Promise<void> {
    if (failures.has(failure.rank)) return;
    const { rank, exit, blames, text } = failure;
    failures.set(rank, failure);
    if (!keepGoing) supervisor.windDown();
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
}

/** As a shell reports it. */
function statusOf(exit: Exit): number {
  return exit >= 0 ? exit : 128 - exit;
}
