// A GPU call may return before its peers have made theirs. What it writes must not reach other ranks until they have.
import { thrown } from "../../job/health/watchdog";
import type { CommContext } from "./context";

/** The communicator of this thread's last collective on GPU buffers. No other can be ahead. */
let last: CommContext | undefined;
let thrownBefore = 0;

export function isOtherAhead(context: CommContext): boolean {
  return last !== context && last !== undefined && last.control.isAhead;
}

/** Before a communicator takes GPU buffers. It throws if the other one's calls have failed, and the caller does not know. */
export function confirmOther(context: CommContext): void {
  if (isOtherAhead(context)) last!.confirm();
}

/** The same for a collective, which may itself run ahead. */
export function takeOver(context: CommContext): void {
  confirmOther(context);
  last = context;
  thrownBefore = thrown.count;
}

/** Whether the script has been told of some failure since that collective, and so knows that it may be lost. */
export function isCallerWarned(): boolean {
  return thrown.count !== thrownBefore;
}

/** For a script that recovers from a failure. */
export function retireLast(): void {
  last?.retireGpu();
}

export function forget(context: CommContext): void {
  if (last === context) last = undefined;
}
