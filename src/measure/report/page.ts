// The report as one HTML page, which fetches nothing and has no script.

import { version } from "../../../package.json";
import { checkOptionNames } from "../../core/arguments";
import { showCount } from "../../topology/describe";
import { hostsOf, type LoadedRun } from "../results/loaded";
import { findBounds } from "./bound";
import type { Comparison } from "./compare";
import { html, MAX_TABLE_ROWS, type Markup } from "./html";
import { drawMachines } from "./machines";
import { linker, runsSection, slowdownsOf } from "./runs";
import { baselineSection, cautions, chartBody, machineBody, matrixBody } from "./sections";
import { chartsOf, largest } from "./series";
import { styleSheet } from "./style";

/** For `renderReport` and `drawCharts`, which mark the regressions of a comparison. */
export interface ReportOptions {
  /** From `compareResults`, for the same runs. */
  readonly comparison?: Comparison | undefined;
  /** @internal A section that comes before all others. */
  readonly lead?: Markup;
}

/** How a report is told from other files, which must not be replaced. */
export const PAGE_BEGINS = /^<!doctype html>\s*<html lang="en">\s*<head>\s*<meta name="generator" content="bunccl /;

/** The text of one HTML page with every chart and table. The page has no script, and fetches nothing. */
export async function renderReport(runs: readonly LoadedRun[], options: ReportOptions = {}): Promise<string> {
  checkOptionNames(options, ["comparison", "lead"]);
  const { comparison, lead } = options;
  const link = linker(runs);
  const charts = chartsOf(runs);
  const context = { bounds: await findBounds(charts), comparison, slowdowns: slowdownsOf(comparison), link };
  const parts: { title: string; body: Markup }[] = [];
  for (const chart of charts) parts.push({ title: chart.title, body: await chartBody(chart, context) });
  const numbered = (title: string, i: number): string => (i > 0 ? `${title} ${i + 1}` : title);
  for (const [i, run] of runs.filter(({ matrix }) => matrix?.pairs.length).entries())
    parts.push({ title: numbered("Pairs", i), body: await matrixBody(run, run.matrix!, link) });
  for (const [i, machine] of (await drawMachines(runs)).entries())
    parts.push({ title: numbered("Topology", i), body: machineBody(machine, link) });
  const lines = Math.min(MAX_TABLE_ROWS, largest(charts.map(({ series }) => series.length)));
  return html`<!doctype html>
<html lang="en">
<head>
<meta name="generator" content="bunccl ${version}">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>bunccl report: ${summaryOf(runs)}</title>
<style>${styleSheet(lines)}</style>
</head>
<body>
<header>
<h1>bunccl report</h1>
<p class="aside">${summaryOf(runs)}</p>
<nav>${parts.map(({ title }, i) => html`<a href="#part${i + 1}">${title}</a>`)}<a href="#runs">Runs</a></nav>
</header>
<main>
${lead}${cautions(runs, link)}${comparison && baselineSection(comparison, link)}
${parts.map(({ title, body }, i) => html`<section id="part${i + 1}"><h2>${title}</h2>\n${body}</section>\n`)}
${runsSection(runs, context.slowdowns)}
</main>
</body>
</html>
`.source;
}

function summaryOf(runs: readonly LoadedRun[]): string {
  const some = (all: readonly string[]): string => {
    const names = [...new Set(all)].filter(Boolean);
    return `${names.slice(0, 3).join(", ")}${names.length > 3 ? ` and ${names.length - 3} more` : ""}`;
  };
  const hosts = some(runs.flatMap(hostsOf));
  const models = some(runs.flatMap(({ devices }) => devices.map(({ model }) => model)));
  return `${showCount(runs.length, "run")}${hosts && ` on ${hosts}`}${models && ` (${models})`}`;
}
