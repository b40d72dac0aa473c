// The verdicts together, for the terminal and for the page.
import { vendor } from "../../cuda/internal";
import { printable, showCount } from "../../topology/describe";
import { showGpus } from "../../topology/topology";
import { html, table } from "../report/html";
import { renderReport } from "../report/page";
import { hasWrongData } from "../results/loaded";
import type { Machine } from "./machine";
import { type PathVerdict, speedsOf } from "./verdict";

export interface Summary {
  readonly passed: boolean;
  readonly verdicts: readonly PathVerdict[];
  /** What a reader must know before believing the table. */
  readonly notes: readonly string[];
  readonly conclusion: string;
}

/** `sizes` says at which the speeds are compared. */
export function summarize(verdicts: readonly PathVerdict[], { gpus, noNccl }: Machine, sizes: string): Summary {
  const named = (outcome: PathVerdict["outcome"]): string[] =>
    verdicts.filter((each) => each.outcome === outcome).map(({ path }) => path.name);
  const [ok, skipped, failed] = [named("ok"), named("skipped"), named("FAILED")];
  const counts = `${ok.length} ok, ${skipped.length} skipped, ${failed.length} failed`;
  const passed = failed.length === 0 && ok.length > 0;
  const reason = failed.length > 0 ? failed.join(", ") : "nothing ran";
  return {
    passed,
    verdicts,
    notes: [
      "group/ is one process for all the ranks, and ranks/ is a process for each.",
      verdicts.some((each) => speedsOf(each, verdicts))
        ? `Speeds are multiples of ${vendor.collectives}'s in this check, as geometric means over patterns and types, at ${sizes}.`
        : `There is no comparison with ${vendor.collectives}. ${noNccl ?? "No path passed together with its baseline."}`,
      ...(gpus.length > 1 ? [] : [`All ranks shared GPU ${gpus[0]}, so nothing crossed a link between GPUs.`]),
    ],
    conclusion: `${passed ? "Passed" : `FAILED (${reason})`}: ${showCount(verdicts.length, "path")} on ${showGpus(gpus)}, ${counts}.`,
  };
}

const showSpeed = (verdict: PathVerdict, all: readonly PathVerdict[], at: 0 | 1): string => {
  const ratio = speedsOf(verdict, all)?.[at];
  return ratio === undefined ? "" : `${Number(ratio.toPrecision(3))}×`;
};

export function describeSummary({ verdicts, notes, conclusion }: Summary): string {
  const rows = [
    ["Path", "What", "Small", "Large", "Result"],
    ...verdicts.map((each) => [
      each.path.name,
      each.path.about,
      showSpeed(each, verdicts, 0),
      showSpeed(each, verdicts, 1),
      each.why ? `${each.outcome}: ${each.why}` : each.outcome,
    ]),
  ];
  const widths = rows[0]!.map((_, i) => Math.max(...rows.map((row) => row[i]!.length)));
  const lines = rows.map((row) => row.map((cell, i) => cell[i < 2 || i > 3 ? "padEnd" : "padStart"](widths[i]!)));
  return [...lines.map((cells) => cells.join("  ").trimEnd()), "", ...notes, conclusion].map(printable).join("\n");
}

/** Its charts have one element type, or they would have too many lines to read. Wrong rows of any type are kept. */
export function renderSummary({ passed, verdicts, notes, conclusion }: Summary): Promise<string> {
  const runs = verdicts
    .flatMap((each) => each.runs)
    .map((run) => ({ ...run, rows: run.rows.filter((row) => row.type === "float" || hasWrongData(row)) }));
  const paths = table(
    verdicts,
    [
      { title: "Path", cell: ({ path }) => path.name },
      { title: "What", cell: ({ path }) => path.about },
      { title: `Small, against ${vendor.collectives}`, numeric: true, cell: (each) => showSpeed(each, verdicts, 0) },
      { title: `Large, against ${vendor.collectives}`, numeric: true, cell: (each) => showSpeed(each, verdicts, 1) },
      { title: "Result", cell: ({ outcome }) => outcome },
      { title: "Why", cell: ({ why }) => why },
    ],
    ({ outcome }) => (outcome === "FAILED" ? "bad" : ""),
  );
  const lead = html`<section id="check" class="${passed ? "passed" : "failed"}"><h2>${conclusion}</h2>
<ul>${notes.map((note) => html`<li>${note}</li>`)}</ul>${paths}
<p class="aside">Below are the float rows, and any wrong ones. The results files have every type.</p></section>\n`;
  return renderReport(runs, { lead });
}
