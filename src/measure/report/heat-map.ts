// The figures of every pair, as a grid.
import { printable } from "../../topology/describe";
import type { MatrixRecord, PairRecord } from "../results/format";
import type { Measure } from "./curves";
import { largest } from "./series";
import { AMBER, LABEL_OF_VALUE, labelsParameter, RED, toSvg } from "./vega";

/** More would make cells too small to see. */
export const MAX_MAPPED = 64;

export const isFaulty = ({ slow, bandwidth }: PairRecord): boolean => slow || bandwidth === null;

/** Of too many, those that have faulty pairs come first. */
function positionsShown({ labels, pairs }: MatrixRecord): number[] {
  const faulty = pairs.filter(isFaulty).flatMap(({ from, to }) => [from, to]);
  return [...new Set([...faulty, ...labels.keys()])].slice(0, MAX_MAPPED).sort((a, b) => a - b);
}

export async function drawHeatMap(matrix: MatrixRecord, measure: Measure, subtitle?: string): Promise<string> {
  const domain = positionsShown(matrix);
  const shown = new Set(domain);
  const pairs = matrix.pairs.filter(({ from, to }) => shown.has(from) && shown.has(to));
  const top = largest(pairs.map((pair) => pair[measure])) || 1;
  const cells = pairs.map(({ from, to, slow, bandwidth, [measure]: value }) => ({
    from,
    to,
    value,
    state: bandwidth === null ? "failed" : slow ? "slow" : "fine",
    text: value === null ? (bandwidth === null ? "✕" : "") : String(Number(value.toPrecision(3))),
    ink: bandwidth === null ? RED : (value ?? 0) > 0.6 * top ? "white" : "#1f2937",
  }));
  const step = Math.min(64, Math.floor(448 / Math.max(1, domain.length)));
  const axis = { labelExpr: LABEL_OF_VALUE, labelLimit: 120, labelOverlap: true, domain: false, ticks: false } as const;
  const scale = { domain, paddingInner: 0.06 };
  const unit = measure === "bandwidth" ? "GB/s" : "µs";
  const where = (test: (cell: (typeof cells)[number]) => boolean): { values: object[] } => ({
    values: cells.filter(test),
  });
  const strokeWidth = step > 20 ? 3 : 1.5;
  // A cell that has room for its figure is only outlined.
  const marked = (state: string, stroke: string, behindText: string) => ({
    data: where((cell) => cell.state === state),
    mark: {
      type: "rect" as const,
      fill: step >= 28 ? behindText : stroke,
      stroke,
      strokeWidth,
      description: `${state} pair`,
    },
  });
  return await toSvg({
    title: { text: `${measure === "bandwidth" ? "Bandwidth" : "Latency"} of each pair`, subtitle },
    width: step * domain.length,
    height: step * domain.length,
    params: [labelsParameter(matrix.labels.map(printable))],
    encoding: {
      x: { field: "to", type: "ordinal", title: "To", scale, axis: { ...axis, labelAngle: step >= 50 ? 0 : -90 } },
      y: { field: "from", type: "ordinal", title: "From", scale, axis },
    },
    layer: [
      {
        data: where(({ value }) => value !== null),
        mark: { type: "rect", aria: false },
        encoding: {
          fill: {
            field: "value",
            type: "quantitative",
            title: unit,
            scale: { scheme: measure === "bandwidth" ? "blues" : "purples", domain: [0, top] },
            legend: { gradientThickness: 10 },
          },
        },
      },
      marked("slow", AMBER, "transparent"),
      marked("failed", RED, "#fee2e2"),
      {
        data: where(() => step >= 28),
        mark: { type: "text", fontSize: step >= 50 ? 12 : 9, aria: false },
        encoding: { text: { field: "text" }, color: { field: "ink", type: "nominal", scale: null } },
      },
    ],
  });
}
