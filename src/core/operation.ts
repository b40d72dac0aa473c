/** Work that can be resumed. A blocking call spins it, and an asynchronous call polls the same code. */
export interface Operation {
  /** Does what can be done without waiting for a peer. Returns true once it has finished. */
  advance(): boolean;
  /** Cleans up after an operation that will never finish. */
  abandon?(): void;
}

export const FINISHED: Operation = { advance: () => true };

/** Steps that yield whenever they must wait. They allocate, so they are not for hot paths. */
export type Steps<T = void> = Generator<void, T>;

/** An operation written as a generator. */
export class Procedure<T> implements Operation {
  readonly #steps: Steps<T>;
  /** Set once `advance` has returned true. */
  result!: T;

  constructor(steps: Steps<T>) {
    this.#steps = steps;
  }

  advance(): boolean {
    const next = this.#steps.next();
    if (next.done) this.result = next.value;
    return next.done === true;
  }

  abandon(): void {
    this.#steps.return(undefined as T);
  }
}

/** Runs an operation as part of a generator. */
export function* complete(operation: Operation): Steps {
  let finished = false;
  try {
    while (!operation.advance()) yield;
    finished = true;
  } finally {
    if (!finished) operation.abandon?.();
  }
}

/** Counts the pieces of work that have finished in this process, so that a wait can tell slow from stuck. */
export const progress = { count: 0 };
