// The parts of the page that show what was measured.
import { describeNodes, showCount, showFigure } from "../../topology/describe";
import type { MatrixRecord } from "../results/format";
import type { LoadedRow, LoadedRun } from "../results/loaded";
import type { Bounds } from "./bound";
import { type Change, type Comparison, exactSize } from "./compare";
import { drawCurves, strokeOf } from "./curves";
import { showRanksOf, showSlowdown, summarizeMatrix, verdictOf } from "./describe";
import { drawHeatMap, isFaulty, MAX_MAPPED } from "./heat-map";
import { type Content, figures, html, type Markup, table } from "./html";
import { type DrawnMachine, MAX_DRAWN_GPUS } from "./machines";
import { badge, type Linker, showValue, slowdownCell, worstFirst } from "./runs";
import { type Chart, marksOf, type Series, type SeriesPoint, traitsOf } from "./series";

const MEANINGS = new Map([
  ["wrong data", "Results did not verify, so the times are not to be trusted."],
  ["interrupted", "It did not finish, or its file is cut off. These are the rows that it had."],
  ["stopped early", "Its largest sizes did not fit in memory, and were not run."],
  ["shared GPU", "Ranks shared a GPU, so the figures do not measure an interconnect."],
  ["scale model", "The links were slowed in software, so the figures are not those of real hardware."],
]);

function someOf(runs: readonly LoadedRun[], link: Linker): Content {
  const rest = runs.length > 4 && ` and ${runs.length - 4} more`;
  return [runs.slice(0, 4).map((run, i) => [i > 0 && ", ", link(run)]), rest];
}

/** What a reader must know before believing a chart. Nothing if all is well. */
export function cautions(runs: readonly LoadedRun[], link: Linker): Content {
  const marks = [...MEANINGS].flatMap(([mark, meaning]) => {
    const marked = runs.filter((run) => marksOf(run).includes(mark));
    return marked.length > 0 ? [html`<li>${badge(mark)} ${someOf(marked, link)}: ${meaning}</li>`] : [];
  });
  const noted = Map.groupBy(
    runs.flatMap((run) => run.notes.map((note) => ({ run, note }))),
    ({ note }) => note,
  );
  const notes = [...noted].map(([note, entries]) => {
    const runs = entries.map(({ run }) => run);
    return html`<li>${someOf(runs, link)}: ${note}</li>`;
  });
  return marks.length + notes.length > 0 && html`<section id="cautions"><ul>${marks}${notes}</ul></section>\n`;
}

export function baselineSection(comparison: Comparison, link: Linker): Markup {
  const { baseline, regressions, failures, passed } = comparison;
  const failed = failures.map(({ run, reason }) => html`<li>${badge("failed")} ${link(run)}: ${reason}</li>`);
  const listed = table(regressions, [
    { title: "Run", cell: ({ run }) => link(run) },
    { title: "What", cell: ({ what }) => what },
    { title: "Baseline", numeric: true, cell: ({ before, unit }) => `${showValue(before)} ${unit}` },
    { title: "Now", numeric: true, cell: ({ after, unit }) => `${showValue(after)} ${unit}` },
    { title: "Time against baseline", numeric: true, cell: slowdownCell },
    { title: "Allowed", numeric: true, cell: ({ limit }) => showSlowdown(limit) },
  ]);
  return html`<section id="baseline" class="${passed ? "passed" : "failed"}">
<h2>${passed ? "Passed" : "Failed"} against the baseline</h2>
<p>${verdictOf(comparison)}</p>
<p class="aside">The baseline is ${someOf(baseline, (run) => html`${run.name}${marksOf(run).map(badge)}`)}.${regressions.length > 0 && " The charts ring each regression in red."}</p>
<ul>${failed}</ul>${listed}</section>\n`;
}

interface ChartContext {
  readonly bounds: Bounds;
  readonly comparison: Comparison | undefined;
  readonly slowdowns: ReadonlyMap<LoadedRow, Change>;
  readonly link: Linker;
}

/** The table under the charts is their legend, with the fastest line first. */
export async function chartBody(chart: Chart, context: ChartContext): Promise<Markup> {
  const { bounds, slowdowns, link } = context;
  const svgs = [await drawCurves(chart, "bandwidth", context), await drawCurves(chart, "latency", context)];
  const lines = chart.series
    .map((series, line) => ({ series, line, peak: peakOf(series), bound: bounds.known.get(series) }))
    .sort((a, b) => (b.peak.busbw ?? 0) - (a.peak.busbw ?? 0));
  const worstOf = ({ run, first }: Series): Change | undefined =>
    run.rows
      .flatMap((row) => (slowdowns.has(row) && `${traitsOf(row)}` === `${traitsOf(first)}` ? slowdowns.get(row)! : []))
      .sort(worstFirst)[0];
  const legend = table(
    lines,
    [
      {
        title: "Line",
        cell: ({ series: { run, label }, line }) => [keyOf(line), link(run, label), marksOf(run).map(badge)],
      },
      { title: "Ranks", cell: ({ series }) => showRanksOf(series.run) },
      { title: "Transport", cell: ({ series }) => series.first.transport },
      { title: "Peak, GB/s", numeric: true, cell: ({ peak }) => showValue(peak.busbw) },
      { title: "At", numeric: true, cell: ({ peak }) => exactSize(peak.size) },
      { title: "Bound, GB/s", numeric: true, cell: ({ bound }) => showValue(bound) },
      {
        title: "Of the bound",
        numeric: true,
        cell: ({ peak, bound }) => bound && `${((100 * (peak.busbw ?? 0)) / bound).toFixed(0)}%`,
      },
      { title: "Latency, µs", numeric: true, cell: ({ series }) => showValue(series.points[0]!.time) },
      { title: "At", numeric: true, cell: ({ series: { points } }) => points[0]!.time && exactSize(points[0]!.size) },
      {
        title: "Worst against baseline",
        numeric: true,
        cell: ({ series }) => slowdownCell(worstOf(series)),
      },
    ],
    ({ line }) => `line${line}`,
  );
  const remarks = [
    "Out of place, where a run has both.",
    lines.length > 1 && "Point at a row to pick out its line.",
    lines.some(({ bound }) => bound) && "The bound is the most that trees can carry over the topology's links.",
    lines.some(({ series }) => series.points.every(({ time }) => !time)) &&
      "A run under -C records only the host's time, and has no latency.",
    ...new Set(chart.series.map((series) => bounds.notes.has(series) && `No bound: ${bounds.notes.get(series)}`)),
  ];
  // Among many lines the lowest is the one that is looked for, and it is out of sight at the table's end.
  const { series, line, peak } = lines.at(-1)!;
  const lowest =
    lines.length > 10 &&
    html`<p class="line${line}">Of ${lines.length} lines, the lowest peak is ${showValue(peak.busbw)} GB/s: ${keyOf(line)}${link(series.run, series.label)}</p>`;
  return html`<p class="aside">${remarks.filter(Boolean).join(" ")}</p>${figures(svgs)}${lowest}${legend}`;
}

const peakOf = ({ points }: Series): SeriesPoint => points.reduce((a, b) => ((b.busbw ?? 0) > (a.busbw ?? 0) ? b : a));

function keyOf(line: number): Markup {
  const { color, dash } = strokeOf(line);
  return html`<svg class="key" width="34" height="8" aria-hidden="true"><path d="M0 4H34" stroke="${color}" stroke-width="2.5" stroke-dasharray="${dash.join()}"/></svg>`;
}

export async function matrixBody(run: LoadedRun, matrix: MatrixRecord, link: Linker): Promise<Markup> {
  const { labels, pairs } = matrix;
  const svgs = [await drawHeatMap(matrix, "bandwidth"), await drawHeatMap(matrix, "latency")];
  const faulty = table(pairs.filter(isFaulty), [
    { title: "Pair", cell: ({ from, to }) => `${labels[from]} → ${labels[to]}` },
    { title: "Finding", cell: ({ bandwidth }) => badge(bandwidth === null ? "failed" : "slow") },
    { title: "Link", cell: ({ kind }) => kind },
    { title: "GB/s", numeric: true, cell: ({ bandwidth }) => bandwidth !== null && showFigure(bandwidth) },
    { title: "µs", numeric: true, cell: ({ latency }) => latency !== null && showFigure(latency) },
    { title: "Cause", cell: ({ error }) => error },
  ]);
  const remarks = [
    pairs.some(isFaulty) && " Pairs that are slow for their kind of link are marked in amber, and failed ones in red.",
    labels.length > MAX_MAPPED &&
      ` The maps have ${MAX_MAPPED} of the ${labels.length}, starting with those of faulty pairs.`,
  ];
  return html`<p class="aside">${link(run)}${marksOf(run).map(badge)}: ${summarizeMatrix(matrix)}.${remarks}</p>${figures(svgs)}${faulty}`;
}

export function machineBody({ runs, svg }: DrawnMachine, link: Linker): Markup {
  const tooLarge = `${describeNodes(runs[0]!.topology!)}. A report draws ${showCount(MAX_DRAWN_GPUS, "GPU")} at most: use bunccl topo --svg.`;
  return html`<p class="aside">Of ${someOf(runs, link)}.</p>${svg ? figures([svg]) : html`<p>${tooLarge}</p>`}`;
}
