// This machine's topology: GPUs and their links from the vendor's driver, and PCIe from sysfs. It makes no context on a GPU.

import { libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { readInt, textOf } from "../../ffi/struct";
import { checkOptionNames } from "../core/arguments";
import { type Bundle, type Gpu, normalBusId, topologyFrom, type Width } from "../topology/inventory";
import { findNics, locate } from "../topology/sysfs";
import { showGpus, type Topology } from "../topology/topology";
import { vendor } from "./vendor";

/** A GPU as the runtime knows it. Either part is empty if it is not told. */
export interface Identity {
  readonly uuid: string;
  readonly busId: string;
}

export interface Found extends Identity {
  readonly number: number;
  readonly name?: string;
  readonly link?: Width | undefined;
  readonly fastLinks: readonly FastLink[];
  readonly isIdle?: boolean;
}

/** Active links to one far end. In a virtual machine, that may be of no known kind, and have no bus id or a made-up one. */
export interface FastLink extends Omit<Bundle, "to"> {
  readonly end: "gpu" | "cpu" | "switch" | undefined;
  readonly busId: string;
}

export interface DiscoveryOptions {
  /** Where sysfs is mounted. */
  readonly sysfs?: string;
  /** The GPUs that this process can use, by CUDA ordinal. */
  readonly devices?: readonly Identity[];
}

/** GPUs are numbered as nvidia-smi or rocminfo orders them. Each that this process can use has its ordinal in `device`. */
export function discoverTopology(options: DiscoveryOptions = {}): Topology {
  checkOptionNames(options, ["sysfs", "devices"]);
  const { sysfs = "/sys", devices = cudaDevices() } = options;
  const notes: string[] = [];
  const found = vendor.findGpus(sysfs, devices, notes);
  const keyOf = ({ busId, number }: Found): string => busId || `#${number}`;
  const keys = new Set(found.map(keyOf));
  const [hidden, unplaced, guessed] = [new Set<number>(), new Set<number>(), new Set<number>()];

  const gpus = found.map((gpu): Gpu => {
    const { number, name, uuid } = gpu;
    const device = ordinalOf(gpu, devices);
    const plugged = gpu.busId ? locate(sysfs, gpu.busId) : undefined;
    if (device < 0) hidden.add(number);
    if (!plugged) unplaced.add(number);
    const bundles = gpu.fastLinks.map(({ end, busId, ...bundle }): Bundle => {
      if (end === "switch" || end === "cpu") return { ...bundle, to: end };
      if (end === "gpu" || keys.has(busId)) return { ...bundle, to: busId };
      guessed.add(number);
      return { ...bundle, to: "switch" };
    });
    const details = { ...(name && { name }), ...(uuid && { uuid }), ...(device >= 0 && { device }) };
    return {
      numa: "0",
      switches: [],
      ...plugged,
      key: keyOf(gpu),
      link: plugged?.link ?? gpu.link,
      number,
      details,
      bundles,
    };
  });

  if (guessed.size > 0)
    notes.push(`The far end of the NVLinks of ${showGpus([...guessed])} is hidden. An NVSwitch is assumed.`);
  if (unplaced.size > 0)
    notes.push(`sysfs does not list ${showGpus([...unplaced])}. A place directly on the first CPU is assumed.`);
  if (hidden.size > 0) {
    notes.push(`This process cannot use ${showGpus([...hidden])}. ${vendor.advice.hidden}`);
  }
  return topologyFrom({ gpus, nics: findNics(sysfs), notes });
}

/** The ordinals of the GPUs on which the driver shows no other process. One that it cannot tell about is not idle. */
export function idleOrdinals(): number[] {
  const devices = cudaDevices();
  const ordinals = vendor.idleGpus().map((gpu) => ordinalOf(gpu, devices));
  return ordinals.filter((ordinal) => ordinal >= 0).sort((a, b) => a - b);
}

/** A MIG instance has a UUID of its own, but its GPU's bus id. */
function ordinalOf(gpu: Identity, devices: readonly Identity[]): number {
  const by = (field: keyof Identity): number =>
    gpu[field] ? devices.findIndex((device) => device[field] === gpu[field]) : -1;
  return by("uuid") >= 0 ? by("uuid") : by("busId");
}

function cudaDevices(): Identity[] {
  if (!libcudart.isInstalled()) return [];
  const count = readInt((out) => libcudart.raw.cudaGetDeviceCount(out) === 0 || out.fill(0));
  return Array.from({ length: count }, (_, ordinal) => {
    const [busId, uuid] = [new Uint8Array(32), new Uint8Array(16)];
    libcudart.raw.cudaDeviceGetPCIBusId(busId, busId.length, ordinal);
    const handle = readInt((out) => libcuda.raw.cuDeviceGet(out, ordinal));
    const status = libcuda.raw.cuDeviceGetUuid_v2(uuid, handle);
    const place = normalBusId(textOf(busId));
    return { uuid: status === 0 ? vendor.formatUuid(uuid, () => place) : "", busId: place };
  });
}
