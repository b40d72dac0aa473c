// The page's record of each run: its marks, circumstances, devices and rows.
import { showFigure } from "../../topology/describe";
import { showGpus } from "../../topology/topology";
import { hasWrongData, type LoadedRow, type LoadedRun, type LoadedTiming } from "../results/loaded";
import { type Change, type Comparison, exactSize, isRegression } from "./compare";
import { showRanksOf, showSlowdown, summarizeMatrix } from "./describe";
import { type Column, type Content, html, type Markup, table } from "./html";
import { marksOf, shortNames } from "./series";

export const badge = (mark: string): Markup =>
  html`<span class="mark${/wrong|failed/.test(mark) && " bad"}">${mark}</span>`;

/** Gives a run's name as a link to its record. A baseline's run has none. */
export type Linker = (run: LoadedRun, text?: string) => Markup;

export function linker(runs: readonly LoadedRun[]): Linker {
  const names = shortNames(runs);
  const numbers = new Map(runs.map((run, i) => [run, i + 1]));
  return (run, text = names.get(run) ?? run.name) =>
    numbers.has(run) ? html`<a href="#run${numbers.get(run)}">${text}</a>` : html`${text}`;
}

export const slowdownCell = (change: Change | undefined): Content =>
  change && html`<span${isRegression(change) && html` class="worse"`}>${showSlowdown(change.slowdown)}</span>`;

/** A regression comes before any other change. */
export const worstFirst = (a: Change, b: Change): number =>
  Number(isRegression(b)) - Number(isRegression(a)) || b.slowdown - a.slowdown;

/** The worse of each row's two changes. */
export function slowdownsOf(comparison: Comparison | undefined): Map<LoadedRow, Change> {
  const changes = comparison?.changes.toSorted(worstFirst).reverse() ?? [];
  return new Map(changes.flatMap((change) => change.rows.map((row) => [row, change] as const)));
}

export function runsSection(runs: readonly LoadedRun[], slowdowns: ReadonlyMap<LoadedRow, Change>): Markup {
  const names = shortNames(runs);
  const records = runs.map((run, i) => {
    const brief = [run.pattern, showRanksOf(run), run.matrix && summarizeMatrix(run.matrix)].filter(Boolean).join(", ");
    // A link to what is inside a closed record opens it.
    return html`<details${runs.length === 1 && html` open`}>
<summary><strong>${names.get(run)}</strong> <span class="aside">${brief}</span>${marksOf(run).map(badge)}</summary>
<dl id="run${i + 1}">${factsOf(run)}</dl>
${run.rows.length > 0 && html`<h3>Rows</h3>${rowTable(run, slowdowns)}`}
${run.devices.length > 0 && html`<h3>Devices</h3>${deviceTable(run)}`}
</details>\n`;
  });
  return html`<section id="runs"><h2>Runs</h2><p class="aside">Each with its versions, rows and devices.</p>\n${records}</section>\n`;
}

function factsOf({ name, program, versions, started, args, env, scale, members, helpers, notes }: LoadedRun): Content {
  const facts = {
    Source: `${name}, from ${program}`,
    Versions: Object.entries(versions)
      .map((entry) => entry.join(" "))
      .join(", "),
    Started: started,
    Command: args?.join(" "),
    Settings: env?.join(" "),
    "Scale model": scale && `Every link is ${scale} times slower than the topology's.`,
    Members: members?.length && showGpus(members),
    Helpers: helpers?.length && showGpus(helpers),
    Notes: notes.join(" "),
  };
  return Object.entries(facts).map(([term, text]) => (text ? html`<dt>${term}</dt><dd>${text}</dd>` : ""));
}

/** Two decimals as in nccl-tests, but more where those would hide the figure. */
export const showValue = (value: number | undefined): string =>
  value === undefined ? "" : value > 0 && value < 0.1 ? String(Number(value.toPrecision(3))) : value.toFixed(2);

function rowTable({ rows }: LoadedRun, slowdowns: ReadonlyMap<LoadedRow, Change>): Markup {
  const half = (place: "outOfPlace" | "inPlace", prefix: string): Column<LoadedRow>[] => {
    const column = (
      title: string,
      field: Exclude<keyof LoadedTiming, "jobs">,
      show = showValue,
    ): Column<LoadedRow> => ({
      title: `${prefix}${title}`,
      numeric: true,
      cell: (row) => row[place]?.[field] !== undefined && show(row[place][field]),
    });
    return [
      column("time, µs", "time"),
      column("host time, µs", "cpuTime"),
      column("p99, µs", "p99"),
      column("algbw, GB/s", "algbw"),
      column("busbw, GB/s", "busbw"),
      column("wrong", "wrong", String),
      column("error", "error", (value) => showFigure(value!)),
    ];
  };
  return table(
    rows,
    [
      { title: "Size", numeric: true, cell: ({ size }) => exactSize(size) },
      { title: "Count", numeric: true, cell: ({ count }) => count },
      { title: "Type", cell: ({ type }) => type },
      { title: "Operator", cell: ({ redop }) => redop !== "none" && redop },
      { title: "Root", numeric: true, cell: ({ root }) => root >= 0 && root },
      { title: "Transport", cell: ({ transport }) => transport },
      { title: "Algorithm", cell: ({ algorithm }) => algorithm },
      ...half("outOfPlace", ""),
      ...half("inPlace", "In place: "),
      { title: "Time against baseline", numeric: true, cell: (row) => slowdownCell(slowdowns.get(row)) },
    ],
    (row) => (hasWrongData(row) || isRegression(slowdowns.get(row)) ? "bad" : ""),
  );
}

function deviceTable({ devices }: LoadedRun): Markup {
  const isSplit = devices.some(({ group }) => group !== devices[0]!.group);
  return table(devices, [
    { title: "Rank", cell: ({ rank }) => rank },
    { title: "Group", cell: ({ group }) => isSplit && group },
    { title: "Host", cell: ({ host }) => host },
    { title: "Device", cell: ({ device }) => device >= 0 && device },
    { title: "PCI address", cell: ({ busId }) => busId },
    { title: "Model", cell: ({ model }) => model },
    { title: "Cores", cell: ({ cpus }) => cpus },
  ]);
}
