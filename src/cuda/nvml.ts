import { libnvml, NVML, nvmlFieldValue_t, nvmlPciInfo_t, nvmlProcessInfo_t } from "../../ffi/nvml";
import { readAddress, readInt, textOf } from "../../ffi/struct";
import { BuncclError, nativeError, orError } from "../core/error";
import { normalBusId, nvlinkRate, pcieLink } from "../topology/inventory";
import type { FastLink, Found, Identity } from "./discovery";

const nvml = libnvml.checked((name, status) =>
  nativeError(
    "unavailable",
    { function: name, status, text: libnvml.raw.nvmlErrorString(status) ?? "" },
    "Check that nvidia-smi works.",
  ),
);

/** Every GPU that answers. One that does not is left out, with a line in `notes`. */
export function readNvml(notes: string[]): Found[] {
  nvml.nvmlInit_v2();
  try {
    const found = Array.from({ length: readInt(nvml.nvmlDeviceGetCount_v2) }, (_, number): Found[] => {
      const handle = (): number => readAddress((out) => nvml.nvmlDeviceGetHandleByIndex_v2(number, out));
      const gpu = orError(() => readGpu(number, handle()));
      if (!(gpu instanceof BuncclError)) return [gpu];
      notes.push(`GPU ${number} is left out. ${gpu.message}`);
      return [];
    }).flat();
    if (found.length > 0) return found;
    throw new BuncclError("unavailable", ["NVML shows no GPU that this process may see.", ...notes].join(" "));
  } finally {
    libnvml.raw.nvmlShutdown();
  }
}

/** Without NVML, it makes do with what CUDA knows. */
export function findWithNvml(devices: readonly Identity[], notes: string[]): Found[] {
  try {
    const found = readNvml(notes);
    for (const rate of new Set(found.flatMap(({ fastLinks }) => fastLinks.map(({ bandwidth }) => bandwidth)))) {
      notes.push(`An NVLink is taken at ${rate} GB/s, the nominal speed of the GPU's generation.`);
    }
    return found;
  } catch (error) {
    if (!(error instanceof BuncclError) || devices.length === 0 || process.env.BUNCCL_LIBNVML) throw error;
    notes.push(
      `NVLinks are unknown, not absent, and GPUs are numbered as CUDA numbers them. ${error.message.split(" Tried:")[0]}`,
    );
    return devices.map((device, number) => ({ ...device, number, fastLinks: [] }));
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

const ENDS: Readonly<Record<number, FastLink["end"]>> = {
  [NVML.NVML_NVLINK_DEVICE_TYPE_GPU]: "gpu",
  [NVML.NVML_NVLINK_DEVICE_TYPE_IBMNPU]: "cpu",
  [NVML.NVML_NVLINK_DEVICE_TYPE_SWITCH]: "switch",
};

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
    fastLinks: active.map((link) => ({
      kind: "nvlink",
      lanes: 1,
      end: ENDS[numberFrom((out) => ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link, out)) ?? -1],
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
