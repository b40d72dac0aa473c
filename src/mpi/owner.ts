// A rank is one thread of one process. Its Workers and children have the launcher's variables too, and must keep out.
import { readFileSync } from "node:fs";
import { errno, LIBC, libc } from "../../ffi/libc";
import { ancestorsInRank, launchedFor } from "../../ffi/mpi";
import { usageError } from "../core/error";

/** Locks a process's or thread's own file in /proc, which others can see, and which lasts until the process ends. */
function lock(task: number | string, kind: number): number | "held" | undefined {
  // Unlike node:fs's descriptors, this one outlasts the Worker that opens it.
  const fd = libc.raw.open(`/proc/${task}/environ`, LIBC.O_CLOEXEC);
  if (fd < 0) return undefined;
  if (libc.raw.flock(fd, kind | LIBC.LOCK_NB) === 0) return fd;
  const isHeld = errno() === LIBC.EAGAIN;
  libc.raw.close(fd);
  return isHeld ? "held" : undefined;
}

function hasClaimed(task: number | string): boolean {
  const fd = lock(task, LIBC.LOCK_SH);
  if (typeof fd === "number") libc.raw.close(fd);
  return fd === "held";
}

/** Throws unless this thread may use MPI, which no other then may. */
export function claimMpi(): void {
  claim(launchedFor() ? ancestorsInRank() : []);
}

/** The same for the rendezvous. A Worker or a child that was given variables of its own is another rank. */
export function claimRank(): void {
  if (isSameRank("self")) claim(ancestorsInRank().filter(hasClaimed).filter(isSameRank));
}

function isSameRank(task: number | string): boolean {
  const settings = `\0${readFileSync(`/proc/${task}/environ`, "utf8")}`;
  const names = ["RANK", "MASTER_PORT", "BUNCCL_JOB_ID", "BUNCCL_RENDEZVOUS"];
  return names.every((name) => settings.split(`\0${name}=`)[1]?.split("\0")[0] === process.env[name]);
}

function claim(ancestors: readonly number[]): void {
  // One thread can load this module twice, as `bun test --isolate` does.
  if (hasClaimed("thread-self")) return;
  const holder = ancestors.find(hasClaimed);
  if (holder) {
    throw usageError(
      `Process ${holder} has already joined this job. A rank's child processes cannot join too: remove the launcher's ` +
        "variables (RANK, OMPI_*, PMI_*, PMIX_* and SLURM_*) from their environment to let them run alone.",
    );
  }
  if (lock("self", LIBC.LOCK_EX) === "held") {
    throw usageError(
      `Another thread of process ${process.pid} has already joined this job. Make all of a rank's calls on one thread.`,
    );
  }
  lock("thread-self", LIBC.LOCK_EX);
}
