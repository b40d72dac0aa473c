// This machine's topology: GPUs and NVLinks from NVML, and PCIe from sysfs. It makes no CUDA context.

import { libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { NVML } from "../../ffi/nvml";
import { readInt, textOf } from "../../ffi/struct";
import { checkOptionNames } from "../core/arguments";
import { BuncclError } from "../core/error";
import { type Bundle, type Gpu, normalBusId, topologyFrom } from "../topology/inventory";
import { findNics, locate } from "../topology/sysfs";
import { showGpus, type Topology } from "../topology/topology";
import { type Found, type Identity, readNvml } from "./nvml";
import { formatUuid } from "./runtime";

export interface DiscoveryOptions {
  /** Where sysfs is mounted. */
  readonly sysfs?: string;
  /** The GPUs that this process can use, by CUDA ordinal. */
  readonly devices?: readonly Identity[];
}

/** GPUs are numbered as nvidia-smi numbers them. Each that this process can use has its CUDA ordinal in `device`. */
export function discoverTopology(options: DiscoveryOptions = {}): Topology {
  checkOptionNames(options, ["sysfs", "devices"]);
  const { sysfs = "/sys", devices = cudaDevices() } = options;
  const notes: string[] = [];
  const found = findGpus(devices, notes);
  const keyOf = ({ busId, number }: Found): string => busId || `#${number}`;
  const keys = new Set(found.map(keyOf));
  const [hidden, unplaced, guessed] = [new Set<number>(), new Set<number>(), new Set<number>()];

  const gpus = found.map((gpu): Gpu => {
    const { number, name, uuid } = gpu;
    const device = ordinalOf(gpu, devices);
    const plugged = gpu.busId ? locate(sysfs, gpu.busId) : undefined;
    if (device < 0) hidden.add(number);
    if (!plugged) unplaced.add(number);
    const bundles = gpu.nvlinks.map(({ type, busId, bandwidth }): Bundle => {
      const bundle = { kind: "nvlink", lanes: 1, bandwidth } as const;
      if (type === NVML.NVML_NVLINK_DEVICE_TYPE_SWITCH) return { ...bundle, to: "switch" };
      if (type === NVML.NVML_NVLINK_DEVICE_TYPE_IBMNPU) return { ...bundle, to: "cpu" };
      if (type === NVML.NVML_NVLINK_DEVICE_TYPE_GPU || keys.has(busId)) return { ...bundle, to: busId };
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

  for (const rate of new Set(found.flatMap(({ nvlinks }) => nvlinks.map(({ bandwidth }) => bandwidth)))) {
    notes.push(`An NVLink is taken at ${rate} GB/s, the nominal speed of the GPU's generation.`);
  }
  if (guessed.size > 0)
    notes.push(`The far end of the NVLinks of ${showGpus([...guessed])} is hidden. An NVSwitch is assumed.`);
  if (unplaced.size > 0)
    notes.push(`sysfs does not list ${showGpus([...unplaced])}. A place directly on the first CPU is assumed.`);
  if (hidden.size > 0) {
    notes.push(
      `This process cannot use ${showGpus([...hidden])}. Check CUDA_VISIBLE_DEVICES, and that the CUDA runtime is installed.`,
    );
  }
  return topologyFrom({ gpus, nics: findNics(sysfs), notes });
}

/** CUDA's numbers for the GPUs on which NVML shows no other process. One that it cannot tell about is not idle. */
export function idleOrdinals(): number[] {
  const devices = cudaDevices();
  const ordinals = readNvml([]).flatMap((gpu) => (gpu.isIdle ? ordinalOf(gpu, devices) : []));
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
    return { uuid: status === 0 ? formatUuid(uuid) : "", busId: normalBusId(textOf(busId)) };
  });
}

function findGpus(devices: readonly Identity[], notes: string[]): Found[] {
  try {
    return readNvml(notes);
  } catch (error) {
    if (!(error instanceof BuncclError) || devices.length === 0 || process.env.BUNCCL_LIBNVML) throw error;
    notes.push(
      `NVLinks are unknown, not absent, and GPUs are numbered as CUDA numbers them. ${error.message.split(" Tried:")[0]}`,
    );
    return devices.map((device, number) => ({ ...device, number, nvlinks: [] }));
  }
}
