// Apart from group.ts, so that a call can look at it without loading NCCL.
import { usageError } from "../core/error";

/** How many of the caller's NCCL groups are open, and how many asynchronous calls could put their work into one. */
export const ncclGroups = { count: 0, pendingCalls: 0 };

/** NCCL would put off its part of a collective until the group's end, and our kernels around it would not wait. */
export function refuseInNcclGroup(): void {
  if (ncclGroups.count === 0) return;
  throw usageError("bunccl/nccl's group() is for the calls of an NcclCommunicator. To fuse all-reduces, pass a list.");
}
