/** Work that can be resumed. A blocking call spins it, and an asynchronous call polls the same code. */
export interface Operation {
  /** Does what can be done without waiting for a peer. Returns true once it has finished. */
  advance(): boolean;
  /** Cleans up after an operation that will never finish. */
  abandon?(): void;
}

/** What a step of machine code says. It returns 0 for an error. */
export const [STEP_DONE, STEP_MOVED, STEP_STALLED] = [1, 2, 3];

/** One that any thread can move, by calling the machine code at `code` with `link()`. Only `advance` throws its errors. */
export interface NativeOperation extends Operation {
  readonly code: number;
  readonly isDone: boolean;
  link(): number;
}

export const FINISHED: Operation = { advance: () => true };

/**
 * Steps that yield whenever they must wait. They allocate, so they are not for hot paths. Under a `Procedure` they may
 * yield an operation, and go on once it has finished. Polling it then passes through none of the generators.
 */
// biome-ignore lint/suspicious/noConfusingVoidType: a bare yield has this type
export type Steps<T = void> = Generator<void | Operation, T>;

/** An operation written as a generator. */
export class Procedure<T> implements Operation {
  readonly #steps: Steps<T>;
  #inner: Operation | undefined;
  /** Set once `advance` has returned true. */
  result!: T;

  constructor(steps: Steps<T>) {
    this.#steps = steps;
  }

  advance(): boolean {
    while (this.#inner === undefined || this.#inner.advance()) {
      this.#inner = undefined;
      const next = this.#steps.next();
      if (next.done) this.result = next.value;
      if (next.done || !next.value) return next.done === true;
      this.#inner = next.value;
    }
    return false;
  }

  abandon(): void {
    this.#inner?.abandon?.();
    this.#inner = undefined;
    this.#steps.return(undefined as T);
  }
}

/** Runs steps that wait for no other process. */
export function runNow<T>(steps: Steps<T>): T {
  const procedure = new Procedure(steps);
  while (!procedure.advance());
  return procedure.result;
}

/** Steps that have nothing to wait for. */
export function* ready<T>(value: T): Steps<T> {
  yield* [];
  return value;
}

/** Runs an operation as part of a generator. `poll` is called before each of its turns. */
export function* complete(operation: Operation, poll?: () => void): Steps {
  let finished = false;
  try {
    for (poll?.(); !operation.advance(); poll?.()) yield;
    finished = true;
  } finally {
    if (!finished) operation.abandon?.();
  }
}

/** What came of one rank's try at something, in a form that can be sent to the others. */
export type Outcome<T, F> = { readonly value: T } | { readonly failure: F };

export function outcomeOf<T, F>(action: () => T, describe: (error: unknown) => F): Outcome<T, F> {
  try {
    return { value: action() };
  } catch (error) {
    return { failure: describe(error) };
  }
}

/** Every rank's result. If any failed, it throws the error of the first, so all ranks throw the same. */
export function resultsOf<T, F>(outcomes: readonly Outcome<T, F>[], errorOf: (failure: F) => Error): T[] {
  return outcomes.map((outcome) => {
    if ("failure" in outcome) throw errorOf(outcome.failure);
    return outcome.value;
  });
}

/** Counts the pieces of work that have finished in this process, so that a wait can tell slow from stuck. */
export const progress = { count: 0 };
