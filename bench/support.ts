// What the benchmarks share, wherever they run.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { median } from "../src/core/stats";

/** A new folder, which is removed as the process exits. */
export function scratchFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "bunccl-bench-"));
  process.on("exit", () => rmSync(folder, { recursive: true }));
  return folder;
}

export { median };

/** Prints one line of a table. */
export function printRow(widths: readonly number[], ...cells: readonly (string | number)[]): void {
  console.log(cells.map((cell, i) => String(cell).padStart(widths[i] ?? widths.at(-1)!)).join("  "));
}

/** Each contender's median microseconds for one call. They take turns, and `finish` waits for what has been enqueued. */
export function timeInTurns(contenders: readonly (() => void)[], finish: () => void, calls = 1, turns = 9): number[] {
  const times = contenders.map((): number[] => []);
  for (let turn = -1; turn < turns; turn++) {
    for (const [i, call] of contenders.entries()) {
      finish();
      const start = Bun.nanoseconds();
      for (let k = 0; k < calls; k++) call();
      finish();
      if (turn >= 0) times[i]!.push((Bun.nanoseconds() - start) / 1e3 / calls);
    }
  }
  return times.map(median);
}

export const geometricMean = (values: readonly number[]): number =>
  Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);

/** Prints a table's head, and returns what prints a row. Each column is as wide as its heading. */
export function markdownTable(headings: readonly string[]): (cells: readonly string[]) => void {
  const print = (cells: readonly string[]): void =>
    console.log(`| ${headings.map(({ length }, i) => (cells[i] ?? "").padStart(length)).join(" | ")} |`);
  print(headings);
  print(headings.map(() => "--:"));
  return print;
}

export function skip(what: string, why: string): [] {
  console.error(`Leaving out ${what}: ${why}`);
  return [];
}

/** Returns the command's output, or undefined if it failed. */
export function attempt(cmd: string[]): string | undefined {
  if (!Bun.which(cmd[0]!)) return undefined;
  const { success, stdout } = Bun.spawnSync({ cmd, env: { MPICH_CC: "cc", OMPI_CC: "cc", ...process.env } });
  return success ? stdout.toString() : undefined;
}

export function freePort(): number {
  using server = Bun.listen({ hostname: "127.0.0.1", port: 0, socket: { data: () => {} } });
  return server.port;
}
