import type { Operation } from "../../core/operation";
import type { StepRing } from "./step-ring";

/** One step with no data. */
export class Barrier implements Operation {
  readonly #ring: StepRing;
  #posted = false;

  constructor(ring: StepRing) {
    this.#ring = ring;
  }

  start(): this {
    this.#posted = false;
    return this;
  }

  advance(): boolean {
    if (!this.#posted) {
      if (!this.#ring.hasRoom()) return false;
      this.#ring.post();
      this.#posted = true;
    }
    return this.#ring.arrived();
  }
}
