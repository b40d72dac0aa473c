import { show, usageError } from "./error";

const DEFAULT_TIMEOUT_MS = 10 * 60 * 1000;

/** An environment variable as a number or, if it is none, as it is. An empty one counts as unset. */
export function fromEnvironment(name: string): number | string | undefined {
  const text = process.env[name]?.trim();
  return text ? (Number.isNaN(Number(text)) ? text : Number(text)) : undefined;
}

/** The milliseconds that a wait may last: the option, or `BUNCCL_TIMEOUT`, or the default. */
export function resolveTimeout(option: number | undefined): number {
  const name = option === undefined ? "BUNCCL_TIMEOUT" : "timeout";
  const timeout = option === undefined ? (fromEnvironment(name) ?? DEFAULT_TIMEOUT_MS) : option;
  if (Number.isFinite(timeout) && (timeout as number) > 0) return timeout as number;
  const wanted = Number.isFinite(timeout) ? "above 0" : "a number of milliseconds";
  throw usageError(`${name} must be ${wanted}, but got ${show(timeout)}.`);
}
