// Every source lists devices and where they are plugged in. This turns such a list into the graph.
import { usageError } from "../core/error";
import {
  checkGraph,
  gpuId,
  type Link,
  pairKey,
  showGpus,
  TOPOLOGY_VERSION,
  type Topology,
  type TopologyNode,
} from "./topology";

export type Width = Pick<Link, "lanes" | "bandwidth">;

/** A PCIe device or switch, with its link towards the CPU where that is known. */
export interface Port {
  /** Tells it from the others: its bus id, if the source has one. */
  readonly key: string;
  readonly link?: Width | undefined;
}

export interface Plugged extends Port {
  readonly numa: string;
  /** Its machine, where a source has several. Keys and NUMA nodes need differ only within one. */
  readonly machine?: number | undefined;
  /** The PCIe switches above it, from the CPU down. */
  readonly switches: readonly Port[];
}

/** The lanes from a GPU to one far end. */
export interface Bundle extends Width {
  readonly kind: "nvlink" | "xgmi" | "c2c";
  /** "switch", "cpu", or another GPU's key. */
  readonly to: string;
}

export interface Gpu extends Plugged {
  readonly number: number;
  readonly details?: Pick<TopologyNode, "name" | "uuid" | "device">;
  readonly bundles: readonly Bundle[];
  /** GPUs on separate NVSwitch boards have different ones. */
  readonly fabric?: number;
}

export interface Nic extends Plugged {
  readonly details?: Pick<TopologyNode, "name" | "bandwidth">;
}

interface Inventory {
  readonly gpus: readonly Gpu[];
  readonly nics: readonly Nic[];
  readonly notes: readonly string[];
}

const ASSUMED_PCIE: Width = { lanes: 16, bandwidth: 32 };
const ASSUMED_SMP: Width = { lanes: 1, bandwidth: 20 };
const BUS_ID = /^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$/;

/** NVML pads the domain to eight digits and writes capitals; sysfs and NCCL do neither. */
export const normalBusId = (text: string): string =>
  text
    .trim()
    .toLowerCase()
    .replace(/^0{1,4}(?=[0-9a-f]{4}:)/, "");

/** The nominal rate of a PCIe link. Undefined for the blanks and zeros that virtual machines report. */
export function pcieLink(gigatransfers: number, lanes: number): Width | undefined {
  if (!(gigatransfers > 0 && gigatransfers < 1024 && Number.isInteger(lanes) && lanes > 0 && lanes <= 32))
    return undefined;
  // The first two generations spend ten bits on a byte.
  return { lanes, bandwidth: (lanes * gigatransfers) / (gigatransfers < 8 ? 10 : 8) };
}

/** The nominal GB/s of one NVLink in one direction, by compute capability. */
export function nvlinkRate(architecture: number): number {
  if (architecture >= 100) return 50;
  if (architecture === 86) return 14;
  return architecture < 70 ? 20 : 25;
}

export const MAX_NVLINKS = 18;
export const MAX_XGMI_LINKS = 8;

/** The most NVLinks that a GPU has, by compute capability. */
export function maxNvlinks(architecture: number): number {
  if (architecture < 70 || architecture === 86) return 4;
  if (architecture < 80) return 6;
  return architecture < 90 ? 12 : MAX_NVLINKS;
}

export const lanesIn = (links: readonly Pick<Link, "lanes">[]): number =>
  links.reduce((sum, { lanes }) => sum + lanes, 0);

/** A file that claims more links than a GPU has would give plans that promise too much. */
export function checkLanes(gpu: number, links: readonly Pick<Link, "lanes">[], most: number, advice: string): void {
  if (lanesIn(links) > most)
    throw usageError(
      `GPU ${gpu} is listed with ${lanesIn(links)} links, but such a GPU has ${most} at most. ${advice}`,
    );
}

/** The nominal GB/s of one xGMI link in one direction, by architecture, such as "gfx942". */
export const xgmiRate = (architecture: string): number => (/^(gfx)?9[45]/.test(architecture) ? 64 : 50);

class Graph {
  readonly nodes = new Map<string, TopologyNode>();
  readonly links = new Map<string, Link>();
  readonly notes: string[] = [];
  readonly #counts = new Map<string, number>();

  /** The id of the node with this key, which is added under the next free `prefix` number if it is new. */
  node(prefix: string, key: string, node: Omit<TopologyNode, "id">, machine?: number): string {
    const name = `${prefix} ${machine} ${key}`;
    if (!this.nodes.has(name)) {
      const count = this.#counts.get(prefix) ?? 0;
      this.#counts.set(prefix, count + 1);
      this.nodes.set(name, { id: `${prefix}${count}`, ...node, ...placeOf(key, machine) });
    }
    return this.nodes.get(name)!.id;
  }

  /** A GPU may reach its CPU by both PCIe and NVLink. Traffic takes the faster. */
  link(a: string, b: string, kind: string, { lanes, bandwidth }: Width): void {
    const known = this.links.get(pairKey(a, b));
    if (!known || known.bandwidth < bandwidth) this.links.set(pairKey(a, b), { a, b, kind, lanes, bandwidth });
  }
}

const placeOf = (key: string, machine: number | undefined): Pick<TopologyNode, "busId" | "machine"> => ({
  ...(BUS_ID.test(key) && { busId: key }),
  ...(machine !== undefined && { machine }),
});

export function topologyFrom(inventory: Inventory): Topology {
  const gpus = inventory.gpus.toSorted((a, b) => a.number - b.number);
  const graph = new Graph();
  for (const { number, key, details, machine } of gpus) {
    if (graph.nodes.has(gpuId(number))) {
      throw usageError(`Two GPUs have the number ${number}. If this describes several machines, keep one of them.`);
    }
    graph.nodes.set(gpuId(number), { id: gpuId(number), kind: "gpu", ...details, ...placeOf(key, machine) });
  }
  addBundles(graph, gpus);
  addPcie(graph, gpus, inventory.nics);
  return checkGraph({
    version: TOPOLOGY_VERSION,
    nodes: [...graph.nodes.values()],
    links: [...graph.links.values()],
    notes: [...inventory.notes, ...graph.notes],
  });
}

function addBundles(graph: Graph, gpus: readonly Gpu[]): void {
  const byKey = new Map(gpus.map((gpu) => [`${gpu.machine} ${gpu.key}`, gpu]));
  const merged = new Map(gpus.map((gpu) => [gpu, mergeBundles(gpu.bundles)]));
  const [looped, dangling] = [new Set<number>(), new Set<number>()];
  for (const gpu of gpus) {
    const id = gpuId(gpu.number);
    for (const bundle of merged.get(gpu)!.values()) {
      const peer = byKey.get(`${gpu.machine} ${bundle.to}`);
      if (bundle.to === "switch") {
        // A GPU stripes its traffic over all the switches of a board, so together they act as one.
        graph.link(
          id,
          graph.node("switch", String(gpu.fabric), { kind: "switch", name: "NVSwitch" }),
          bundle.kind,
          bundle,
        );
      } else if (bundle.to === "cpu") {
        graph.link(id, graph.node("cpu", gpu.numa, { kind: "cpu" }, gpu.machine), bundle.kind, bundle);
      } else if (!peer) {
        dangling.add(gpu.number);
      } else if (peer === gpu) {
        looped.add(gpu.number);
      } else {
        const back = merged.get(peer)!.get(gpu.key) ?? bundle;
        if (back.lanes < bundle.lanes) {
          graph.notes.push(
            `GPU ${gpu.number} reports ${bundle.lanes} links to GPU ${peer.number}, which reports ${back.lanes}. The lower count is used.`,
          );
        }
        graph.link(id, gpuId(peer.number), bundle.kind, back.bandwidth < bundle.bandwidth ? back : bundle);
      }
    }
  }
  if (looped.size > 0) {
    graph.notes.push(
      `Self-links on ${showGpus([...looped])} are dropped: each names its own GPU as its far end, so where they really lead is unknown.`,
    );
  }
  if (dangling.size > 0)
    graph.notes.push(`Links from ${showGpus([...dangling])} to GPUs that are not listed are dropped.`);
}

function mergeBundles(bundles: readonly Bundle[]): Map<string, Bundle> {
  const merged = new Map<string, Bundle>();
  for (const bundle of bundles) {
    const { lanes = 0, bandwidth = 0 } = merged.get(bundle.to) ?? {};
    merged.set(bundle.to, { ...bundle, lanes: lanes + bundle.lanes, bandwidth: bandwidth + bundle.bandwidth });
  }
  return merged;
}

function addPcie(graph: Graph, gpus: readonly Gpu[], nics: readonly Nic[]): void {
  const assumed = new Set<string>();
  const plug = (id: string, device: Plugged): void => {
    const above = [
      graph.node("cpu", device.numa, { kind: "cpu" }, device.machine),
      ...device.switches.map(({ key }) =>
        graph.node("pcie", key, { kind: "switch", name: "PCIe switch" }, device.machine),
      ),
    ];
    for (const [i, { link }] of [...device.switches, device].entries()) {
      const below = above[i + 1] ?? id;
      if (!link) assumed.add(below);
      graph.link(below, above[i]!, "pcie", link ?? ASSUMED_PCIE);
    }
  };
  for (const gpu of gpus) plug(gpuId(gpu.number), gpu);
  for (const nic of nics) plug(graph.node("nic", nic.key, { kind: "nic", ...nic.details }, nic.machine), nic);
  if (assumed.size > 0) {
    const which = assumed.size > 4 ? `${assumed.size} devices` : [...assumed].join(", ");
    graph.notes.push(`No PCIe speed is given for ${which}: ${ASSUMED_PCIE.bandwidth} GB/s (4.0 x16) is assumed.`);
  }

  const cpus = [...graph.nodes.values()].filter(({ kind }) => kind === "cpu");
  const joined = [...Map.groupBy(cpus, ({ machine }) => machine)].filter(([, { length }]) => length > 1);
  for (const [machine, own] of joined) {
    // Links between every pair would multiply what one NUMA node can send.
    const hub =
      own.length === 2 ? own.pop()!.id : graph.node("smp", "", { kind: "switch", name: "CPU interconnect" }, machine);
    for (const { id } of own) graph.link(id, hub, "smp", ASSUMED_SMP);
  }
  if (joined.length > 0)
    graph.notes.push(`The speed between NUMA nodes is not reported: ${ASSUMED_SMP.bandwidth} GB/s is assumed.`);
}
