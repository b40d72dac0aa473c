// The tables that vendors' tools print, as people paste them.
import { usageError } from "../core/error";

/** A column's name or a cell. Where a tab was one space wide, a paste may have lost it. */
const PART = /(?:GPU|NIC|NV|mlx\d_(?:bond_)?)\d+|XGMI|PCIE|PIX|PXB|PHB|NODE|SYS|SOC|CPU|X/g;

const unglued = (word: string): string[] => (word.replace(PART, "") === "" ? (word.match(PART) ?? []) : [word]);

/** The words of each line, whatever stands between them. A terminal's escapes often lose their first byte. */
export function wordsOfLines(text: string): string[][] {
  return text.split(/\r\n|\r|\n/).map((line) =>
    Bun.stripANSI(line)
      .replace(/(\^\[)?\[(\d[\d;]*m|m(?![a-z]))/g, " ")
      .split(/[^\w.:/-]+|(?<=[:-])(?=(?:GPU|NIC|mlx)\d|GPU\[)/)
      .flatMap(unglued),
  );
}

export interface PastedRow {
  readonly label: string;
  readonly line: number;
  readonly cells: readonly string[];
}

/** One row for each label. A table may be repeated, as when every rank prints it, but two tables are two machines. */
export function distinctRows(rows: readonly PastedRow[]): PastedRow[] {
  return Array.from(Map.groupBy(rows, ({ label }) => label).values(), (copies) => {
    const [[first], other, more] = [...Map.groupBy(copies, ({ cells }) => cells.join()).values()] as [
      [PastedRow],
      ...PastedRow[][],
    ];
    if (!other) return first;
    throw usageError(
      `There are ${more ? "several" : "two"} matrices here: lines ${first.line} and ${other[0]!.line} give different rows for ${first.label}. Keep one.`,
    );
  });
}
