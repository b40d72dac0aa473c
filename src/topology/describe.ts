// A topology as text for a terminal.
import {
  gpuId,
  gpuNumber,
  gpusOf,
  isFast,
  LINK_KINDS,
  type Link,
  showGpus,
  type Topology,
  type TopologyNode,
} from "./topology";

/** Four significant digits, with no exponent or trailing zeros. */
export const showFigure = (value: number): string => String(Number(value.toPrecision(4)));
export const showCount = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Text from a file must not move a terminal's cursor, or break the XML of a picture. */
export const printable = (text: string): string => text.toWellFormed().replace(/[\p{Cc}\ufffe\uffff]/gu, " ");

export const kindName = (kind: string): string => LINK_KINDS.get(kind) ?? kind;

/** The name of a node that stands where a GPU would, for a rank that has none. */
export const HOST_RANK = "host rank";
export const isOnHost = ({ nodes }: Topology): boolean => nodes.some(({ name }) => name === HOST_RANK);

export function describeNodes(topology: Topology): string {
  const { nodes } = topology;
  const count = (kind: string): number => nodes.filter((node) => node.kind === kind).length;
  const models = new Set(nodes.filter(({ kind }) => kind === "gpu").flatMap(({ name }) => name ?? []));
  const machines = new Set(nodes.flatMap(({ machine }) => machine ?? [])).size;
  const parts = [
    isOnHost(topology)
      ? showCount(count("gpu"), HOST_RANK)
      : `${showCount(count("gpu"), "GPU")}${models.size > 0 ? ` (${[...models].join(", ")})` : ""}`,
    ...(count("cpu") > 0 ? [showCount(count("cpu"), "NUMA node")] : []),
    ...(count("nic") > 0 ? [showCount(count("nic"), "NIC")] : []),
  ];
  return `${parts.join(", ")}${machines > 1 ? ` in ${machines} machines` : ""}`;
}

/** Each node's links, with the node itself as `a`. */
export function linksByNode(links: readonly Link[]): Map<string, Link[]> {
  return Map.groupBy(
    links.flatMap((link) => [link, { ...link, a: link.b, b: link.a }]),
    ({ a }) => a,
  );
}

/** The text of `bunccl topo`: a summary, each GPU's fast links, and the PCIe tree. It leaves out the notes. */
export function describeTopology(topology: Topology): string {
  const sections = [[describeNodes(topology)], describeFastLinks(topology), describeOtherLinks(topology)];
  return sections
    .filter((lines) => lines.length > 0)
    .map((lines) => lines.map(printable).join("\n"))
    .join("\n\n");
}

function describeFastLinks(topology: Topology): string[] {
  const fast = topology.links.filter(isFast);
  if (fast.length === 0) return isOnHost(topology) ? [] : ["No NVLink or xGMI link is listed."];
  const around = linksByNode(fast);
  const gpus = gpusOf(topology).map(gpuId);
  const order = (a: Link, b: Link): number => a.b.localeCompare(b.b, "en", { numeric: true });
  const rows = Map.groupBy(gpus, (id) => {
    const links = around.get(id)?.toSorted(order) ?? [];
    const total = links.reduce((sum, { bandwidth }) => sum + bandwidth, 0);
    return links.length === 0
      ? "none"
      : `${showFigure(total).padStart(5)} GB/s  ${links.map(({ b, lanes }) => `${b} ×${lanes}`).join("  ")}`;
  });
  const labels = [...rows.values()].map((ids) => showGpus(ids.map(gpuNumber)));
  const width = Math.max(...labels.map(({ length }) => length));
  const kinds = [...new Set(fast.map(({ kind }) => kindName(kind)))].join(" and ");
  return [`${kinds}, in each direction`, ...[...rows.keys()].map((row, i) => `  ${labels[i]!.padEnd(width)}  ${row}`)];
}

/** PCIe is a tree under each CPU. Links that fit no tree, such as those between CPUs, follow as a list. */
function describeOtherLinks({ nodes, links }: Topology): string[] {
  const slow = links.filter((link) => !isFast(link));
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const around = linksByNode(slow.filter(({ kind }) => kind === "pcie"));
  const parents = new Map<string, string>();
  const lines: string[] = [];
  const descend = (id: string, indent: string): void => {
    const below = (around.get(id) ?? []).filter(({ b }) => !parents.has(b) && byId.get(b)!.kind !== "cpu");
    for (const { b } of below) parents.set(b, id);
    for (const [i, link] of below.entries()) {
      const last = i === below.length - 1;
      lines.push(`${indent}${last ? "└─" : "├─"} ${link.b}  ${describeLink(link)}${describeNode(byId.get(link.b)!)}`);
      descend(link.b, `${indent}${last ? "   " : "│  "}`);
    }
  };
  for (const { id } of nodes.filter(({ kind }) => kind === "cpu")) {
    lines.push(`  ${id}`);
    descend(id, "  ");
  }
  const nameOf = (id: string): string => (byId.get(id)!.name === HOST_RANK ? `rank ${gpuNumber(id)}` : id);
  for (const link of slow) {
    const drawn = parents.get(link.a) === link.b || parents.get(link.b) === link.a;
    if (!drawn) lines.push(`  ${nameOf(link.a)} ↔ ${nameOf(link.b)}  ${describeLink(link)}`);
  }
  return lines.length > 0
    ? [`${slow.length < links.length ? "Other links" : "Links"}, in each direction`, ...lines]
    : [];
}

function describeLink({ kind, lanes, bandwidth }: Link): string {
  return `${kindName(kind)}${lanes > 1 ? ` ×${lanes}` : ""}, ${showFigure(bandwidth)} GB/s`;
}

function describeNode({ kind, name, busId, device, bandwidth }: TopologyNode): string {
  const facts = [
    kind !== "switch" && name,
    busId,
    device !== undefined && `CUDA device ${device}`,
    bandwidth && `${showFigure(bandwidth)} GB/s to the network`,
  ].filter(Boolean);
  return facts.length > 0 ? `  (${facts.join(", ")})` : "";
}
