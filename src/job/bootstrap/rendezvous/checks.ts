// Checks of the JSON that comes from the network. They stand in for zod, which the rendezvous's thread cannot import.

export type Check<T> = (value: unknown) => value is T;
export type Checked<C> = C extends Check<infer T> ? T : never;

type Fields<F> = { [K in keyof F as undefined extends Checked<F[K]> ? never : K]: Checked<F[K]> } & {
  [K in keyof F]?: Checked<F[K]>;
};

export const boolean: Check<boolean> = (value) => typeof value === "boolean";

export function int(min = 0, max: number = Number.MAX_SAFE_INTEGER): Check<number> {
  return (value): value is number => Number.isInteger(value) && (value as number) >= min && (value as number) <= max;
}

export function string(maxLength: number, pattern = /^/): Check<string> {
  return (value): value is string => typeof value === "string" && value.length <= maxLength && pattern.test(value);
}

export function literal<const T extends readonly string[]>(...choices: T): Check<T[number]> {
  return (value): value is T[number] => choices.includes(value as string);
}

export function optional<T>(check: Check<T>): Check<T | undefined> {
  return (value) => value === undefined || check(value);
}

export function array<T>(check: Check<T>, maxLength: number): Check<T[]> {
  return (value): value is T[] => Array.isArray(value) && value.length <= maxLength && value.every(check);
}

/** It may have no other fields. */
export function object<F extends Record<string, Check<unknown>>>(fields: F): Check<Fields<F>> {
  const checks = Object.entries(fields);
  return (value): value is Fields<F> =>
    typeof value === "object" &&
    value !== null &&
    checks.every(([name, check]) => check((value as Record<string, unknown>)[name])) &&
    Object.keys(value).every((name) => Object.hasOwn(fields, name));
}

export function union<C extends Check<unknown>[]>(...checks: C): Check<Checked<C[number]>> {
  return (value): value is Checked<C[number]> => checks.some((check) => check(value));
}
