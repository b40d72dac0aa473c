import { COLLECTIVE } from "../../core/call";
import { newArray } from "../../core/size";
import { checkSame } from "../rank/context";
import type { AnyBuffer } from "../types";
import type { ProgramRunner } from "./runner";

/** Buffers like a program's own, so that validating and measuring leave the caller's data alone. */
export class ProgramTrial implements Disposable {
  arrays: readonly AnyBuffer[] = [];
  readonly #runner: ProgramRunner;
  readonly #owned: DisposableStack;

  /** Every rank makes one together. `purpose` checks its arguments, and returns the call that all must be making. */
  constructor(runner: ProgramRunner, purpose: () => string) {
    runner.checkOpen();
    const { type, device } = runner.buffers;
    this.#runner = runner;
    using owned = new DisposableStack();
    const all = this.allGatherResults(() => {
      const text = purpose();
      this.arrays = runner.rankSchedule.graph.schedule.buffers.map(({ length }) =>
        device ? owned.use(device.alloc(type.name, length)) : newArray(type.name, length),
      );
      return text;
    });
    checkSame(runner.engine.context.control, all);
    this.#owned = owned.move();
  }

  /** Runs the program, or a part of it, to its end. */
  run(rankSchedule = this.#runner.rankSchedule): void {
    const stream = this.#runner.buffers.device?.stream;
    this.#runner.run({ arrays: this.arrays }, stream, rankSchedule);
    stream?.synchronize();
  }

  /** Gives every rank what `action` returned on each, or the first error. */
  allGatherResults<T>(action: () => T): T[] {
    const { engine } = this.#runner;
    return engine.meet(engine.newRequest(COLLECTIVE.trial), engine.context.control.allGatherResults(action));
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }
}
