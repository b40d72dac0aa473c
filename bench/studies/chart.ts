// Bandwidth against size, as SVG.
export interface Point {
  readonly pattern: string;
  readonly line: string;
  readonly bytes: number;
  /** In MB/s. */
  readonly rate: number;
}

export async function saveChart(path: string, title: string, points: readonly Point[]): Promise<void> {
  const [{ parse, View }, { compile }] = await Promise.all([import("vega"), import("vega-lite")]);
  const sizes = [...new Set(points.map(({ bytes }) => bytes))].filter((bytes) => Math.log2(bytes) % 2 === 0);
  const labelExpr = "datum.value < 1048576 ? datum.value / 1024 + ' KiB' : datum.value / 1048576 + ' MiB'";
  const { spec } = compile({
    title,
    data: { values: [...points] },
    width: 320,
    height: 220,
    mark: { type: "line", point: true },
    encoding: {
      column: { field: "pattern", title: null, sort: "descending" },
      x: {
        field: "bytes",
        type: "quantitative",
        title: null,
        scale: { type: "log", base: 2 },
        axis: { values: sizes, labelExpr },
      },
      y: { field: "rate", type: "quantitative", title: "MB/s" },
      color: { field: "line", title: null, sort: "descending" },
    },
  });
  await Bun.write(path, await new View(parse(spec), { renderer: "none" }).toSVG());
}
