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
  /** Where a Worker lists its mappings. */
  readonly leftovers?: Float64Array;
}

export type Report = Outcome<unknown, Thrown>;

/** A clone of an error has only its message, its stack and a built-in class, so the rest is sent beside it. */
export type Thrown =
  | { readonly value: unknown }
  | { readonly list: readonly Thrown[] }
  | { readonly error: Error; readonly fields: Record<string, unknown>; readonly inner: readonly [string, Thrown][] };

/** Set while a rank loads its module. */
export const loading: { module?: string | undefined } = {};

// Files outlast their writers, and no event loop has to run for them. Each is opened anew, for a position of its own.
export const writeValue = (fd: number, value: Assignment | Report): void =>
  writeFileSync(`/proc/self/fd/${fd}`, serialize(value, { binaryType: "nodebuffer" }));
export const readValue = <T>(fd: number): T => deserialize(readFileSync(`/proc/self/fd/${fd}`));

/** Where an error holds others: any error, an AggregateError, and the SuppressedError of a `using` scope. */
const INNER = ["cause", "errors", "error", "suppressed"];
const MAX_DEPTH = 8;

/** `outer` has those that hold it, so that a cycle ends. */
export function packThrown(thrown: unknown, outer: readonly unknown[] = []): Thrown {
  const path = [...outer, thrown];
  const isEnd = outer.length > MAX_DEPTH || outer.includes(thrown);
  if (!isEnd && Array.isArray(thrown)) return { list: thrown.map((each) => packThrown(each, path)) };
  if (isEnd || !(thrown instanceof Error)) return { value: cloneable(thrown) };
  const { name, message, stack } = thrown;
  const own = Object.entries({ ...thrown, name, message, stack }).filter(([key]) => !INNER.includes(key));
  return {
    error: Error.isError(thrown) ? thrown : new Error(),
    fields: Object.fromEntries(own.map(([key, value]) => [key, cloneable(value)])),
    inner: INNER.filter((key) => key in thrown).map((key) => [key, packThrown(Reflect.get(thrown, key), path)]),
  };
}

export function unpackThrown(thrown: Thrown): unknown {
  if ("value" in thrown) return thrown.value;
  if ("list" in thrown) return thrown.list.map(unpackThrown);
  const { error, fields, inner } = thrown;
  if (fields.name === "BuncclError") Object.setPrototypeOf(error, BuncclError.prototype);
  const changed = Object.entries(fields).filter(([key, value]) => Reflect.get(error, key) !== value);
  const held = inner.map(([key, each]) => [key, unpackThrown(each)]);
  return Object.assign(error, Object.fromEntries([...changed, ...held]));
}

function cloneable(value: unknown): unknown {
  try {
    return structuredClone(value);
  } catch {
    return Bun.inspect(value);
  }
}
