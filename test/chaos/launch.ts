// Runs one job under `bunccl run`, and has it judged.
import { mkdirSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { CLI, finish, newFolder, start, writeFile } from "../support/processes";
import { readDiary } from "./diary";
import { upTo } from "./dice";
import { judge } from "./judge";
import { lasting, processesOf, statOf } from "./leftovers";

/** The timeout of a job in which no wait should reach it. */
const PATIENCE_MS = 30_000;
const DEADLINE_MS = 2 * PATIENCE_MS;

/** The double's NCCL meets in a file, and its NVRTC is a C++ compiler that a kill may interrupt. */
const DOUBLES_OWN = /^(nccl-|kernel-|cc)/;
/** Bun keeps the headers of its C compiler in one folder for each user. */
const BUNS_OWN = /^bun-cc-\d+$/;

/** Where a stop must outlast it: as short as it can be while no sound step takes as long. */
function timeoutOf({ fault, onGpu, transport }) {
  if (!fault?.outlastsTimeout) return PATIENCE_MS;
  return !onGpu ? 3000 : transport === "nccl" ? 12_000 : 8000;
}

/** Starts `bunccl run` in a process group of its own, which tells its processes from those of other jobs. */
export function startJob(args, env, timeout) {
  const launcher = start([...CLI, "run", ...args], { env, detached: true, timeout });
  const kill = () => signalJob(launcher, "SIGKILL");
  process.on("exit", kill);
  launcher.exited.then(() => process.off("exit", kill));
  return launcher;
}

const isRunning = (launcher) => launcher.exitCode === null && launcher.signalCode === null;

export function signalJob(launcher, signal) {
  if (isRunning(launcher)) process.kill(-launcher.pid, signal);
}

/** Returns the complaints, and the job's output. `gpus` gives the environment for a number of GPUs. */
export async function runJob(job, { gpus, isReal }) {
  const folder = newFolder();
  const temporary = join(folder, "tmp");
  mkdirSync(temporary);
  const settings = { timeout: timeoutOf(job), patience: PATIENCE_MS, isApart: isReal && job.transport === "nccl" };
  writeFile("job.json", JSON.stringify({ ...job, ...settings }), folder);
  const readDiaries = () => upTo(job.size).map((rank) => readDiary(folder, rank));

  // Where many processes take turns on a GPU, checking its arrays can outlast the launcher's grace.
  const keepsGoing = job.shrinks || (job.onGpu && job.refills);
  const flags = ["-n", String(job.size), ...(keepsGoing ? ["--keep-going"] : [])];
  const env = { ...gpus?.(job.gpus), TMPDIR: temporary };
  const launcher = startJob([...flags, join(import.meta.dir, "rank.ts"), folder], env, DEADLINE_MS);
  const resume = { stop: release, pause, suspend: pause }[job.fault?.kind];
  const [{ stdout, stderr, status }, releasedAt] = await Promise.all([
    finish(launcher),
    resume?.(job, launcher, readDiaries),
  ]);

  const processes = await lasting(() => processesOf(launcher.pid));
  for (const pid of processes) process.kill(pid, "SIGKILL");
  const files = readdirSync(temporary).filter(
    (name) => !BUNS_OWN.test(name) && !(job.onGpu && !isReal && DOUBLES_OWN.test(name)),
  );
  const [output, isLate] = [stdout + stderr, launcher.signalCode === "SIGKILL"];
  const complaints = [
    ...judge(job, { diaries: readDiaries(), status, output, isLate, releasedAt }),
    ...processes.map((pid) => `leftover process: ${pid}`),
    ...files.map((name) => `leftover file: $TMPDIR/${name}`),
  ];
  rmSync(folder, { recursive: true });
  return { complaints, output };
}

/** Waits until the faulty rank has stopped itself and `isDue`, and returns its pid. Returns nothing if the job ends. */
async function stoppedRank({ fault }, launcher, readDiaries, isDue = (_) => true) {
  for (; isRunning(launcher); await Bun.sleep(25)) {
    const diaries = readDiaries();
    const pid = diaries[fault.rank].started?.pid;
    const stat = pid && statOf(pid);
    if (stat?.state === "T" && stat.group === launcher.pid && isDue(diaries.toSpliced(fault.rank, 1))) return pid;
  }
}

/** Lets a stopped rank go once no other waits for it, and returns when. An idle helper would wait for ever, by design. */
async function release(job, launcher, readDiaries) {
  const pid = await stoppedRank(job, launcher, readDiaries, (others) => {
    const hasFailed = others.some(({ failed }) => failed);
    const isHelper = (began) => job.steps[began?.step]?.kind === "serve";
    return others.every(({ closed, broke, began }) => closed || broke || (hasFailed && isHelper(began)));
  });
  const now = Date.now();
  if (pid) process.kill(pid, job.fault.release);
  return now;
}

/** Resumes a stopped rank after a while. In a suspension, the launcher and the ranks that wait for it stop too. */
async function pause(job, launcher, readDiaries) {
  const { kind, milliseconds, outlastsTimeout } = job.fault;
  if (!(await stoppedRank(job, launcher, readDiaries))) return;
  if (kind === "suspend") signalJob(launcher, "SIGSTOP");
  await Bun.sleep(milliseconds + (outlastsTimeout ? timeoutOf(job) : 0));
  signalJob(launcher, "SIGCONT");
}
