// Checks on the arguments of a collective. They run on every call, so they allocate only to throw.
import type { ElementType } from "./element";
import { show, usageError } from "./error";

/** A misspelt option would otherwise run the default in silence, and give the wrong answer. */
export function checkOptionNames(options: object | undefined, known: readonly string[]): void {
  if (options !== undefined) checkNames(options, known);
}

/** The last parameter of a call that has no options. It is there to refuse any. */
export type NoOptions = Readonly<Record<string, never>>;

export function checkNoOptions(options: NoOptions | undefined): void {
  if (options !== undefined) checkNames(options, []);
}

function checkNames(options: object, known: readonly string[]): void {
  if (typeof options !== "object" || options === null || "length" in options) {
    const wanted = known.length > 0 ? `options such as { ${known.join(", ")} }` : "no more arguments";
    throw usageError(`Expected ${wanted}, but got ${show(options)}.`);
  }
  for (const name in options) {
    if (known.includes(name)) continue;
    throw usageError(
      `Unknown option ${show(name)}. This call takes${known.length > 0 ? `: ${known.join(", ")}` : " none"}.`,
    );
  }
}

/** Whether it is an array or a plain object, as a tree of buffers is. */
export function isBranch(x: unknown): x is object {
  if (typeof x !== "object" || x === null || ArrayBuffer.isView(x)) return false;
  const prototype = Object.getPrototypeOf(x);
  return Array.isArray(x) || prototype === Object.prototype || prototype === null;
}

export function checkRank(role: string, rank: number, size: number): number {
  if (Number.isInteger(rank) && rank >= 0 && rank < size) return rank;
  if (typeof rank === "object" && rank !== null)
    throw usageError(`${role} must be a rank, from 0 to ${size - 1}, but got ${show(rank)}.`);
  throw usageError(`${role} ${show(rank)} is out of range: it must be a whole number from 0 to ${size - 1}.`);
}

export function checkWhole(name: string, value: number, least: number, most?: number): void {
  if (Number.isSafeInteger(value) && value >= least && value <= (most ?? value)) return;
  const range = most === undefined ? `, ${least} or more` : ` from ${least} to ${most}`;
  throw usageError(`${name} must be a whole number${range}, but got ${show(value)}.`);
}

export function checkChoice(name: string, value: unknown, choices: readonly unknown[]): void {
  if (!choices.includes(value))
    throw usageError(`${name} must be one of: ${choices.join(", ")}, but got ${show(value)}.`);
}

export function checkShape(
  role: string,
  type: ElementType,
  length: number,
  wantedType: ElementType,
  wantedLength: number,
): void {
  if (type !== wantedType) throw usageError(`${role} holds ${type.name}, but it must hold ${wantedType.name}.`);
  if (length !== wantedLength) throw usageError(`${role} has length ${length}, but it must have ${wantedLength}.`);
}

export function overlaps(a: number, aBytes: number, b: number, bBytes: number): boolean {
  return a < b + bBytes && b < a + aBytes && aBytes > 0 && bBytes > 0;
}

/** The memory of a send, or of a receive. */
export interface Extent {
  readonly address: number;
  readonly bytes: number;
  readonly isWritten: boolean;
}

/** Transfers that progress together may all read one array, but what one writes is its own. It sorts `extents`. */
export function checkExtentsApart(extents: Extent[]): void {
  let [usedTo, writtenTo] = [0, 0];
  for (const { address, bytes, isWritten } of extents.sort((a, b) => a.address - b.address)) {
    if (bytes === 0) continue;
    if (address < (isWritten ? usedTo : writtenTo))
      throw usageError(
        "A buffer that is received into overlaps another of the same sendRecv or group. Use separate buffers.",
      );
    usedTo = Math.max(usedTo, address + bytes);
    if (isWritten) writtenTo = address + bytes;
  }
}

/** An output is either the input itself or apart from it. */
export function checkAliasing(input: number, output: number, bytes: number): void {
  if (input !== output && overlaps(input, bytes, output, bytes)) {
    throw usageError("out overlaps the input. Pass a separate buffer, or leave out out to work in place.");
  }
}

/** Runs a scope's callback. Unrelated work could join the scope during an await, so the callback must have none. */
export function runSynchronously(scope: string, callback: () => void): void {
  const isRefused = typeof callback !== "function" || callback.constructor.name === "AsyncFunction";
  if (isRefused || (callback() as unknown) instanceof Promise)
    throw usageError(`${scope} takes a synchronous function.`);
}
