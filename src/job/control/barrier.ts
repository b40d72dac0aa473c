import type { Operation } from "../../core/operation";
import type { Board } from "./step-ring";

/** One step with no data. */
export class Barrier implements Operation {
  readonly #board: Board;
  #posted = false;

  constructor(board: Board) {
    this.#board = board;
  }

  start(): this {
    this.#posted = false;
    return this;
  }

  advance(): boolean {
    if (!this.#posted) {
      if (!this.#board.hasRoom()) return false;
      this.#board.post();
      this.#posted = true;
    }
    return this.#board.arrived();
  }
}
