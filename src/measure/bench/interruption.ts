import { constants } from "node:os";
import type { TimingGroup } from "../timing/subjects";

/** Hears of what should end a run: an output that has closed, and the signals given. A row blocks, so it ends first. */
export class Interruption implements Disposable {
  readonly #listeners = new DisposableStack();
  #signal: NodeJS.Signals | undefined;

  constructor(signals: readonly NodeJS.Signals[]) {
    // This one stays, since the last write can fail after the run.
    process.stdout.on("error", () => this.#hear("SIGPIPE"));
    for (const signal of signals) {
      const hear = (): void => this.#hear(signal);
      process.on(signal, hear);
      this.#listeners.defer(() => process.off(signal, hear));
    }
  }

  /** The status to end with, as a shell reports it, if any process has heard something. All of them call it. */
  async status(timingGroup: TimingGroup): Promise<number | undefined> {
    await new Promise(setImmediate);
    const signal = timingGroup.allGatherValues(this.#signal).find(Boolean);
    return signal && 128 + constants.signals[signal];
  }

  [Symbol.dispose](): void {
    this.#listeners.dispose();
  }

  #hear(signal: NodeJS.Signals): void {
    this.#signal ??= signal;
  }
}
