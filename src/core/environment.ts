import { checkOptionNames } from "./arguments";
import { show, usageError } from "./error";

const DEFAULT_TIMEOUT_MS = 10 * 60 * 1000;

/** An environment variable as a number or, if it is none, as it is. An empty one counts as unset. */
export function fromEnvironment(name: string): number | string | undefined {
  const text = process.env[name]?.trim();
  return text ? (Number.isNaN(Number(text)) ? text : Number(text)) : undefined;
}

/** The milliseconds that a wait may last: the option, or `BUNCCL_TIMEOUT`, or the default. */
export function resolveTimeout(option: number | undefined): number {
  if (option !== undefined) return checkTimeout("timeout", option);
  return checkTimeout("BUNCCL_TIMEOUT", fromEnvironment("BUNCCL_TIMEOUT") ?? DEFAULT_TIMEOUT_MS);
}

/** One call's own deadline, if it has one. */
export function timeoutOption(options: { readonly timeout?: number } | undefined): number | undefined {
  return options?.timeout === undefined ? undefined : checkTimeout("timeout", options.timeout);
}

/** The same, after checking that the options' other names are `known`. */
export function timeoutOf(options: { readonly timeout?: number } | undefined, ...known: string[]): number | undefined {
  checkOptionNames(options, [...known, "timeout"]);
  return timeoutOption(options);
}

function checkTimeout(name: string, timeout: unknown): number {
  if (typeof timeout === "number" && timeout > 0) return timeout;
  const wanted = Number.isFinite(timeout) ? "above 0" : "a number of milliseconds";
  throw usageError(`${name} must be ${wanted}, but got ${show(timeout)}.`);
}
