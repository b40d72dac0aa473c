// Pictures of a machine, as SVG.
import { describeNodes, isOnHost, kindName, printable, showFigure } from "./describe";
import { type GraphLayout, layOutFast, layOutSlow, originalId, type Point } from "./layout";
import { gpuNumber, type Link, type Topology, type TopologyNode } from "./topology";

export interface Panel {
  readonly title: string;
  readonly layout: GraphLayout;
  readonly body: string;
}

export const NODE_RADIUS = 15;
const INK = "#1f2937";
export const COLORS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#db2777", "#a16207"];
export const FAINT = "#d9dde3";
export const GPU_FILL = "#bfdbfe";
const FILLS = { gpu: GPU_FILL, switch: "#e5e7eb", cpu: "#fde68a", nic: "#bbf7d0" };

export const round = (value: number): number => Math.round(value * 10) / 10;

const asText = (words: string): string => Bun.escapeHTML(printable(words));

function text({ x, y }: Point, words: string, attributes = ""): string {
  return `<text x="${round(x)}" y="${round(y)}" ${attributes}>${asText(words)}</text>`;
}

export function line(a: Point, b: Point, attributes: string): string {
  return `<line x1="${round(a.x)}" y1="${round(a.y)}" x2="${round(b.x)}" y2="${round(b.y)}" ${attributes}/>`;
}

/** Wider for a faster link. Faint ones go underneath. */
export function drawLinks({ links, at }: GraphLayout, colorOf: (link: Link) => string): string {
  const fastest = Math.max(...links.map(({ bandwidth }) => bandwidth));
  const strokeOf = (link: Link): string =>
    `stroke="${colorOf(link)}" stroke-width="${round(Math.max(1, (4 * link.bandwidth) / fastest))}"`;
  return links
    .toSorted((a, b) => Number(colorOf(b) === FAINT) - Number(colorOf(a) === FAINT))
    .map((link) => line(at.get(link.a)!, at.get(link.b)!, strokeOf(link)))
    .join("\n");
}

export function drawNodes(
  { nodes, at }: GraphLayout,
  styleOf: (node: TopologyNode) => string = ({ kind }) => `fill="${FILLS[kind]}"`,
): string {
  return nodes
    .map((node) => {
      const { x, y } = at.get(node.id)!;
      const isGpu = node.kind === "gpu";
      const label = isGpu
        ? String(gpuNumber(node.id))
        : originalId(node.id)
            .replace(/^m\d+\./, "")
            .slice(0, 9);
      const shape = isGpu
        ? `<circle cx="${x}" cy="${y}" r="${NODE_RADIUS}" stroke="${INK}" ${styleOf(node)}/>`
        : `<rect x="${round(x - 25)}" y="${round(y - 10)}" width="50" height="20" rx="4" stroke="#6b7280" fill="${FILLS[node.kind]}"/>`;
      const tip = asText([originalId(node.id), node.name, node.busId].filter(Boolean).join(", "));
      return `<g><title>${tip}</title>${shape}${text({ x, y: y + 4 }, label, `text-anchor="middle" font-size="${isGpu ? 13 : 11}"`)}</g>`;
    })
    .join("\n");
}

/** Panels in rows, under a title and some lines of explanation. */
export function page(title: string, captions: readonly string[], panels: readonly Panel[]): string {
  const rowWidth = Math.max(1340, ...panels.map(({ layout }) => layout.width));
  let [x, y, bottom, right] = [0, 56 + 18 * captions.length, 0, 0];
  const placed = panels.map(({ title, layout, body }) => {
    const width = Math.max(layout.width, 7 * title.length + 16);
    if (x > 0 && x + width > rowWidth) [x, y] = [0, bottom + 16];
    const heading = text({ x: width / 2, y: 8 }, title, 'text-anchor="middle" font-weight="bold"');
    const group = `<g transform="translate(${round(x)} ${round(y)})">${heading}\n<g transform="translate(${round((width - layout.width) / 2)} 0)">${body}</g></g>`;
    x += width;
    [right, bottom] = [Math.max(right, x), Math.max(bottom, y + layout.height)];
    return group;
  });
  const width = Math.ceil(Math.max(right, 10 * title.length + 32, ...captions.map(({ length }) => 6.2 * length + 32)));
  const height = Math.ceil(bottom);
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="${INK}">`,
    `<title>${asText(title)}</title>`,
    '<rect width="100%" height="100%" fill="white"/>',
    text({ x: 16, y: 28 }, title, 'font-size="18" font-weight="bold"'),
    ...captions.map((caption, i) => text({ x: 16, y: 48 + 18 * i }, caption, 'fill="#4b5563"')),
    ...placed,
    "</svg>\n",
  ].join("\n");
}

export const kindsIn = ({ links }: GraphLayout): string =>
  [...new Set(links.map(({ kind }) => kindName(kind)))].join(", ");

/** The GPUs' own links in one panel, and PCIe and the network in another. */
export async function drawTopology(topology: Topology): Promise<string> {
  const layouts = [await layOutFast(topology), await layOutSlow(topology)];
  const labelOf = ({ kind, bandwidth }: Link): string => `${kindName(kind)}, ${showFigure(bandwidth)} GB/s`;
  const labels = [...new Set(topology.links.toSorted((a, b) => b.bandwidth - a.bandwidth).map(labelOf))];
  // Measured links all differ, and then width alone tells them apart.
  const colors = new Map(labels.length <= COLORS.length ? labels.map((label, i) => [label, COLORS[i]!]) : []);
  const shown = topology.links.length > 0 ? layouts.filter(({ links }) => links.length > 0) : layouts.slice(0, 1);
  const panels = shown.map((layout): Panel => {
    const own = new Set(layout.links.map(labelOf));
    const legend = [...colors]
      .filter(([label]) => own.has(label))
      .map(([label, color], i) => {
        const y = layout.height + 18 * i;
        return (
          line({ x: 24, y }, { x: 52, y }, `stroke="${color}" stroke-width="3"`) + text({ x: 60, y: y + 4 }, label)
        );
      });
    return {
      title: kindsIn(layout),
      layout: { ...layout, width: Math.max(220, layout.width), height: layout.height + 18 * legend.length },
      body: [drawLinks(layout, (link) => colors.get(labelOf(link)) ?? "#6b7280"), drawNodes(layout), ...legend].join(
        "\n",
      ),
    };
  });
  return page(
    describeNodes(topology),
    [
      `Circles are ${isOnHost(topology) ? "ranks" : "GPUs"}. Speeds are for each direction, and a faster link is wider.`,
    ],
    panels,
  );
}
