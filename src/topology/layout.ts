// Where a picture's nodes stand. Graphviz only places them, and never sees a user's text.
import { usageError } from "../core/error";
import { linksByNode } from "./describe";
import { gpuNumber, isFast, type Link, type Topology, type TopologyNode } from "./topology";

export interface Point {
  readonly x: number;
  readonly y: number;
}

export interface GraphLayout {
  readonly nodes: readonly TopologyNode[];
  readonly links: readonly Link[];
  readonly at: ReadonlyMap<string, Point>;
  readonly width: number;
  readonly height: number;
}

type Graph = Pick<GraphLayout, "nodes" | "links">;

const MAX_DRAWN_NODES = 2500;
const MAX_DRAWN_LINKS = 4000;
const MAX_ON_CIRCLE = 16;
const MARGIN = 40;

/** All the GPUs, with their NVLinks or xGMI links. A machine's GPUs stand on a circle around its switch. */
export async function layOutFast(topology: Topology): Promise<GraphLayout> {
  const graph = subgraph(topology, topology.links.filter(isFast));
  const parts = componentsOf(graph);
  // GPUs that only PCIe joins still belong together.
  const small = parts.filter(({ nodes }) => nodes.length <= 2);
  const loose = Map.groupBy(
    small.flatMap(({ nodes }) => nodes),
    ({ machine }) => machine,
  );
  const groups = [
    ...parts.filter((part) => !small.includes(part)),
    ...Array.from(loose.values(), (nodes) => ({ nodes, links: [] })),
  ];
  const placed = await Promise.all(
    groups.map((group) => {
      const gpus = group.nodes.filter(({ kind }) => kind === "gpu").sort((a, b) => gpuNumber(a.id) - gpuNumber(b.id));
      const isRound =
        group.nodes.length - gpus.length <= 1 && (gpus.length <= MAX_ON_CIRCLE || group.links.length <= gpus.length);
      if (!isRound) return placeByGraphviz(group, "neato");
      return new Map(group.nodes.map((node) => [node.id, onCircle(gpus.indexOf(node), gpus.length)]));
    }),
  );
  return arrange(graph, placed, Math.ceil(Math.sqrt(placed.length)));
}

/** PCIe and the network, as a tree for each machine. Each machine gets its own copy of a node that they all share. */
export async function layOutSlow(topology: Topology): Promise<GraphLayout> {
  const byId = new Map(topology.nodes.map((node) => [node.id, node]));
  const near = (id: string, other: string): string => {
    const [node, { machine }] = [byId.get(id)!, byId.get(other)!];
    if (node.machine !== undefined || machine === undefined || node.kind === "gpu") return id;
    return byId.getOrInsert(`${id}\0${machine}`, { ...node, id: `${id}\0${machine}`, machine }).id;
  };
  const links = topology.links
    .filter((link) => !isFast(link))
    .map((link) => ({ ...link, a: near(link.a, link.b), b: near(link.b, link.a) }));
  const graph = subgraph({ nodes: [...byId.values()] }, links);
  const placed = await Promise.all(
    componentsOf(graph).map((part) => placeByGraphviz(part, part.links.length <= 300 ? "dot" : "neato")),
  );
  return arrange(graph, placed, Math.ceil(Math.sqrt(placed.length) / 2));
}

/** The id in the topology of a node in a layout. */
export const originalId = (id: string): string => id.split("\0", 1)[0]!;

function subgraph(topology: Pick<Topology, "nodes">, links: readonly Link[]): Graph {
  const linked = new Set(links.flatMap(({ a, b }) => [a, b]));
  const nodes = topology.nodes.filter(({ id, kind }) => kind === "gpu" || linked.has(id));
  if (nodes.length <= MAX_DRAWN_NODES && links.length <= MAX_DRAWN_LINKS) return { nodes, links };
  throw usageError(
    `A picture may have ${MAX_DRAWN_NODES} nodes and ${MAX_DRAWN_LINKS} links, but this needs ${nodes.length} and ${links.length}. Draw fewer machines.`,
  );
}

/** Each node's distance from the nearest of `starts`. */
function distancesFrom(starts: readonly string[], around: ReadonlyMap<string, readonly Link[]>): Map<string, number> {
  const distances = new Map(starts.map((id) => [id, 0]));
  for (const [id, distance] of distances)
    for (const { b } of around.get(id) ?? []) distances.getOrInsert(b, distance + 1);
  return distances;
}

function componentsOf({ nodes, links }: Graph): Graph[] {
  const around = linksByNode(links);
  const firsts = new Map<string, string>();
  for (const { id } of nodes)
    if (!firsts.has(id)) for (const other of distancesFrom([id], around).keys()) firsts.set(other, id);
  const inside = Map.groupBy(links, ({ a }) => firsts.get(a));
  return Array.from(
    Map.groupBy(nodes, ({ id }) => firsts.get(id)),
    ([first, nodes]) => ({ nodes, links: inside.get(first) ?? [] }),
  );
}

function onCircle(position: number, count: number): Point {
  const radius = position < 0 ? 0 : Math.max(90, 17 * count);
  const angle = (2 * Math.PI * (position + 0.5)) / count;
  return { x: -radius * Math.sin(angle), y: -radius * Math.cos(angle) };
}

async function placeByGraphviz({ nodes, links }: Graph, engine: "dot" | "neato"): Promise<Map<string, Point>> {
  const { Graphviz } = await import("@hpcc-js/wasm-graphviz");
  const index = new Map(nodes.map(({ id }, i) => [id, i]));
  const isHub = ({ id, kind }: TopologyNode): boolean =>
    kind === "switch" && links.some((link) => link.kind === "smp" && link.b === id);
  const tops = [nodes.filter(isHub), nodes.filter(({ kind }) => kind === "cpu"), nodes.slice(-1)].find(
    ({ length }) => length > 0,
  )!;
  const levels = distancesFrom(
    tops.map(({ id }) => id),
    linksByNode(links),
  );
  const downwards = ({ a, b }: Link): number[] =>
    [a, b].sort((p, q) => levels.get(p)! - levels.get(q)! || index.get(p)! - index.get(q)!).map((id) => index.get(id)!);
  const statements = [
    'graph [ranksep=0.5 nodesep=0.08 overlap=prism sep="+10"] node [label="" shape=box height=0.42 fixedsize=true]',
    ...nodes.map(({ kind }, i) => `${i} [width=${kind === "gpu" ? 0.45 : 0.72}]`),
    ...links.map((link) => `${downwards(link).join(" -> ")} [minlen=${link.kind === "net" ? 2 : 1}]`),
    `{ rank=same ${tops.map(({ id }) => index.get(id)).join(" ")} }`,
  ];
  const plain = (await Graphviz.load()).layout(`digraph { ${statements.join("\n")} }`, "plain", engine);
  const placed = plain.matchAll(/^node (\d+) (\S+) (\S+)/gm);
  return new Map(placed.map(([, i, x, y]) => [nodes[Number(i)]!.id, { x: 72 * Number(x), y: -72 * Number(y) }]));
}

/** Sets separately placed parts in rows. */
function arrange(graph: Graph, parts: readonly ReadonlyMap<string, Point>[], columns: number): GraphLayout {
  const at = new Map<string, Point>();
  let [left, top, width, height] = [0, 0, 0, 0];
  for (const [i, part] of parts.entries()) {
    if (i % columns === 0) [left, top] = [0, height];
    const [xs, ys] = [Array.from(part.values(), ({ x }) => x), Array.from(part.values(), ({ y }) => y)];
    const shift = { x: left + MARGIN - Math.min(...xs), y: top + MARGIN - Math.min(...ys) };
    for (const [id, { x, y }] of part) at.set(id, { x: Math.round(x + shift.x), y: Math.round(y + shift.y) });
    left = Math.max(...xs) + shift.x + MARGIN;
    [width, height] = [Math.max(width, left), Math.max(height, Math.max(...ys) + shift.y + MARGIN)];
  }
  return { ...graph, at, width, height };
}
