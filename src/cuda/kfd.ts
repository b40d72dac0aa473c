// AMD's GPUs and xGMI links, as the kernel's driver lists them in sysfs.
import { join } from "node:path";
import { BuncclError } from "../core/error";
import { xgmiRate } from "../topology/inventory";
import { namesIn, textAt } from "../topology/sysfs";
import type { FastLink, Found, Identity } from "./discovery";

const KFD = "class/kfd/kfd";
const XGMI = "11";
/** What one hop weighs. The driver also lists the peers that take several. */
const HOP_WEIGHT = 15;

type Properties = Readonly<Record<string, string | undefined>>;

interface Node {
  readonly id: string;
  readonly folder: string;
  readonly properties: Properties;
}

const propertiesIn = (...path: string[]): Properties =>
  Object.fromEntries(
    textAt(...path, "properties")
      .split("\n")
      .map((line) => line.split(" ")),
  );

const hex = (value: number | bigint, digits: number): string => value.toString(16).padStart(digits, "0");

/** The other nodes are CPUs, and GPUs that a container or a job's cgroup keeps from this process. */
function gpuNodes(sysfs: string): Node[] {
  const root = join(sysfs, KFD, "topology/nodes");
  return namesIn(root)
    .sort((a, b) => Number(a) - Number(b))
    .map((id) => ({ id, folder: join(root, id), properties: propertiesIn(root, id) }))
    .filter(({ properties }) => Number(properties.simd_count) > 0);
}

function busIdOf({ properties }: Node): string {
  const [domain, place] = [Number(properties.domain ?? 0), Number(properties.location_id)];
  return `${hex(domain, 4)}:${hex(place >> 8, 2)}:${hex((place >> 3) & 31, 2)}.${place & 7}`;
}

/** The partitions of an MI300 may share its serial number. Each has its own function in the bus id. */
export const uuidFrom = (serial: string | undefined, busId: string): string =>
  `GPU-${serial ? serial + (/\.[1-7]$/.exec(busId)?.[0] ?? "") : busId}`;

function identityOf(node: Node): Identity {
  const [serial, busId] = [BigInt(node.properties.unique_id ?? 0), busIdOf(node)];
  return { uuid: uuidFrom(serial ? hex(serial, 16) : undefined, busId), busId };
}

/** 90010 is gfx90a. */
function architectureOf({ properties }: Node): string {
  const version = Number(properties.gfx_target_version);
  return version
    ? `gfx${Math.floor(version / 1e4)}${hex(Math.floor(version / 100) % 100, 1)}${hex(version % 100, 1)}`
    : "";
}

function linksOf(node: Node, gpus: readonly Node[], notes: string[]): FastLink[] {
  const folder = join(node.folder, "io_links");
  const links = namesIn(folder).flatMap((name) => {
    const { type, weight, node_to, max_bandwidth } = propertiesIn(folder, name);
    const peer = gpus.find(({ id }) => id === node_to);
    if (!peer || type !== XGMI || Number(weight) > HOP_WEIGHT) return [];
    return { busId: busIdOf(peer), reported: Number(max_bandwidth ?? 0) / 1000 };
  });
  // A driver that gives speeds gives none for a peer that is reached through others.
  const direct = links.filter(({ reported }) => reported > 0);
  const nominal = xgmiRate(architectureOf(node));
  const assumption = `The driver gives no xGMI speed: one link of ${nominal} GB/s is assumed to each neighbour.`;
  if (direct.length === 0 && links.length > 0 && !notes.includes(assumption)) notes.push(assumption);
  return (direct.length > 0 ? direct : links).map(({ busId, reported }) => ({
    kind: "xgmi",
    end: "gpu",
    busId,
    lanes: Math.max(1, Math.round(reported / nominal)),
    bandwidth: reported || nominal,
  }));
}

/** They are numbered as rocminfo orders them. */
export function findInKfd(sysfs: string, devices: readonly Identity[], notes: string[]): Found[] {
  const gpus = gpuNodes(sysfs);
  if (gpus.length > 0) {
    return gpus.map((node, number) => ({
      ...identityOf(node),
      number,
      name: architectureOf(node),
      fastLinks: linksOf(node, gpus, notes),
    }));
  }
  const lack = `${join(sysfs, KFD)} lists no GPU that this process may see.`;
  if (devices.length === 0) throw new BuncclError("unavailable", `${lack} Check that rocminfo works.`);
  notes.push(`xGMI links are unknown, not absent, and GPUs are numbered as HIP numbers them. ${lack}`);
  return devices.map((device, number) => ({ ...device, number, fastLinks: [] }));
}

/** The GPUs on which the driver shows no other process's memory. One that it cannot tell about is not idle. */
export function idleInKfd(sysfs: string): Identity[] {
  if (!namesIn(sysfs, KFD).includes("proc")) return [];
  const others = namesIn(sysfs, KFD, "proc").filter((pid) => Number(pid) !== process.pid);
  const isIdle = ({ folder }: Node): boolean =>
    others.every((pid) => Number(textAt(sysfs, KFD, "proc", pid, `vram_${textAt(folder, "gpu_id")}`)) === 0);
  return gpuNodes(sysfs).filter(isIdle).map(identityOf);
}
