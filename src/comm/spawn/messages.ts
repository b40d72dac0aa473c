// What passes between `spawn` and each of its ranks.
import { deserialize, serialize } from "bun:jsc";
import { readFileSync, writeFileSync } from "node:fs";
import { BuncclError } from "../../core/error";
import type { Outcome } from "../../core/operation";
import type { InitOptions } from "../rank/init";

export interface Assignment {
  /** The module's path. */
  readonly module: string;
  readonly options: InitOptions;
  readonly data: unknown;
  /** The file in which the rank leaves its `Report`. */
  readonly fd: number;
}

export type Report = Outcome<unknown, Thrown>;

/** A clone of an error has only its message, its stack and a built-in class, so the rest is sent beside it. */
export type Thrown =
  | { readonly value: unknown }
  | { readonly error: Error; readonly fields: Record<string, unknown>; readonly cause: Thrown | undefined };

/** Set while a rank loads its module. */
export const loading: { module?: string | undefined } = {};

// Files outlast their writers, and no event loop has to run for them. Each is opened anew, for a position of its own.
export const writeValue = (fd: number, value: Assignment | Report): void =>
  writeFileSync(`/proc/self/fd/${fd}`, serialize(value, { binaryType: "nodebuffer" }));
export const readValue = <T>(fd: number): T => deserialize(readFileSync(`/proc/self/fd/${fd}`));

const MAX_CAUSES = 8;

export function packThrown(thrown: unknown, causes = MAX_CAUSES): Thrown {
  if (!(thrown instanceof Error)) return { value: cloneable(thrown) };
  const { cause, name, message, stack } = thrown;
  const own = Object.entries({ ...thrown, name, message, stack }).filter(([key]) => key !== "cause");
  return {
    error: Error.isError(thrown) ? thrown : new Error(),
    fields: Object.fromEntries(own.map(([key, value]) => [key, cloneable(value)])),
    cause: cause === undefined || causes === 0 ? undefined : packThrown(cause, causes - 1),
  };
}

export function unpackThrown(thrown: Thrown): unknown {
  if ("value" in thrown) return thrown.value;
  const { error, fields, cause } = thrown;
  if (fields.name === "BuncclError") Object.setPrototypeOf(error, BuncclError.prototype);
  const changed = Object.entries(fields).filter(([key, value]) => Reflect.get(error, key) !== value);
  return Object.assign(error, Object.fromEntries(changed), cause && { cause: unpackThrown(cause) });
}

function cloneable(value: unknown): unknown {
  try {
    return structuredClone(value);
  } catch {
    return Bun.inspect(value);
  }
}
