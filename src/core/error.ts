// A user's compiler checks this package's source under the user's options. Every entry point imports this file, so
// these bring in the declarations that the source needs, whatever the user's `lib` and `types` say.
/// <reference lib="esnext" />
/// <reference types="bun-types" />

/**
 * - `usage`: this rank passed something wrong. Nothing was sent, and the communicator still works.
 * - `mismatch`: ranks disagreed about a call.
 * - `peer-lost`: a rank died, exited or closed while others needed it.
 * - `timeout`: a rank is alive but did not arrive in time.
 * - `interrupted`: a signal ended a blocking call, so that its listener can finish.
 * - `unavailable`: a library, a device or enough memory is missing.
 * - `native`: a C function failed.
 */
export type ErrorCode = "usage" | "mismatch" | "peer-lost" | "timeout" | "interrupted" | "unavailable" | "native";

/** The failed C call behind an error. */
export interface NativeFailure {
  readonly function: string;
  readonly status: number;
  readonly text: string;
}

export interface ErrorDetails {
  readonly ranks?: readonly number[];
  readonly native?: NativeFailure;
  readonly cause?: unknown;
}

/** The only error that bunccl throws. */
export class BuncclError extends Error {
  /** The same for every code. */
  override readonly name = "BuncclError";
  /** What kind of failure it is. Test this and not the message, which is for people. */
  readonly code: ErrorCode;
  /** The ranks at fault, where they are known. */
  readonly ranks: readonly number[];
  /** The C function that failed, with its status and text, if one did. */
  readonly native: NativeFailure | undefined;

  /** `message` should say what went wrong, and what to do next. */
  constructor(code: ErrorCode, message: string, { ranks = [], native, ...rest }: ErrorDetails = {}) {
    super(message, rest);
    this.code = code;
    this.ranks = ranks;
    this.native = native;
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is BuncclError {
  return error instanceof BuncclError && codes.includes(error.code);
}

export function usageError(message: string): BuncclError {
  return new BuncclError("usage", message);
}

/** What `action` returns, or nothing if it throws. */
export function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** What `action` returns, or the error of ours that it throws. */
export function orError<T>(action: () => T): T | BuncclError {
  try {
    return action();
  } catch (error) {
    if (error instanceof BuncclError) return error;
    throw error;
  }
}

/** What `action` returns. If it throws, so does this, with the message that `explain` makes of the cause's. */
export function explaining<T>(code: ErrorCode, explain: (why: string) => string, action: () => T): T {
  try {
    return action();
  } catch (cause) {
    throw new BuncclError(code, explain((cause as Error).message), { cause });
  }
}

/** The same for work on a file that the user has named. `what` is as in "Cannot write x". */
export const onFile = <T>(what: string, action: () => T): T => explaining("usage", (why) => `${what}: ${why}.`, action);

/** Notes where the caller is. An error that is found later, from the event loop, has none of the caller's frames. */
export function callSite(): BuncclError {
  return new BuncclError("usage", "");
}

/** The same error, with the stack of a `callSite`. */
export function thrownAt(site: BuncclError | undefined, error: unknown): unknown {
  if (!site || !(error instanceof BuncclError)) return error;
  if (error.cause !== undefined) site.cause = error.cause;
  site.message = error.message;
  return Object.assign(site, error);
}

export function nativeError(code: ErrorCode, native: NativeFailure, advice?: string): BuncclError {
  const message = `${native.function} failed with status ${native.status}: ${native.text}.`;
  return new BuncclError(code, advice ? `${message} ${advice}` : message, { native });
}

/** A caller's value as it should appear in a message: short, whatever it is. */
export function show(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.length > 80 ? `${value.slice(0, 80)}…` : value);
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return "a function";
  if (typeof value === "object" && value !== null) return `an instance of ${value.constructor?.name ?? "Object"}`;
  return String(value);
}

/** A parser's complaint may quote a token of any length. */
export function reasonOf(error: unknown): string {
  const { message } = error as Error;
  return message.length > 200 ? `${message.slice(0, 200)}…` : message;
}

export function showRanks(ranks: readonly number[]): string {
  const rest = ranks.length > 16 ? ` and ${ranks.length - 16} more` : "";
  return `${ranks.length === 1 ? "rank" : "ranks"} ${ranks.slice(0, 16).join(", ")}${rest}`;
}

/** Tells the user something that is not an error. */
export function note(text: string): void {
  console.warn(`bunccl: ${text}`);
}
