// A non-blocking call leaves a job running. Before NCCL 2.27 that job lives in the calling thread's one slot, and any
// other call there, on whichever communicator, overwrites it or launches it again. Polling empties the slot only in 2.26.
import { libnccl } from "../../ffi/nccl";
import { ncclVersion } from "./status";

const OWN_JOBS_VERSION = 22700;

export const hasJobSlots = (): boolean => ncclVersion().code < OWN_JOBS_VERSION;

const count = new Int32Array(1);

/** Empties the slot of a communicator's job, once that has ended. Returns the job's status. */
export function emptyJobSlot(comm: number): number {
  // From 2.19, a call that readies the communicator does it, on any thread.
  const status = libnccl.raw.ncclCommCount(comm, count);
  // In 2.18 the start of a group does, for its own thread. A call thread always begins with one.
  if (libnccl.raw.ncclGroupStart() === 0) libnccl.raw.ncclGroupEnd();
  return status;
}
