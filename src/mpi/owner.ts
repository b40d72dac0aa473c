// A rank is one thread of one process. Its Workers and children have the launcher's variables too, and must keep out.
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
  // One thread can load this module twice, as `bun test --isolate` does.
  if (hasClaimed("thread-self")) return;
  const holder = launchedFor() && ancestorsInRank().find(hasClaimed);
  if (holder) {
    throw usageError(
      `Process ${holder} has already joined this job through MPI. A rank's child processes cannot join too: remove ` +
        "the launcher's variables (OMPI_*, PMI_*, PMIX_* and SLURM_*) from their environment to let them run alone.",
    );
  }
  if (lock("self", LIBC.LOCK_EX) === "held") {
    throw usageError(
      `Another thread of process ${process.pid} has already joined this job through MPI, which serves one thread of a ` +
        "process. Make all of a rank's calls on one thread.",
    );
  }
  lock("thread-self", LIBC.LOCK_EX);
}
