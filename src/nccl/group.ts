import { libnccl } from "../../ffi/nccl";
import { checkNoOptions, type NoOptions, runSynchronously } from "../core/arguments";
import { attempt, usageError } from "../core/error";
import { freePostponed, openScopes } from "../cuda/internal";
import { ncclGroups } from "./group-state";
import { hasFailed, ncclError } from "./status";

/** A non-blocking communicator, whose calls NCCL may still be enqueuing after they return. */
export interface Unsettled {
  settle(): void;
}

let depth = 0;
const unsettled = new Set<Unsettled>();

export const isGrouping = (): boolean => depth > 0;

/** Waits for the communicator now, or at the end of the open group, which is when its calls start. */
export function settleAfterGroup(communicator: Unsettled): void {
  if (depth === 0) communicator.settle();
  else unsettled.add(communicator);
}

/**
 * Starts the NCCL calls made inside together. One thread needs this to drive several ranks, or to send and receive
 * at once. The group is ended even if `calls` throws. A Communicator's calls cannot be inside, or be pending on the GPU.
 *
 * @example group(() => comms.forEach((comm, i) => comm.allReduce(xs[i])));
 */
export function group(calls: () => void, options?: NoOptions): void {
  checkNoOptions(options);
  if (ncclGroups.pendingCalls > 0) throw usageError("Asynchronous GPU calls are pending. Await them before group().");
  using scope = new DisposableStack();
  openScopes.add(scope);
  ncclGroups.count++;
  scope.defer(() => void ncclGroups.count--);
  scope.defer(freePostponed);
  scope.defer(() => void openScopes.delete(scope));
  grouped(() => runSynchronously("group", calls));
}

/** The same for our own calls, which are synchronous. It does not put off frees. */
export function grouped(calls: () => void): void {
  startGroup();
  try {
    calls();
  } catch (error) {
    abandonGroup();
    throw error;
  }
  endGroup();
}

export function startGroup(): void {
  const status = libnccl.raw.ncclGroupStart();
  if (status !== 0) throw ncclError("ncclGroupStart", status);
  depth++;
}

export function endGroup(): void {
  const status = libnccl.raw.ncclGroupEnd();
  try {
    depth--;
    if (hasFailed(status)) throw ncclError("ncclGroupEnd", status);
    if (depth === 0 && unsettled.size > 0) for (const communicator of unsettled) communicator.settle();
  } finally {
    if (depth === 0 && unsettled.size > 0) unsettled.clear();
  }
}

/** Ends a group that an error cut short. That error is the cause of any other, so it is the one to report. */
export function abandonGroup(): void {
  attempt(endGroup);
}
