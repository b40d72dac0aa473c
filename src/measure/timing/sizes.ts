import { show, usageError } from "../../core/error";
import { KiB } from "../../core/size";

/** Reads a size as nccl-tests does: `8`, `1.5M`, `128KB`, `1GiB`, in powers of 1,024. */
export function parseSize(text: string): number {
  const match = /^\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(?:i?b)?|b)?\s*$/i.exec(text);
  const bytes = match
    ? Math.floor(Number(match[1]) * KiB ** " KMG".indexOf(match[2]?.toUpperCase() ?? " "))
    : Number.NaN;
  if (Number.isSafeInteger(bytes)) return bytes;
  throw usageError(`${show(text)} is not a size. Write it like 8, 64K, 1.5M or 2G.`);
}

/** The sizes from `min` to `max`. A `factor` above 1 wins over `step`. */
export function* sizesBetween(min: number, max: number, step: number, factor: number): Generator<number> {
  for (let bytes = min; bytes <= max; bytes = factor > 1 ? bytes * factor : bytes + step) yield bytes;
}
