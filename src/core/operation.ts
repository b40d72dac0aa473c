/** Work that can be resumed. A blocking call spins it, and an asynchronous call polls the same code. */
export interface Operation {
  /** Does all that can be done without waiting for a peer. Returns true once it has finished. */
  advance(): boolean;
}

/** An operation written as a generator that yields whenever it must wait. It allocates, so it is not for hot paths. */
export class Procedure<T> implements Operation {
  readonly #steps: Generator<void, T>;
  /** Set once `advance` has returned true. */
  result!: T;

  constructor(steps: Generator<void, T>) {
    this.#steps = steps;
  }

  advance(): boolean {
    const next = this.#steps.next();
    if (next.done) this.result = next.value;
    return next.done === true;
  }

  /** Runs the generator's cleanup if it was left waiting. */
  [Symbol.dispose](): void {
    this.#steps.return(undefined as T);
  }
}
