// Turns a chart's description into SVG. Vega is slow to load, so it waits for the first chart.
import type { TopLevelSpec } from "vega-lite";

export const RED = "#c81e1e";
export const AMBER = "#d97706";
export const GREY = "#4b5563";

/** Users' text goes in as a parameter and is looked up by number, so none of it is ever an expression or a key. */
export const labelsParameter = (labels: readonly string[]): { name: string; value: string[] } => ({
  name: "labels",
  value: [...labels],
});
export const LABEL_OF_VALUE = "labels[datum.value]";

export async function toSvg(chart: TopLevelSpec): Promise<string> {
  const [{ parse, View }, { compile }] = await Promise.all([import("vega"), import("vega-lite")]);
  const text = {
    labelColor: GREY,
    titleColor: GREY,
    labelFontSize: 11,
    titleFontSize: 12,
    titleFontWeight: 400,
  } as const;
  const { spec } = compile(chart, {
    config: {
      font: "Helvetica, Arial, sans-serif",
      view: { stroke: null },
      title: { anchor: "start", fontSize: 14, color: "#1f2937", subtitleColor: GREY, offset: 10 },
      axis: { ...text, gridColor: "#e8ebef", domainColor: "#9ca3af", tickColor: "#9ca3af" },
      legend: text,
    },
  });
  const view = new View(parse(spec), { renderer: "none" });
  try {
    return await view.toSVG();
  } finally {
    view.finalize();
  }
}
