// nccl-tests' table, so that its parsers read ours.
import type { DType } from "../core/element";
import { PATTERNS, type Row, type Timing } from "./sweep";

/** nccl-tests' names for the types that it calls something else. */
export const NCCL_TESTS_NAMES: Partial<Record<DType, string>> = {
  float16: "half",
  float32: "float",
  float64: "double",
};

const WIDTHS = [12, 12, 8, 6, 6, 7, 6, 6, 6, 7, 6, 6, 6];

function line(cells: readonly (string | number)[]): string {
  return cells
    .map((cell, i) => String(cell).padStart(WIDTHS[i]!))
    .join("  ")
    .trimEnd();
}

/** Drops decimals, and then turns to exponent form, to fit the column. */
function fit(value: number, width: number): string {
  return (
    [2, 1, 0].map((decimals) => value.toFixed(decimals)).find((text) => text.length <= width) ?? value.toExponential(0)
  );
}

export function tableHeader(): string {
  const names = ["time", "algbw", "busbw", "#wrong"];
  const units = ["(us)", "(GB/s)", "(GB/s)", ""];
  return [
    `${"out-of-place".padStart(75)}${"in-place".padStart(31)}`,
    line(["size", "count", "type", "redop", "root", ...names, ...names]),
    line(["(B)", "(elements)", "", "", "", ...units, ...units]),
  ]
    .map((text) => `#${text.slice(1)}`)
    .join("\n");
}

export function tableRow({ pattern, bytes, count, dtype, op, root, outOfPlace, inPlace }: Row): string {
  const { reduces, rooted } = PATTERNS[pattern];
  const half = ({ microseconds, algorithmBandwidth, busBandwidth, wrong }: Timing): (string | number)[] => [
    fit(microseconds, 7),
    fit(algorithmBandwidth, 6),
    fit(busBandwidth, 6),
    wrong ?? "N/A",
  ];
  const what = [bytes, count, NCCL_TESTS_NAMES[dtype] ?? dtype, reduces ? op : "none", rooted ? root : -1];
  return line([...what, ...half(outOfPlace), ...half(inPlace)]);
}

export function wrongIn(rows: readonly Row[]): number {
  return rows.reduce((sum, row) => sum + (row.outOfPlace.wrong ?? 0) + (row.inPlace.wrong ?? 0), 0);
}

export function tableFooter(rows: readonly Row[]): string {
  const wrong = wrongIn(rows);
  const total = rows.reduce((sum, row) => sum + row.outOfPlace.busBandwidth + row.inPlace.busBandwidth, 0);
  return [
    `# Out of bounds values : ${wrong} ${wrong === 0 ? "OK" : "FAILED"}`,
    `# Avg bus bandwidth    : ${Number((total / (2 * rows.length)).toPrecision(6))}`,
  ].join("\n");
}
