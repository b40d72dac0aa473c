// The work of `spawn`.
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { Worker } from "node:worker_threads";
import { checkChoice, checkOptionNames, checkWhole } from "../../core/arguments";
import { attempt, BuncclError, note, reasonOf, show, usageError } from "../../core/error";
import { forEachLeftover, newLeftovers } from "../../host/leftovers";
import { forsake } from "../../host/memory";
import { withHangupIgnored } from "../../host/process";
import { SharedFile } from "../../host/shared-file";
import { describeExit, type Exit, type Failure, MAX_RANKS } from "../../job/health/rank-table";
import { exitOf, FIRST_FILE_FD, Supervisor } from "../../job/launch/supervisor";
import { checkInitOptions, INIT_OPTIONS } from "../rank/connect";
import type { SpawnOptions } from "../rank/init";
import { type Assignment, loading, packThrown, type Report, readValue, unpackThrown, writeValue } from "./messages";

const CHILD = join(import.meta.dir, "child.ts");

/** Starts a rank, which leaves its report in the file. Resolves when it has ended. */
type Starter = (supervisor: Supervisor, rank: number, fd: number) => Promise<Exit>;

export async function runRanks(module: string | URL, given: SpawnOptions): Promise<unknown[]> {
  checkOptionNames(given, ["ranks", "threads", "data", "keepGoing", ...INIT_OPTIONS]);
  const { ranks, threads = false, data, keepGoing = false, ...options } = { ...given };
  checkWhole("spawn(): ranks", ranks, 1, MAX_RANKS);
  checkChoice("spawn(): threads", threads, [true, false]);
  checkChoice("spawn(): keepGoing", keepGoing, [true, false]);
  if (options.device !== undefined) checkWhole("spawn(): device", options.device, 0);
  checkInitOptions(options);

  using files = new DisposableStack();
  const start = (threads ? inThreads : inProcesses)({ module: locate(module), options, data }, files);
  using supervisor = new Supervisor(ranks);
  const reports: (Report | undefined)[] = [];
  const follow = async (rank: number, file: SharedFile, ended: Promise<Exit>): Promise<void> => {
    const exit = await ended;
    // A rank that is killed may have written a part.
    const report = attempt(() => readValue<Report>(file.fd));
    reports[rank] = report;
    const failure = supervisor.recordEnd(rank, exit, exit !== 0 || !report);
    if (!failure) return;
    supervisor.failures.set(rank, failure);
    if (!keepGoing) supervisor.windDown();
    // The job may end well without it, and then nothing else would say why it failed.
    else if (failure.blames === undefined)
      note(`Rank ${rank} has failed, and the others go on. ${causeOf(failure, report)}`);
  };
  const ends: Promise<void>[] = [];
  try {
    for (let rank = 0; rank < ranks; rank++) {
      const file = files.use(SharedFile.create(0));
      ends.push(follow(rank, file, start(supervisor, rank, file.fd)));
    }
  } catch (error) {
    supervisor.kill("SIGKILL");
    throw error;
  } finally {
    await Promise.all(ends);
  }
  const first = supervisor.firstFailure(({ rank }) => !(keepGoing && supervisor.rankTable.excused.includes(rank)));
  if (first) throw errorOf(first, reports[first.rank]);
  return reports.map((report) => (report && "value" in report ? report.value : undefined));
}

function locate(module: string | URL): string {
  if (loading.module)
    throw usageError(`${loading.module} calls spawn() as a rank loads it. Put that call under if (import.meta.main).`);
  if (!existsSync(CHILD))
    throw new BuncclError(
      "unavailable",
      "spawn() needs bunccl's own files, so bundle with --external bunccl, and keep node_modules beside the bundle. " +
        "A compiled executable cannot spawn: let it call init(), and start it with `bunccl run` or another launcher.",
    );
  const isUrl = module instanceof URL || (typeof module === "string" && module.startsWith("file:"));
  const path = attempt(() => (isUrl ? Bun.fileURLToPath(module) : resolve(module)));
  if (path === undefined) throw usageError(`spawn() takes a module's path or file URL, but got ${show(module)}.`);
  const found = attempt(() => Bun.resolveSync(path, "/"));
  if (found === undefined) throw usageError(`spawn(): there is no module ${path}.`);
  return found;
}

function cloning<T>(action: () => T): T {
  try {
    return action();
  } catch (error) {
    if ((error as Error).name !== "DataCloneError") throw error;
    throw usageError(`spawn(): data cannot be cloned, so it cannot be sent: ${reasonOf(error)}`);
  }
}

function inProcesses(assignment: Omit<Assignment, "fd">, files: DisposableStack): Starter {
  const input = files.use(SharedFile.create(0));
  cloning(() => writeValue(input.fd, { ...assignment, fd: FIRST_FILE_FD + 1 }));
  const command = withHangupIgnored([process.execPath, CHILD, String(FIRST_FILE_FD)]);
  return (supervisor, rank, fd) => exitOf(supervisor.start(rank, command, ["ignore", "inherit"], [input.fd, fd]));
}

function inThreads(assignment: Omit<Assignment, "fd">): Starter {
  return (supervisor, rank, fd) => {
    const env = supervisor.environmentOf(rank, { BUNCCL_TETHER: "" });
    const leftovers = newLeftovers();
    const worker = cloning(() => new Worker(CHILD, { env, workerData: { ...assignment, fd, leftovers } }));
    worker.on("exit", () => forEachLeftover(leftovers, forsake));
    supervisor.add(rank, { kill: () => void worker.terminate() });
    // Under `bun test`, a Worker's own listeners do not hear of what it leaves uncaught.
    worker.on("error", (error) => writeValue(fd, { failure: packThrown(error) }));
    return new Promise((resolve) => worker.on("exit", resolve));
  };
}

function causeOf(failure: Failure, report: Report | undefined): string {
  const error = errorOf(failure, report);
  if (!(error instanceof Error)) return `It threw ${show(error)}.`;
  return report && "failure" in report ? `It threw ${error.stack ?? error}` : error.message;
}

/** What the rank threw, with the rank's number, or else an error that says how it ended. */
function errorOf({ rank, exit }: Failure, report: Report | undefined): unknown {
  const when = report ? "after" : "before";
  const error =
    report && "failure" in report
      ? unpackThrown(report.failure)
      : new BuncclError("peer-lost", `Rank ${rank} ${describeExit(exit)} ${when} its function had returned.`, {
          ranks: [rank],
        });
  return error instanceof Error ? Object.assign(error, { rank }) : error;
}
