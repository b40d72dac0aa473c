// The table in a log. Its header says which columns there are, and a row may come in several pieces.
import { show, usageError } from "../../core/error";
import type { LoadedRow, LoadedTiming } from "./loaded";
import type { LogLine } from "./log-lines";

export const TABLE_HEADER = /^(?:size\s+count|bytes\s+N)\s+type\s.*\bbusbw\b/;

const ROW_START = /^\d+\s+\d+\s+[a-z]\w*(?:\s|$)/;
const NUMBER = /^\d+(?:\.\d+)?(?:e[+-]?\d+)?$/i;
const NO_NUMBER = /^(?:N\/A|-?nan|-?inf)$/i;
const ROW_TIMESTAMP = /\d{4}-\d\d-\d\d \d\d:\d\d:\d\d$/;
const OLD_TYPES = new Map(Object.entries({ char: "int8", int: "int32" }));

const isFigure = (cell: string): boolean => NUMBER.test(cell) || NO_NUMBER.test(cell);
const cellsOf = (text: string): string[] => text.replace(ROW_TIMESTAMP, "").match(/\S+/g) ?? [];

export class LogTable {
  readonly columns: readonly string[];
  readonly rows: Omit<LoadedRow, "transport">[] = [];
  /** The lines that start a row which cannot be read. */
  readonly damaged: number[] = [];
  /** The columns of one timing. A row has two, or one that is in place. */
  readonly #timing: readonly string[];
  readonly #figures: number;
  #pending: { readonly line: number; readonly cells: string[] } | undefined;

  constructor(header: string, line: number) {
    this.columns = header.split(/\s+/).filter((name) => name !== "timestamp");
    const starts = [...this.columns.keys()].filter((i) => /^(cpu)?time$/.test(this.columns[i]!));
    this.#timing = this.columns.slice(starts[0], starts[1]);
    this.#figures = starts.length * this.#timing.length;
    const expected = starts.flatMap(() => this.#timing).join();
    const isWhole = this.#timing.includes("algbw") && this.#timing.includes("busbw") && this.#timing.length > 3;
    if (!isWhole || starts.length > 2 || this.columns.slice(starts[0]).join() !== expected)
      throw usageError(
        `Line ${line} has columns that no version of nccl-tests prints: ${show(this.columns.join(" "))}.`,
      );
  }

  /** Takes a line if it is a row or the rest of one, and says whether it was. */
  add({ number, text }: LogLine): boolean {
    const cells = cellsOf(text);
    if (ROW_START.test(text)) {
      this.finish();
      this.#pending = { line: number, cells };
    } else if (this.#pending && cells.every(isFigure)) {
      this.#pending.cells.push(...cells);
    } else {
      // A row that lost its start, or whose numbers something has rewritten.
      if (cells.length > this.#figures && cells.filter(isFigure).length >= this.#figures) this.damaged.push(number);
      return false;
    }
    const { length } = this.#pending.cells;
    const words = Number(/^[a-z]/.test(this.#pending.cells[3] ?? "")) + Number(this.columns.includes("root"));
    if (length >= 3 + words + this.#figures) this.finish();
    return true;
  }

  /** Ends the row in hand, whole or not. */
  finish(): void {
    if (!this.#pending) return;
    const row = this.#read(this.#pending.cells);
    if (row) this.rows.push(row);
    else this.damaged.push(this.#pending.line);
    this.#pending = undefined;
  }

  #read([size, count, type = "", ...rest]: readonly string[]): Omit<LoadedRow, "transport"> | undefined {
    const figures = rest.slice(-this.#figures);
    const words = rest.slice(0, -this.#figures);
    const hasOperator = this.columns.includes("redop") || this.columns.includes("op");
    const redop = hasOperator && /^[a-z]\w*$/.test(words[0] ?? "") ? words.shift() : undefined;
    const root = this.columns.includes("root") ? (words.shift() ?? "") : "-1";
    if (figures.length < this.#figures || !figures.every(isFigure) || words.length > 0) return undefined;
    if (!/^(-1|\d+)$/.test(root) || ![size, count].every((cell) => Number.isSafeInteger(Number(cell))))
      return undefined;
    const width = this.#timing.length;
    return {
      size: Number(size),
      count: Number(count),
      type: OLD_TYPES.get(type) ?? type,
      redop: redop ?? "none",
      root: Number(root),
      outOfPlace: figures.length > width ? this.#timingOf(figures) : undefined,
      inPlace: this.#timingOf(figures.slice(-width)),
    };
  }

  #timingOf(cells: readonly string[]): LoadedTiming {
    const figure = (...names: string[]): number | undefined => {
      const value = Number(cells[this.#timing.findIndex((name) => names.includes(name))]);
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
