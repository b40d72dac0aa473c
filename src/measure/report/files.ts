// A report's pictures, each to stand alone.
import { checkOptionNames } from "../../core/arguments";
import type { LoadedRun } from "../results/loaded";
import { findBounds } from "./bound";
import { drawCurves, MEASURES, type Measure } from "./curves";
import { drawHeatMap } from "./heat-map";
import { drawMachines } from "./machines";
import type { ReportOptions } from "./page";
import { chartsOf, marksOf, shortNames } from "./series";

/** One chart as the text of an SVG file, with its own title and legend. */
export interface Picture {
  /** A name for its file, such as "all_reduce-bandwidth.svg". It has no folder, and no other picture has it. */
  readonly name: string;
  readonly svg: string;
}

/** The charts, heat maps and topologies of a report, each to stand alone. It writes no file. */
export async function drawCharts(runs: readonly LoadedRun[], options: ReportOptions = {}): Promise<Picture[]> {
  checkOptionNames(options, ["comparison"]);
  const { comparison } = options;
  const pictures = new Map<string, string>();
  const add = (title: string, svg: string | undefined): void => {
    // A pattern's name comes from a file, and must not lead out of the folder.
    const stem = title.toLowerCase().replace(/\W+/g, "-").replace(/^-/, "").slice(-100);
    let name = `${stem}.svg`;
    for (let copy = 2; pictures.has(name); copy++) name = `${stem}-${copy}.svg`;
    if (svg !== undefined) pictures.set(name, svg);
  };
  const charts = chartsOf(runs);
  const bounds = await findBounds(charts);
  const names = shortNames(runs);
  for (const measure of Object.keys(MEASURES) as Measure[]) {
    for (const chart of charts)
      add(`${chart.title}-${measure}`, await drawCurves(chart, measure, { bounds, comparison, alone: true }));
    for (const run of runs) {
      const subtitle = `${[names.get(run), ...marksOf(run)].join(", ")}. Slow pairs are marked in amber, and failed ones in red.`;
      if (run.matrix?.pairs.length) add(`pairs-${measure}`, await drawHeatMap(run.matrix, measure, subtitle));
    }
  }
  for (const { svg } of await drawMachines(runs)) add("topology", svg);
  return [...pictures].map(([name, svg]) => ({ name, svg }));
}
