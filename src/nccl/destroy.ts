// ncclCommDestroy can wait for the other ranks on the machine to call it too, and closing must never wait for a peer.
import { libc, libcFailure } from "../../ffi/libc";
import { libnccl } from "../../ffi/nccl";
import { readAddress } from "../../ffi/struct";
import { nativeError } from "../core/error";
import { atExit } from "../core/exit";
import { WaitClock } from "../core/wait-clock";

/** How long NCCL gets to free its memory, and to send what its threads still hold. A longer destroy is waiting for a peer. */
const PARTING_MS = 2000;

let threads: number[] | undefined;
let lastStart = 0;

/** Destroys a communicator on a thread of its own, which runs no JavaScript. */
export function destroyInBackground(comm: number): void {
  if (!threads) atExit("connections", (status) => status === 0 && waitForThreads());
  let status = 0;
  const thread = readAddress(
    (out) => (status = libc.raw.pthread_create(out, null, libnccl.addressOf("ncclCommDestroy"), comm)),
  );
  if (status !== 0) throw nativeError("unavailable", libcFailure("pthread_create", status));
  threads = [...stillRunning(), thread];
  lastStart = performance.now();
}

/** While one runs, it may free memory. That waits for every kernel, and keeps this thread from launching meanwhile. */
export const isDestroying = (): boolean => threads !== undefined && threads.length > 0 && stillRunning().length > 0;

/** Whether one runs that is worth waiting for, in a call that has this timeout. */
export const isDestroyEnding = (timeout: number): boolean =>
  isDestroying() && performance.now() - lastStart < Math.min(PARTING_MS, timeout / 2);

function stillRunning(): number[] {
  threads = threads?.filter((thread) => libc.raw.pthread_tryjoin_np(thread, null) !== 0) ?? [];
  return threads;
}

function waitForThreads(): void {
  for (const clock = new WaitClock(); stillRunning().length > 0 && clock.read() < PARTING_MS; ) Bun.sleepSync(1);
}

/** An abort waits for the rank's kernels, and they may be waiting for a sibling's. */
export function abortTogether(comms: readonly number[]): void {
  if (comms.length === 0) return;
  // NCCL 2.18 opens no group while this thread's job runs.
  const isGrouped = libnccl.raw.ncclGroupStart() === 0;
  for (const comm of comms) libnccl.raw.ncclCommAbort(comm);
  if (isGrouped) libnccl.raw.ncclGroupEnd();
}
