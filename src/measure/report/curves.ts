// Bandwidth and latency against size.
import { formatBytes } from "../../core/size";
import { showFigure } from "../../topology/describe";
import { COLORS } from "../../topology/picture";
import type { Bounds } from "./bound";
import type { Comparison } from "./compare";
import { type Chart, largest, marksOf, type Series } from "./series";
import { GREY, LABEL_OF_VALUE, labelsParameter, RED, toSvg } from "./vega";

export const MEASURES = {
  bandwidth: { field: "busbw", title: "Bus bandwidth", unit: "GB/s" },
  latency: { field: "time", title: "Latency", unit: "µs for one operation" },
} as const;
export type Measure = keyof typeof MEASURES;

const DASHES = [
  [1, 0],
  [7, 3],
  [2, 2],
  [9, 3, 2, 3],
  [12, 7],
];
/** More than a chart has pixels for. */
const MAX_POINTS = 600;

/** Colours repeat with another dash, so that forty lines all differ. */
export function strokeOf(line: number): { color: string; dash: number[] } {
  return { color: COLORS[line % COLORS.length]!, dash: DASHES[Math.floor(line / COLORS.length) % DASHES.length]! };
}

/** How a line is known to the page's style sheet, and to screen readers. */
export const lineName = (line: number): string => `Line ${line + 1}`;

interface CurveOptions {
  readonly bounds: Bounds;
  readonly comparison?: Comparison | undefined;
  /** A file has no page around it, so it gets the pattern's name, a legend and the runs' marks. */
  readonly alone?: boolean;
}

/** Undefined if no row has the figure. */
export async function drawCurves(
  chart: Chart,
  measure: Measure,
  { bounds, comparison, alone }: CurveOptions,
): Promise<string | undefined> {
  const { field, title, unit } = MEASURES[measure];
  const isLatency = measure === "latency";
  const slower = Map.groupBy(comparison?.regressions ?? [], ({ run }) => run);
  const values = chart.series.flatMap((series, line) => {
    const regressed = sizesIn(series, slower.get(series.run) ?? []);
    const look = { line, name: lineName(line), color: strokeOf(line).color };
    const step = Math.ceil(series.points.length / MAX_POINTS);
    return series.points
      .filter((_, i) => i % step === 0 || i === series.points.length - 1)
      .map(({ size, [field]: value }) => ({ ...look, size, value, regressed: regressed.has(size) }))
      .filter(({ value }) => value !== undefined && (value > 0 || !isLatency));
  });
  if (values.length === 0) return undefined;
  const limits = isLatency ? [] : limitsOf(chart, bounds);
  const lines = [...chart.series.keys()];
  const labels = chart.series.map(({ label, run }) => [label, ...marksOf(run).map((mark) => `[${mark}]`)].join(" "));
  const legend = alone
    ? { title: null, labelExpr: LABEL_OF_VALUE, labelLimit: 600, symbolLimit: 0, symbolType: "stroke", symbolSize: 500 }
    : null;
  const { domain, ticks } = sizeAxis(values.map(({ size }) => size));
  const x = {
    field: "size",
    type: "quantitative",
    title: "Size",
    scale: { type: "log", base: 2, domain, nice: false },
    axis: { values: ticks, labelExpr: "sizes[indexof(ticks, datum.value)]", labelFlush: false },
  } as const;
  const y = {
    field: "value",
    type: "quantitative",
    title: unit,
    scale: isLatency ? { type: "log" as const, nice: false, padding: 12 } : { zero: true },
    axis: { format: ",~r", tickCount: 6, ...(isLatency && timeTicks(values.map(({ value }) => value!))) },
  } as const;
  const color = {
    field: "line",
    type: "nominal",
    scale: { domain: lines, range: lines.map((line) => strokeOf(line).color) },
    legend,
  } as const;
  const strokeDash = { ...color, scale: { domain: lines, range: lines.map((line) => strokeOf(line).dash) } };
  const description = { field: "name" };
  const isSparse = values.length <= 200;
  const counts = Map.groupBy(values, ({ line }) => line);
  return await toSvg({
    title: alone ? `${chart.title}: ${title.toLowerCase()}` : title,
    width: alone ? 500 : 570,
    height: 290,
    // On the page the two charts are equally wide, whatever their labels take.
    autosize: alone ? "pad" : { type: "fit-x", contains: "padding" },
    params: [
      labelsParameter(labels),
      { name: "ticks", value: ticks },
      { name: "sizes", value: ticks.map(formatBytes) },
    ],
    layer: [
      {
        data: { values },
        mark: { type: "line", strokeWidth: lines.length > 8 ? 1.4 : 2 },
        encoding: { x, y, color, strokeDash, description },
      },
      {
        data: { values: values.filter(({ line }) => isSparse || counts.get(line)!.length === 1) },
        mark: { type: "circle", size: 26, opacity: 1 },
        encoding: { x, y, fill: { field: "color", type: "nominal", scale: null }, description },
      },
      {
        data: { values: values.filter(({ regressed }) => regressed) },
        mark: { type: "point", size: 130, stroke: RED, strokeWidth: 1.5, opacity: 1 },
        encoding: { x, y, description },
      },
      {
        data: { values: limits },
        mark: { type: "rule", color: GREY, strokeDash: [4, 4], aria: false },
        encoding: { y },
      },
      {
        // Many labels would cover each other, and the table has them all.
        data: { values: limits.length <= 3 ? limits : [] },
        mark: { type: "text", color: GREY, align: "left", x: 6, dy: -7, limit: 640, aria: false },
        encoding: { y, text: { field: "text" } },
      },
    ],
  });
}

/** A bound that is not every line's says whose it is. */
function limitsOf({ series }: Chart, { known }: Bounds): { value: number; text: string }[] {
  return [...Map.groupBy(series, (line) => known.get(line))].flatMap(([value, lines]) => {
    const rest = lines.length > 1 ? ` and ${lines.length - 1} more` : "";
    const whose = lines.length < series.length ? `, for ${lines[0]!.label}${rest}` : "";
    return value === undefined ? [] : [{ value, text: `bound, ${showFigure(value)} GB/s${whose}` }];
  });
}

function sizesIn({ first }: Series, changes: Comparison["regressions"]): Set<number> {
  const rows = changes.flatMap(({ rows }) => rows);
  const traits = ["transport", "type", "redop", "root"] as const;
  return new Set(rows.filter((row) => traits.every((trait) => row[trait] === first[trait])).map(({ size }) => size));
}

/** Left to itself, a logarithmic axis draws nine lines for each power of ten. */
function timeTicks(times: readonly number[]): { values?: number[] } {
  const [least, most] = [Math.log10(times.reduce((a, b) => Math.min(a, b))), Math.log10(largest(times))];
  const decades = Array.from({ length: Math.ceil(most - least) + 1 }, (_, i) => 10 ** (Math.floor(least) + i));
  const multiples = most - least > 3 ? [1] : [1, 2, 5];
  return most - least < 1 ? {} : { values: decades.flatMap((decade) => multiples.map((n) => n * decade)) };
}

/** Powers of two around the sizes, with ticks that fall on whole units. */
function sizeAxis(sizes: readonly number[]): { domain: number[]; ticks: number[] } {
  const [least, most] = [Math.log2(sizes.reduce((a, b) => Math.min(a, b))), Math.log2(largest(sizes))];
  const margin = least === most ? 1 : 0;
  const [from, to] = [Math.max(0, Math.floor(least) - margin), Math.ceil(most) + margin];
  const step = [1, 2, 5].find((step) => (to - from) / step <= 8) ?? 10;
  const powers = Array.from({ length: to - from + 1 }, (_, i) => from + i).filter((power) => power % step === 0);
  return { domain: [2 ** from, 2 ** to], ticks: powers.map((power) => 2 ** power) };
}
