import { InvalidArgumentError } from "commander";
import { BuncclError } from "../core/error";
import { MAX_NODES } from "../topology/topology";

/** A parser for a flag that takes a whole number. */
export function integer(min: number, max: number = Number.MAX_SAFE_INTEGER): (text: string) => number {
  return (text) => {
    if (/^\s*-?\d+\s*$/.test(text) && Number(text) >= min && Number(text) <= max) return Number(text);
    const range = max < Number.MAX_SAFE_INTEGER ? ` from ${min} to ${max}` : `, ${min} or more`;
    throw new InvalidArgumentError(`It must be a whole number${range}.`);
  };
}

/** A parser for an item of a list that must be one of these names. */
export function choice<T extends string>(names: readonly T[]): (text: string) => T {
  return (text) => {
    if (names.includes(text as T)) return text as T;
    throw new InvalidArgumentError(`Each must be one of: ${names.join(", ")}.`);
  };
}

/** The items of a flag that lists them with commas, each once. */
export function listOf<T>(text: string, parse: (item: string) => T | readonly T[]): T[] {
  return [...new Set(text.split(",").flatMap((item) => parse(item.trim())))];
}

/** Runs a command to its exit status. An error of ours is printed without a stack trace. */
export async function runCommand(
  name: string,
  command: () => Promise<number>,
  statusOf: (error: BuncclError) => number = () => 1,
): Promise<void> {
  try {
    process.exitCode = await command();
  } catch (error) {
    if (!(error instanceof BuncclError)) throw error;
    console.error(`bunccl ${name}: ${error.message}`);
    process.exitCode = statusOf(error);
  }
}

/** A parser for a flag that takes GPU numbers. */
export function gpuList(text: string): number[] {
  return text
    .trim()
    .split(/\s*,\s*|\s+/)
    .flatMap((part) => {
      const [, from, to = from] = /^(?:gpu)?(\d+)(?:-(\d+))?$/i.exec(part) ?? [];
      const length = Number(to) - Number(from) + 1;
      if (length >= 1 && length <= MAX_NODES) return Array.from({ length }, (_, i) => Number(from) + i);
      throw new InvalidArgumentError("It must list GPU numbers, such as 0,1 or 0-3,6.");
    });
}
