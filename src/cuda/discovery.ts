// This machine's topology: GPUs and NVLinks from NVML, and PCIe from sysfs. It makes no CUDA context.
import { libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { libnvml, NVML, nvmlFieldValue_t, nvmlPciInfo_t, nvmlProcessInfo_t } from "../../ffi/nvml";
import { readAddress, readInt, textOf } from "../../ffi/struct";
import { BuncclError, nativeError } from "../core/error";
import { assemble, type Bundle, type Gpu, normalBusId, nvlinkRate, pcieLink, type Width } from "../topology/inventory";
import { findNics, locate } from "../topology/sysfs";
import { showGpus, type Topology } from "../topology/topology";

/** A GPU as CUDA knows it. Either part is empty if it is not told. */
interface Identity {
  readonly uuid: string;
  readonly busId: string;
}

export interface DiscoveryOptions {
  /** Where sysfs is mounted. */
  readonly sysfs?: string;
  /** The GPUs that this process can use, by CUDA ordinal. */
  readonly devices?: readonly Identity[];
}

interface Found extends Identity {
  readonly number: number;
  readonly name?: string;
  readonly link?: Width | undefined;
  readonly nvlinks: readonly NvLink[];
  readonly isIdle?: boolean;
}

/** An active link. In a virtual machine, its far end may have no type, and no bus id or a made-up one. */
interface NvLink {
  readonly type: number | undefined;
  readonly busId: string;
  readonly bandwidth: number;
}

/** GPUs are numbered as nvidia-smi numbers them. Each that this process can use has its CUDA ordinal in `device`. */
export function discoverTopology({ sysfs = "/sys", devices = cudaDevices() }: DiscoveryOptions = {}): Topology {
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
  return assemble({ gpus, nics: findNics(sysfs), notes });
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
    const status = libcuda.raw.cuDeviceGetUuid_v2(
      uuid,
      readInt((out) => libcuda.raw.cuDeviceGet(out, ordinal)),
    );
    const text = `GPU-${uuid.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-")}`;
    return { uuid: status === 0 ? text : "", busId: normalBusId(textOf(busId)) };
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

const nvml = libnvml.checked((name, status) =>
  nativeError(
    "unavailable",
    { function: name, status, text: libnvml.raw.nvmlErrorString(status) ?? "" },
    "Check that nvidia-smi works.",
  ),
);

function readNvml(notes: string[]): Found[] {
  nvml.nvmlInit_v2();
  try {
    const found = Array.from({ length: readInt(nvml.nvmlDeviceGetCount_v2) }, (_, number): Found[] => {
      try {
        return [
          readGpu(
            number,
            readAddress((out) => nvml.nvmlDeviceGetHandleByIndex_v2(number, out)),
          ),
        ];
      } catch (error) {
        if (!(error instanceof BuncclError)) throw error;
        notes.push(`GPU ${number} is left out. ${error.message}`);
        return [];
      }
    }).flat();
    if (found.length > 0) return found;
    throw new BuncclError("unavailable", ["NVML shows no GPU that this process may see.", ...notes].join(" "));
  } finally {
    libnvml.raw.nvmlShutdown();
  }
}

type Query = keyof typeof libnvml.raw;

/** Calls a query that this driver may lack or this GPU may not support. True if it answered. */
function ask<Q extends Query>(query: Q, ...args: Parameters<(typeof libnvml.raw)[Q]>): boolean {
  return libnvml.has(query) && (libnvml.raw[query] as (...args: unknown[]) => unknown)(...args) === 0;
}

function numberFrom(query: (out: Int32Array) => boolean): number | undefined {
  const out = new Int32Array(1);
  return query(out) ? out[0] : undefined;
}

function textFrom(bytes: number, query: (out: Uint8Array) => boolean, offset = 0): string {
  const out = new Uint8Array(bytes);
  return query(out) ? textOf(out.subarray(offset)) : "";
}

const busIdFrom = (query: (out: Uint8Array) => boolean): string =>
  normalBusId(textFrom(nvmlPciInfo_t.size, query, nvmlPciInfo_t.offsets.busId));

/** GT/s, by generation. */
const PCIE_SPEEDS = [0, 2.5, 5, 8, 16, 32, 64];

function readGpu(number: number, handle: number): Found {
  const minor = new Int32Array(1);
  const major = numberFrom((out) => ask("nvmlDeviceGetCudaComputeCapability", handle, out, minor)) ?? 8;
  const generation = numberFrom((out) => ask("nvmlDeviceGetMaxPcieLinkGeneration", handle, out)) ?? 0;
  const width = numberFrom((out) => ask("nvmlDeviceGetMaxPcieLinkWidth", handle, out)) ?? 0;
  const active = Array.from({ length: NVML.NVML_NVLINK_MAX_LINKS }, (_, link) => link).filter((link) =>
    isActive(handle, link),
  );
  return {
    number,
    name: textFrom(NVML.NVML_DEVICE_NAME_V2_BUFFER_SIZE, (out) => ask("nvmlDeviceGetName", handle, out, out.length)),
    uuid: textFrom(NVML.NVML_DEVICE_UUID_V2_BUFFER_SIZE, (out) => ask("nvmlDeviceGetUUID", handle, out, out.length)),
    busId: busIdFrom((out) => ask("nvmlDeviceGetPciInfo_v3", handle, out)),
    link: pcieLink(PCIE_SPEEDS[generation] ?? 0, width),
    isIdle: isIdle(handle),
    nvlinks: active.map((link) => ({
      type: numberFrom((out) => ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link, out)),
      busId: busIdFrom((out) => ask("nvmlDeviceGetNvLinkRemotePciInfo_v2", handle, link, out)),
      bandwidth: nvlinkRate(10 * major + minor[0]!),
    })),
  };
}

/** There is room for one process, which may be this one. With more, NVML does not answer. */
function isIdle(handle: number): boolean {
  return (["Compute", "Graphics"] as const).every((kind) => {
    const [count, found] = [Int32Array.of(1), nvmlProcessInfo_t.pack({})];
    if (!ask(`nvmlDeviceGet${kind}RunningProcesses_v3`, handle, count, found)) return false;
    return count[0] === 0 || new DataView(found.buffer).getUint32(nvmlProcessInfo_t.offsets.pid, true) === process.pid;
  });
}

/** From Hopper on, the state is a field. Before, it has a call of its own. */
function isActive(handle: number, link: number): boolean {
  const field = nvmlFieldValue_t.pack({ fieldId: NVML.NVML_FI_DEV_NVLINK_GET_STATE, scopeId: link });
  const read = (name: "nvmlReturn" | "value"): number =>
    new DataView(field.buffer).getInt32(nvmlFieldValue_t.offsets[name], true);
  if (ask("nvmlDeviceGetFieldValues", handle, 1, field) && read("nvmlReturn") === 0)
    return read("value") === NVML.NVML_FEATURE_ENABLED;
  return numberFrom((out) => ask("nvmlDeviceGetNvLinkState", handle, link, out)) === NVML.NVML_FEATURE_ENABLED;
}
