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

/** With a stopped rank: as short as it can be while no sound step takes as long. */
function timeoutOf({ fault, onGpu, transport }) {
  if (fault?.kind !== "stop") return PATIENCE_MS;
  return !onGpu ? 3000 : transport === "nccl" ? 12_000 : 8000;
}

/** Returns the complaints, and the job's output. `gpus` gives the environment for a number of GPUs. */
export async function runJob(job, { gpus, isReal }) {
  const folder = newFolder();
  const temporary = join(folder, "tmp");
  mkdirSync(temporary);
  const settings = { timeout: timeoutOf(job), patience: PATIENCE_MS, isApart: isReal && job.transport === "nccl" };
  writeFile("job.json", JSON.stringify({ ...job, ...settings }), folder);
  const readDiaries = () => upTo(job.size).map((rank) => readDiary(folder, rank));

  // Its own process group tells its processes from those of other jobs.
  const launcher = start([...CLI, "run", "-n", String(job.size), join(import.meta.dir, "rank.ts"), folder], {
    env: { ...gpus?.(job.gpus), TMPDIR: temporary },
    detached: true,
    timeout: DEADLINE_MS,
  });
  const kill = () => launcher.kill("SIGKILL");
  process.on("exit", kill);
  const [{ stdout, stderr, status }, releasedAt] = await Promise.all([
    finish(launcher),
    job.fault?.release && release(job, launcher, readDiaries),
  ]);
  process.off("exit", kill);

  const processes = await lasting(() => processesOf(launcher.pid));
  for (const pid of processes) process.kill(pid, "SIGKILL");
  const files = readdirSync(temporary).filter((name) => !(job.onGpu && !isReal && DOUBLES_OWN.test(name)));
  const [output, isLate] = [stdout + stderr, launcher.signalCode === "SIGKILL"];
  const complaints = [
    ...judge(job, { diaries: readDiaries(), status, output, isLate, releasedAt }),
    ...processes.map((pid) => `leftover process: ${pid}`),
    ...files.map((name) => `leftover file: $TMPDIR/${name}`),
  ];
  rmSync(folder, { recursive: true });
  return { complaints, output };
}

/** Lets a stopped rank go once no other waits for it, and returns when. An idle helper would wait for ever, by design. */
async function release({ fault, steps }, launcher, readDiaries) {
  for (; launcher.exitCode === null && launcher.signalCode === null; await Bun.sleep(25)) {
    const diaries = readDiaries();
    const others = diaries.toSpliced(fault.rank, 1);
    const hasFailed = others.some(({ failed }) => failed);
    const isDone = ({ ended, broke, began }) => ended || broke || (hasFailed && steps[began?.step]?.kind === "serve");
    const pid = diaries[fault.rank].started?.pid;
    const stat = pid && statOf(pid);
    if (!others.every(isDone) || stat?.state !== "T" || stat.group !== launcher.pid) continue;
    const now = Date.now();
    process.kill(pid, fault.release);
    return now;
  }
}
