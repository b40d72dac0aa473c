import { COLLECTIVE } from "../../core/call";
import { newArray } from "../../core/size";
import { checkSame } from "../rank/context";
import type { AnyBuffer } from "../types";
import type { Runner } from "./runner";

/** Buffers like a program's own, so that validating and measuring leave the caller's data alone. */
export class Trial implements Disposable {
  arrays: readonly AnyBuffer[] = [];
  readonly #runner: Runner;
  readonly #owned = new DisposableStack();

  /** Every rank makes one together. `purpose` checks its arguments, and returns the call that all must be making. */
  constructor(runner: Runner, purpose: () => string) {
    runner.checkOpen();
    const { type, device } = runner.buffers;
    this.#runner = runner;
    try {
      const all = this.together(() => {
        const text = purpose();
        this.arrays = runner.part.graph.schedule.buffers.map(({ length }) =>
          device ? this.#owned.use(device.alloc(type.name, length)) : newArray(type.name, length),
        );
        return text;
      });
      checkSame(runner.engine.connection.control, all);
    } catch (error) {
      this.#owned.dispose();
      throw error;
    }
  }

  /** Runs the program, or a part of it, to its end. */
  run(part = this.#runner.part): void {
    const stream = this.#runner.buffers.device?.stream;
    this.#runner.run({ arrays: this.arrays }, stream, part);
    stream?.synchronize();
  }

  /** Gives every rank what `action` returned on each, or the first error. */
  together<T>(action: () => T): T[] {
    const { engine } = this.#runner;
    const request = engine.newRequest();
    request.call.set(COLLECTIVE.trial);
    return engine.meet(request, engine.connection.control.together(action));
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }
}
