// A machine as a graph. Only GPUs hold data; every other node passes it on, through links that all its users share.
import { show, usageError } from "../core/error";

export const TOPOLOGY_VERSION = 1;
export const NODE_KINDS = ["gpu", "switch", "cpu", "nic"] as const;
/** The kinds that the readers give, with their names. A file may use others. */
export const LINK_KINDS: ReadonlyMap<string, string> = new Map(
  Object.entries({
    nvlink: "NVLink",
    xgmi: "xGMI",
    pcie: "PCIe",
    c2c: "C2C",
    smp: "SMP",
    net: "network",
    local: "local",
  }),
);
export const MAX_NODES = 16_384;
const MAX_LINKS = 65_536;

/** A GPU, or a switch, NUMA node or NIC that passes data on. */
export interface TopologyNode {
  /** A GPU's is "gpu" and its number in the source. */
  readonly id: string;
  readonly kind: (typeof NODE_KINDS)[number];
  readonly name?: string;
  readonly busId?: string;
  readonly uuid?: string;
  /** A GPU's ordinal in the process that discovered it. Left out if that process could not use it. */
  readonly device?: number;
  /** What a NIC can send to the network, in GB/s. */
  readonly bandwidth?: number;
  /** Which machine of a cluster it is in. */
  readonly machine?: number;
}

/** A full-duplex link. A pair of nodes has at most one. */
export interface Link {
  readonly a: string;
  readonly b: string;
  readonly kind: string;
  readonly lanes: number;
  /** GB/s in each direction, for all its lanes. */
  readonly bandwidth: number;
  /** Microseconds. Left out, the simulator's model supplies it. */
  readonly latency?: number;
}

/** A machine or a cluster as a graph. It is plain data, in the form that `bunccl topo --json` prints. */
export interface Topology {
  readonly version: typeof TOPOLOGY_VERSION;
  readonly nodes: readonly TopologyNode[];
  readonly links: readonly Link[];
  /** What the source did not say, and what was assumed in its place. */
  readonly notes?: readonly string[];
}

export const gpuId = (gpu: number): string => `gpu${gpu}`;
export const gpuNumber = (id: string): number => Number(id.slice("gpu".length));
export const isFast = ({ kind }: Pick<Link, "kind">): boolean => kind === "nvlink" || kind === "xgmi";

/** The numbers of a topology's GPUs, in order. There may be gaps. */
export function gpusOf({ nodes }: Topology): number[] {
  return nodes
    .filter(({ kind }) => kind === "gpu")
    .map(({ id }) => gpuNumber(id))
    .sort((a, b) => a - b);
}

/** Writes runs of numbers as ranges: `0-3, 6`. */
export function showNumbers(numbers: readonly number[]): string {
  const runs: number[][] = [];
  for (const number of numbers) {
    if (runs.at(-1)?.at(-1) === number - 1) runs.at(-1)!.push(number);
    else runs.push([number]);
  }
  return runs.map((run) => (run.length > 2 ? `${run[0]}-${run.at(-1)}` : run.join(", "))).join(", ");
}

export function showGpus(gpus: readonly number[]): string {
  return `${gpus.length === 1 ? "GPU" : "GPUs"} ${showNumbers(gpus)}`;
}

/** Returns the topology if its nodes and links make a graph, and says why not otherwise. */
export function checkGraph(topology: Topology): Topology {
  const { nodes, links } = topology;
  checkGraphSize(nodes.length, links.length);
  const ids = new Set<string>();
  for (const { id, kind } of nodes) {
    if (ids.has(id)) throw usageError(`Two nodes are called ${show(id)}. Give each its own id.`);
    if ((kind === "gpu") !== /^gpu(0|[1-9]\d{0,8})$/.test(id)) {
      throw usageError(`${show(id)} cannot be the id of a ${kind}: GPUs, and only GPUs, are gpu0, gpu1 and so on.`);
    }
    ids.add(id);
  }
  if (!nodes.some(({ kind }) => kind === "gpu")) throw usageError('There are no GPUs: no node has the kind "gpu".');
  const pairs = new Set<string>();
  for (const { a, b } of links) {
    const between = `between ${show(a)} and ${show(b)}`;
    const stranger = [a, b].find((id) => !ids.has(id));
    if (stranger !== undefined) throw usageError(`The link ${between} names ${show(stranger)}, which is not a node.`);
    if (a === b) throw usageError(`A link joins ${show(a)} to itself. Remove it.`);
    const pair = pairKey(a, b);
    if (pairs.has(pair)) {
      throw usageError(`There are two links ${between}. List one: it stands for both directions and all its lanes.`);
    }
    pairs.add(pair);
  }
  return topology;
}

export function checkGraphSize(nodes: number, links: number): void {
  if (nodes <= MAX_NODES && links <= MAX_LINKS) return;
  throw usageError(
    `A topology may have ${MAX_NODES} nodes and ${MAX_LINKS} links, but this has ${nodes} and ${links}. ` +
      "Describe only the machines that the job uses.",
  );
}

/** The same for both orders. */
export const pairKey = (a: string, b: string): string => (a < b ? `${a}\0${b}` : `${b}\0${a}`);

/** Sorts items into the classes that `related` connects, directly or through others. */
export function groupsOf<T>(items: readonly T[], related: (a: T, b: T) => boolean): T[][] {
  const left = new Set(items);
  const groups: T[][] = [];
  for (const first of left) {
    left.delete(first);
    const group = [first];
    for (const member of group)
      for (const other of left) if (related(member, other) && left.delete(other)) group.push(other);
    groups.push(group);
  }
  return groups;
}

export function checkDescribed(described: readonly number[], gpus: readonly number[]): void {
  const unknown = gpus.find((gpu) => !described.includes(gpu));
  if (unknown !== undefined)
    throw usageError(`There is no GPU ${unknown} in this topology, which has ${showGpus(described)}.`);
}
