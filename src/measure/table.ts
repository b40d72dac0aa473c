// nccl-tests' table, so that its parsers read ours, and one that sets transports side by side.
import { checkOptionNames } from "../core/arguments";
import type { ResultsFoot, RowRecord, SamplesRecord, TimingRecord } from "./results/format";
import { timestamp } from "./results/records";

/** nccl-tests' `-C`, `-I` and `-S`. */
export interface TableOptions {
  readonly cpuTime?: boolean;
  readonly samples?: boolean;
  readonly timestamps?: boolean;
}

interface Column<T> {
  readonly name: string;
  readonly unit: string;
  readonly width: number;
  cell(of: T): string | number;
}

/** Drops decimals, and then turns to exponent form, to fit the column. */
function fit(value: number, width: number): string {
  return (
    [2, 1, 0].map((decimals) => value.toFixed(decimals)).find((text) => text.length <= width) ?? value.toExponential(0)
  );
}

const column = <T>(name: string, unit: string, width: number, cell: Column<T>["cell"]): Column<T> => ({
  name,
  unit,
  width,
  cell,
});
const figure = <T>(name: string, unit: string, width: number, value: (of: T) => number): Column<T> =>
  column(name, unit, width, (of) => fit(value(of), width));
/** The same columns, for something that holds what they show, or may not. */
const through = <T, U>(columns: readonly Column<U>[], part: (of: T) => U | undefined): Column<T>[] =>
  columns.map((each) => ({ ...each, cell: (of) => (part(of) === undefined ? "-" : each.cell(part(of)!)) }));

const WHAT: readonly Column<RowRecord>[] = [
  column("size", "(B)", 12, ({ size }) => size),
  column("count", "(elements)", 12, ({ count }) => count),
  column("type", "", 8, ({ type }) => type),
  column("redop", "", 6, ({ redop }) => redop),
  column("root", "", 6, ({ root }) => root),
];

const SAMPLES: readonly Column<SamplesRecord>[] = [
  figure("i_min", "(us)", 7, ({ min_us }) => min_us),
  figure("i_max", "(us)", 7, ({ max_us }) => max_us),
  figure("i_p99", "(us)", 7, ({ p99_us }) => p99_us),
  figure("i_cv%", "(%)", 7, ({ cv_pct }) => cv_pct),
];

function halfColumns(half: "out_of_place" | "in_place", { cpuTime, samples }: TableOptions): Column<RowRecord>[] {
  const timing: Column<TimingRecord>[] = [
    figure(cpuTime ? "cputime" : "time", "(us)", 7, (of) => (cpuTime ? of.cpu_time! : of.time)),
    figure("algbw", "(GB/s)", 6, ({ alg_bw }) => alg_bw),
    figure("busbw", "(GB/s)", 6, ({ bus_bw }) => bus_bw),
    column("#wrong", "", 6, ({ nwrong }) => nwrong ?? "N/A"),
  ];
  return [
    ...through(timing, (row: RowRecord) => row[half]),
    ...through(samples ? SAMPLES : [], (row: RowRecord) => row[`${half}_per_iter`]),
  ];
}

/** A line has one row for each transport that could run its case. */
type Line = readonly RowRecord[];

/** Lays rows out as nccl-tests does, or with several transports side by side. It gives text, and prints nothing. */
export class Table {
  /** Each has a title, which stands above its columns. */
  readonly #groups: readonly (readonly [string, readonly Column<Line>[]])[];

  /** With several transports, each gets the columns of the out-of-place half, with the wrong elements of both halves. */
  constructor(transports: readonly string[] = [], options: TableOptions = {}) {
    checkOptionNames(options, ["cpuTime", "samples", "timestamps"]);
    const first = (columns: readonly Column<RowRecord>[]): Column<Line>[] => through(columns, (line: Line) => line[0]);
    const [apart, inPlace] = [halfColumns("out_of_place", options), halfColumns("in_place", options)];
    const over = (name: string): Column<Line>[] =>
      through(apart, (line: Line) => line.filter(({ transport }) => transport === name).map(withAllWrong)[0]);
    const fastest = column(
      "fastest",
      "",
      10,
      (line: Line) =>
        line.reduce((best, row) => (row.out_of_place.time < best.out_of_place.time ? row : best)).transport!,
    );
    this.#groups = [
      ["", first(WHAT)],
      ...(transports.length > 1
        ? [...transports.map((name) => [name, over(name)] as const), ["", [fastest]] as const]
        : [["out-of-place", first(apart)] as const, ["in-place", first(inPlace)] as const]),
      ["", options.timestamps ? [column<Line>("timestamp", "", 19, timestamp)] : []],
    ];
  }

  /** Three lines that start with `#`: the titles, the columns' names and their units. */
  header(): string {
    const titles = this.#groups.map(([title, columns]) => {
      const width = columns.reduce((sum, each) => sum + each.width + 2, 0);
      return title.padStart((width + title.length) >> 1).padEnd(width);
    });
    const lines = [titles.join("").trimEnd(), this.#line(({ name }) => name), this.#line(({ unit }) => unit)];
    return lines.map((text) => `#${text.slice(1)}`).join("\n");
  }

  /** One case, given its row for each transport that ran it. It has no newline. */
  line(rows: Line): string {
    return this.#line(({ cell }) => cell(rows));
  }

  #line(text: (column: Column<Line>) => string | number): string {
    const cells = this.#groups.flatMap(([, columns]) => columns.map((each) => String(text(each)).padStart(each.width)));
    return cells.join("  ").trimEnd();
  }
}

function withAllWrong(row: RowRecord): RowRecord {
  const { nwrong } = row.out_of_place;
  return {
    ...row,
    out_of_place: { ...row.out_of_place, nwrong: nwrong === null ? null : nwrong + (row.in_place.nwrong ?? 0) },
  };
}

export function tableFooter({ out_of_bounds: wrong, average_bus_bandwidth: average }: ResultsFoot): string {
  const verdicts = { true: " OK", false: " FAILED", unchecked: "" };
  return [
    `# Out of bounds values : ${wrong.count}${verdicts[wrong.okay]}`,
    `# Avg bus bandwidth    : ${average.bandwidth}${verdicts[average.okay]}`,
  ].join("\n");
}
