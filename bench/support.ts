// What the benchmarks share, wherever they run.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** A new folder, which is removed as the process exits. */
export function scratchFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "bunccl-bench-"));
  process.on("exit", () => rmSync(folder, { recursive: true }));
  return folder;
}

export const median = (values: readonly number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1]!;

/** Prints one line of a table. */
export function printRow(widths: readonly number[], ...cells: readonly (string | number)[]): void {
  console.log(cells.map((cell, i) => String(cell).padStart(widths[i] ?? widths.at(-1)!)).join("  "));
}
