import { constants } from "node:os";
import { onSignals } from "../../host/process";
import type { TimingGroup } from "../timing/subjects";

/** The status to end with, as a shell reports it, if any process has heard something. All of them call it. */
export type Interruption = (timingGroup: TimingGroup) => Promise<number | undefined>;

/** Hears of what should end a run: an output that has closed, and the signals given. A row blocks, so it ends first. */
export function watchInterruptions(signals: readonly NodeJS.Signals[], owned: DisposableStack): Interruption {
  let heard: NodeJS.Signals | undefined;
  // This one stays, since the last write can fail after the run.
  process.stdout.on("error", () => (heard ??= "SIGPIPE"));
  owned.use(onSignals(signals, (signal) => (heard ??= signal)));
  return async (timingGroup) => {
    await new Promise(setImmediate);
    const signal = timingGroup.allGatherValues(heard).find(Boolean);
    return signal && 128 + constants.signals[signal];
  };
}
