// Runs and comparisons in words, for a terminal and for the page.
import { formatBytes } from "../../core/size";
import { printable, showCount, showFigure } from "../../topology/describe";
import type { MatrixRecord } from "../results/format";
import { hostsOf, type LoadedRun } from "../results/loaded";
import { type Comparison, isRegression } from "./compare";
import { largest, mainTiming, marksOf } from "./series";

const MAX_LISTED = 20;
const DOUBTS = {
  placement:
    "For some, a barrier's time differs from the baseline's too, as when ranks move to other cores. Run it again to tell.",
  "single jobs": "Each side is one job, and equal jobs can differ by this much. bunccl sweep repeats them.",
} as const;

export const showSlowdown = (percent: number): string => `${percent > 0 ? "+" : ""}${Number(percent.toFixed(1))}%`;

export function showRanksOf(run: LoadedRun): string {
  const machines = hostsOf(run).length;
  const ranks = run.ranks ? `${showCount(run.ranks, "rank")}${run.memory === "host" ? " on the host" : ""}` : "";
  return machines > 1 ? `${ranks}${ranks && ", "}${machines} machines${run.trimmed ? " or more" : ""}` : ranks;
}

export function summarizeMatrix({ pairs }: MatrixRecord): string {
  const failed = pairs.filter(({ bandwidth }) => bandwidth === null).length;
  return `${showCount(pairs.length, "pair")}, ${pairs.filter(({ slow }) => slow).length} slow, ${failed} failed`;
}

export function describeRun(run: LoadedRun): string {
  const peak = largest(run.rows.map((row) => mainTiming(row)?.busbw));
  const sizes = run.rows.length > 0 ? ` up to ${formatBytes(largest(run.rows.map(({ size }) => size)))}` : "";
  const jobs = run.rows[0]?.outOfPlace?.jobs?.length;
  const facts = [
    run.pattern,
    showRanksOf(run),
    run.pattern && `${showCount(run.rows.length, "row")}${sizes}`,
    jobs && `the median of ${jobs} jobs`,
    peak > 0 && `peak busbw ${showFigure(peak)} GB/s`,
    run.matrix && summarizeMatrix(run.matrix),
  ];
  const marks = marksOf(run).map((mark) => ` [${mark}]`);
  return printable(`${run.name}: ${facts.filter(Boolean).join(", ")}${marks.join("")}`);
}

export function verdictOf({ baseline, changes, regressions, failures, threshold, unmatched }: Comparison): string {
  const slower = regressions.length > 0 ? showCount(regressions.length, "regression") : "No regression";
  const moved = changes.filter((change) => change.doubt === "placement" && !isRegression(change));
  const unsure = changes.filter(
    (change) => change.slowdown > threshold && change.doubt !== "placement" && !isRegression(change),
  ).length;
  return [
    `${slower} beyond ${threshold}% in ${showCount(changes.length, "figure")} compared`,
    failures.length > 0 ? `, and ${showCount(failures.length, "failure")}.` : ".",
    unsure > 0 ? ` The measured noise explains ${unsure} more above ${threshold}%.` : "",
    moved.length > 0
      ? ` For ${moved.length}, a barrier's time shows that the ranks' cores were placed otherwise than in the baseline, so only a large change would show.`
      : "",
    unmatched.runs > 0 ? ` The baseline lacks ${unmatched.runs} of the runs' figures.` : "",
    unmatched.baseline > 0 ? ` The runs lack ${unmatched.baseline} of the baseline's figures.` : "",
    baseline.some(({ wrongData }) => wrongData) ? " The baseline itself got wrong data." : "",
  ].join("");
}

/** The verdict, and the worst of what lies behind it. */
export function describeComparison(comparison: Comparison): string {
  const lines = [
    ...comparison.failures.map(({ run, reason }) => `  ${"FAILED".padStart(8)}  ${run.name}: ${reason}`),
    ...comparison.regressions.map(
      ({ run, what, before, after, unit, slowdown }) =>
        `  ${showSlowdown(slowdown).padStart(8)}  ${run.name}: ${what}: ${showFigure(before)} → ${showFigure(after)} ${unit}`,
    ),
  ];
  const rest = lines.length > MAX_LISTED ? [`  and ${lines.length - MAX_LISTED} more`] : [];
  const advice = new Set(comparison.regressions.flatMap(({ doubt }) => (doubt ? DOUBTS[doubt] : [])));
  return [verdictOf(comparison), ...lines.slice(0, MAX_LISTED), ...rest, ...advice].map(printable).join("\n");
}
