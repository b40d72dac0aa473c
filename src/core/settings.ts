// Option sets and environment variables from outside. Import this on demand: zod takes milliseconds to load.
import * as z from "zod/mini";
import { fromEnvironment } from "./environment";
import { show, usageError } from "./error";

export const timeoutSchema = z
  .custom<number>((value) => typeof value === "number" && !Number.isNaN(value), "must be a number of milliseconds")
  .check(z.refine((value) => value > 0, "must be above 0"));

export function oneOf<const T extends readonly string[]>(names: T): z.ZodMiniEnum<{ [K in T[number]]: K }> {
  return z.enum(names, `must be one of: ${names.join(", ")}`);
}

export function wholeNumber(min: number, max: number = Number.MAX_SAFE_INTEGER): z.ZodMiniNumber<number> {
  const message = `must be a whole number${max < Number.MAX_SAFE_INTEGER ? ` from ${min} to ${max}` : `, ${min} or more`}`;
  return z.int(message).check(z.gte(min, message), z.lte(max, message));
}

/** Parses `input`, or throws a `usage` error that names the first thing wrong with it. */
export function parse<T>(schema: z.ZodMiniType<T>, input: unknown, what: string): T {
  const result = schema.safeParse(input, { reportInput: true });
  if (result.success) return result.data;
  // A misspelt key is also a missing one, and the misspelling is the cause.
  const { issues } = result.error;
  const issue = issues.find(({ code }) => code === "unrecognized_keys") ?? issues[0]!;
  const where = issue.path.length > 0 ? `${what}: ${z.core.toDotPath(issue.path)}` : what;
  if (issue.code === "unrecognized_keys") throw usageError(`${where} has no option ${show(issue.keys[0])}.`);
  const wanted =
    issue.code === "invalid_type" && issue.message === "Invalid input"
      ? `must be of type ${issue.expected}`
      : issue.message;
  throw usageError(`${where} ${wanted}, but got ${show(issue.input)}.`);
}

/** Reads a numeric environment variable. An empty one counts as unset. */
export function numberFromEnvironment(name: string, schema: z.ZodMiniType<number>): number | undefined {
  const value = fromEnvironment(name);
  return value === undefined ? undefined : parse(schema, value, name);
}
