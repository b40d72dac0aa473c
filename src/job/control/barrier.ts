import type { Operation } from "../../core/operation";
import type { StepRing } from "./step-ring";

/** One step with no data. */
export class Barrier implements Operation {
  readonly #ring: StepRing;
  #posted = false;
  #waits = true;

  constructor(ring: StepRing) {
    this.#ring = ring;
  }

  /** Unless it `waits`, it has finished once this rank has posted. */
  start(waits = true): this {
    this.#waits = waits;
    this.#posted = false;
    return this;
  }

  advance(): boolean {
    if (!this.#posted) {
      if (!this.#ring.hasRoom()) return false;
      this.#ring.post();
      this.#posted = true;
    }
    return !this.#waits || this.#ring.arrived();
  }
}
