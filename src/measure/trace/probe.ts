import type { Call } from "../../core/call";
import { FINISHED, type Operation } from "../../core/operation";
import type { Stream } from "../../cuda/internal";
import { type Label, type Log, NONE } from "./log";

/** The track of a process's calls and spans. */
export const CALLS = "calls";

/** What the steps of a planned or composed call have shown of it. */
interface Scheduled {
  readonly dtype: string;
  readonly transports: Set<string>;
}

type Methods<T> = { [K in keyof T]: T[K] extends (...args: never[]) => unknown ? K : never }[keyof T];
type Wrapper<T, F> = F extends (...args: infer A) => infer R ? (self: T, proceed: () => R, ...args: A) => R : never;

/** Wraps methods for as long as a trace is on, so that code that is not traced has no test for it. */
export class Probe implements Disposable {
  readonly log: Log;
  readonly scheduled = new WeakMap<Call, Scheduled>();
  /** Where traced calls have put work. */
  readonly streams = new Set<Stream>();
  readonly #notes = new WeakMap<object, Map<unknown, number>>();
  readonly #undo = new DisposableStack();

  constructor(log: Log) {
    this.log = log;
  }

  /** `wrapper` runs in place of the method, which `proceed` calls. */
  wrap<T extends object, K extends Methods<T>>(owner: T, name: K, wrapper: Wrapper<T, T[K]>): void {
    const original = owner[name] as (...args: unknown[]) => unknown;
    owner[name] = function (this: T, ...args: unknown[]): unknown {
      return wrapper(this, () => original.apply(this, args), ...args);
    } as T[K];
    this.#undo.defer(() => {
      owner[name] = original as T[K];
    });
  }

  /** A note that follows from its owner and key, so that it is made only once. */
  note(owner: object, key: unknown, make: () => Label | object): number {
    return this.#notes
      .getOrInsertComputed(owner, () => new Map())
      .getOrInsertComputed(key, () => this.log.note(make()));
  }

  failure(error: unknown): number {
    return this.log.note({ error: error instanceof Error ? error.message : String(error) });
  }

  /** Ends events when `work` returns or throws. */
  during<T>(events: readonly number[], work: () => T, outcome = (): number => NONE): T {
    let failure: number | undefined;
    try {
      return work();
    } catch (error) {
      failure = this.failure(error);
      throw error;
    } finally {
      const noted = failure ?? outcome();
      for (const event of events) this.log.end(event, noted);
    }
  }

  /** Ends an event when the operation that `start` returns does. `cause` says why one was abandoned. */
  follow(event: number, start: () => Operation, cause: () => unknown, outcome = (): number => NONE): Operation {
    if (event === NONE) return start();
    let isOpen = true;
    const end = (noted: number): void => {
      if (isOpen) this.log.end(event, noted);
      isOpen = false;
    };
    const attempt = <T>(work: () => T): T => {
      try {
        return work();
      } catch (error) {
        end(this.failure(error));
        throw error;
      }
    };
    const operation = attempt(start);
    const advance = (): boolean => operation.advance();
    const abandon = (): void => {
      if (isOpen) end(this.failure(cause() ?? "It was abandoned."));
      operation.abandon?.();
    };
    if (operation === FINISHED) end(outcome());
    return {
      advance: () => {
        const isDone = attempt(advance);
        if (isDone && isOpen) end(outcome());
        return isDone;
      },
      abandon,
    };
  }

  [Symbol.dispose](): void {
    this.#undo.dispose();
  }
}
