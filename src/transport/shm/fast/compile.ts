import { addressOfBound } from "../../../../ffi/bind";
import { progress, STEP_DONE, STEP_MOVED } from "../../../core/operation";
import type { Struct } from "../../../host/struct";
import type { FastRun } from "../../transport";

/** Returns the machine code of one of a struct's methods. */
export type Compile = (owner: Struct, method: string) => FastRun;

/** A struct's `step`, as a `NativeOperation` needs it. */
export class CompiledStep {
  readonly code: number;
  readonly #run: FastRun;
  readonly #state: Int32Array;

  constructor(owner: Struct, compile: Compile) {
    this.#run = compile(owner, "step");
    this.#state = owner.ints;
    this.code = addressOfBound(this.#run);
  }

  /** Returns whether the operation has finished, or nothing if its TypeScript must run, to throw. */
  take(): boolean | undefined {
    const outcome = this.#run(this.#state, this.#state, this.#state, 0, 0);
    if (outcome === STEP_MOVED) progress.count++;
    return outcome === THROWN ? undefined : outcome === STEP_DONE;
  }
}

/** What that returns where the method would have thrown. */
export const THROWN = 0;
