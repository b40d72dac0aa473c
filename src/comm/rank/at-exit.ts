import { atExit } from "../../core/exit";
import { listenerRun } from "../../host/signals";
import { peerLostError } from "../../job/health/failure";
import type { CommContext } from "./context";

/** To its peers, a rank that ends well without closing has then not died. Returns a function that cancels it. */
export function closeAtExit(owner: { close(): void }, context: CommContext | undefined): () => void {
  return atExit("communicators", (status) => {
    if (status !== 0) return;
    owner.close();
    // A listener cannot close, so peers go by the process's end. MPI puts that off until they have ended too.
    if (!listenerRun() || !(context?.job.hasMpi || context?.job.mpiOnDemand)) return;
    const { watchdog, members } = context.control;
    watchdog.fail(peerLostError(watchdog.nameOf(members.rank), "exited from a signal's listener", "a call"));
  });
}
