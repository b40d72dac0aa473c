// The table in a log. Its header says which columns there are, and a row may come in several pieces.
import { show, usageError } from "../../core/error";
import { showNumbers } from "../../topology/topology";
import type { LoadedRow, LoadedTiming } from "./loaded";
import type { LogLine } from "./log-lines";

const HEADER = /(?:#\s*(?:[a-z]\S*\s+){0,4}?)?\b(?:size\s+count|bytes\s+N)\s+type\s.*\bbusbw\b/;

/** Where in a line the names of the columns start, or -1. */
export const headerAt = (line: string): number => (line.includes("busbw") ? line.search(HEADER) : -1);

const ROW_START = /^\d+ \d+ [a-z]\w*$/;
/** The columns that are read as numbers. Forks add others, such as RCCL's algo and proto, which may hold anything. */
const FIGURE_COLUMN = /^(?:(?:cpu)?time|algbw|busbw|#wrong|error|res|delta|i_p99)$/;
const NUMBER = /^\d+(?:\.\d+)?(?:e[+-]?\d+)?\*?$/i;
const NO_NUMBER = /^(?:N\/A|-?nan|-?inf)$/i;
const ROW_TIMESTAMP = /\d{4}-\d\d-\d\d \d\d:\d\d:\d\d/;
/** What a column of that name may hold. */
const TIMESTAMP = /(?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d\S*/;
const OLD_TYPES = new Map(Object.entries({ char: "int8", int: "int32" }));

const isFigure = (cell: string): boolean => NUMBER.test(cell) || NO_NUMBER.test(cell);

type Row = Omit<LoadedRow, "transport">;

export class LogTable {
  readonly columns: readonly string[];
  readonly rows: Row[] = [];
  /** The lines that start a row which cannot be read. */
  readonly damaged: number[] = [];
  /** How many columns stand before the size. */
  readonly #lead: number;
  readonly #timestamp: RegExp;
  /** The columns of each timing. There are two, or one. */
  readonly #timings: readonly {
    readonly place: "outOfPlace" | "inPlace";
    readonly from: number;
    readonly to: number;
  }[];
  /** The columns that hold figures. */
  readonly #figures: readonly number[];
  /** Rows that end after their first timing. */
  readonly #halves: { readonly line: number; readonly row: Row }[] = [];
  #pending: { readonly line: number; readonly cells: string[] } | undefined;

  /** `caption` is the line above the header. */
  constructor(header: string, line: number, caption: string) {
    const names = header.split(/\s+/).filter((name) => name !== "timestamp");
    this.#timestamp = /\btimestamp\b/.test(header) ? TIMESTAMP : ROW_TIMESTAMP;
    this.#lead = names.indexOf("type") - 2;
    this.columns = names.slice(this.#lead);
    const clock = this.columns.find((name) => /^(cpu)?time$/.test(name));
    const starts = [...this.columns.keys()].filter((i) => this.columns[i] === clock);
    const isOutOfPlace = starts.length > 1 || (caption.includes("out-of-place") && !caption.includes("in-place"));
    this.#timings = starts.map((from, i) => ({
      place: i === 0 && isOutOfPlace ? "outOfPlace" : "inPlace",
      from,
      to: starts[i + 1] ?? this.columns.length,
    }));
    this.#figures = [...this.columns.keys()].filter((i) => FIGURE_COLUMN.test(this.columns[i]!));
    const areWhole = this.#timings.every(({ from, to }) =>
      ["algbw", "busbw"].every((name) => this.columns.slice(from, to).includes(name)),
    );
    if (!areWhole || starts.length === 0 || starts.length > 2)
      throw usageError(
        `Line ${line} must have one or two sets of time, algbw and busbw, but has ${show(names.join(" "))}.`,
      );
  }

  /** Takes a line if it is a row or the rest of one, and says whether it was. */
  add({ number, text }: LogLine): boolean {
    const cells = text.replace(this.#timestamp, "").match(/\S+/g) ?? [];
    if (ROW_START.test(cells.slice(this.#lead, this.#lead + 3).join(" "))) {
      this.#endRow();
      this.#pending = { line: number, cells: cells.slice(this.#lead) };
    } else if (this.#pending && cells.every((cell, i) => isFigure(cell) || (i > 0 && this.#isExtra(i)))) {
      this.#pending.cells.push(...cells);
    } else {
      // A row that lost its start, or whose numbers something has rewritten. A command has flags between its numbers.
      const runs = cells.map((cell) => (isFigure(cell) ? "1" : " ")).join("");
      if (cells.length > this.#figures.length && runs.includes("1".repeat(this.#figures.length)))
        this.damaged.push(number);
      return false;
    }
    if (this.#inColumns(this.#pending.cells).length > this.#figures.at(-1)!) this.#endRow();
    return true;
  }

  /** Rows with one timing are cut off, unless all are so: then the other was not run. */
  finish(): void {
    this.#endRow();
    const halves = this.#halves.splice(0);
    const hasWhole = this.rows.length > 0;
    for (const { line, row } of halves) {
      if (hasWhole) this.damaged.push(line);
      else this.rows.push(row);
    }
    this.damaged.sort((a, b) => a - b);
  }

  /** Whether a cell that far past the row in hand is under a column that may hold a word. */
  #isExtra(offset: number): boolean {
    const at = this.#inColumns(this.#pending!.cells).length + offset;
    return at < this.columns.length && !this.#figures.includes(at);
  }

  /** Without a reduction, the operator's cell may be blank. */
  #inColumns(cells: readonly string[]): readonly string[] {
    const at = this.columns.findIndex((name) => name === "redop" || name === "op");
    return at < 0 || /^[a-z]\w*$/.test(cells[at] ?? "") ? cells : cells.toSpliced(at, 0, "none");
  }

  /** Ends the row in hand, whole or not. */
  #endRow(): void {
    if (!this.#pending) return;
    const { line } = this.#pending;
    const cells = this.#inColumns(this.#pending.cells);
    this.#pending = undefined;
    const isHalf = cells.length === this.#timings[1]?.from;
    const row = this.#read(cells, isHalf ? 1 : this.#timings.length);
    if (!row) this.damaged.push(line);
    else if (isHalf) this.#halves.push({ line, row });
    else this.rows.push(row);
  }

  #read(cells: readonly string[], timingCount: number): Row | undefined {
    const cell = (name: string): string | undefined => cells[this.columns.indexOf(name)];
    const [size, count, type = ""] = cells;
    const root = cell("root") ?? "-1";
    const timings = this.#timings.slice(0, timingCount);
    const hasFigures = this.#figures.every((i) => i >= timings.at(-1)!.to || isFigure(cells[i] ?? ""));
    // A remark may follow a row, but a number too many has pushed the others along.
    if (!hasFigures || isFigure(cells[this.columns.length] ?? "")) return undefined;
    if (!/^(-1|\d+)$/.test(root) || ![size, count].every((text) => Number.isSafeInteger(Number(text))))
      return undefined;
    return {
      size: Number(size),
      count: Number(count),
      type: OLD_TYPES.get(type) ?? type,
      redop: cell("redop") ?? cell("op") ?? "none",
      root: Number(root),
      outOfPlace: undefined,
      inPlace: undefined,
      ...Object.fromEntries(timings.map(({ place, from, to }) => [place, this.#timingOf(cells, from, to)])),
    };
  }

  #timingOf(cells: readonly string[], from: number, to: number): LoadedTiming {
    const figure = (...names: string[]): number | undefined => {
      const at = this.columns.findIndex((name, i) => i >= from && i < to && names.includes(name));
      // RCCL puts an asterisk after an error that is too large.
      const value = Number.parseFloat(cells[at] ?? "");
      return Number.isFinite(value) ? value : undefined;
    };
    const time = figure("time");
    // The oldest tables are in milliseconds, and do not say so.
    const isOldest = this.columns[0] === "bytes";
    return {
      time: time && isOldest ? Number((time * 1000).toPrecision(12)) : time,
      cpuTime: figure("cputime"),
      algbw: figure("algbw"),
      busbw: figure("busbw"),
      wrong: figure("#wrong"),
      error: figure("error", "res", "delta"),
      p99: figure("i_p99"),
    };
  }
}

export function notesOnDamage(damaged: readonly number[]): string[] {
  if (damaged.length === 0) return [];
  const lines = `${showNumbers(damaged.slice(0, 8))}${damaged.length > 8 ? ` and ${damaged.length - 8} more` : ""}`;
  return [`Rows that are cut off or garbled are left out: ${damaged.length > 1 ? "lines" : "line"} ${lines}.`];
}
