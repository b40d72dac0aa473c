import { existsSync } from "node:fs";
import { libcudart } from "../../ffi/cudart";
import { exportHipEnvironment, HIP, hipDeviceProp_t, libhip, STAND_INS } from "../../ffi/hip";
import { readAddress, readInt, textOf } from "../../ffi/struct";
import { BuncclError } from "../core/error";
import { cudaError } from "./runtime";
import type { LibraryRow, Vendor } from "./vendor";

const KFD = "/dev/kfd";
const VISIBLE = "HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES";
const ALL_BITS = -1;
const NO_DRIVER =
  `Load AMD's amdgpu driver, and join the group that may open ${KFD}, usually render. ` +
  `In a container, pass ${KFD} and /dev/dri through.`;

const hip = libhip.checked(cudaError);
const kfd = (): typeof import("./kfd") => require("./kfd");

function runtimeVersion(): string {
  const code = readInt(libcudart.raw.cudaRuntimeGetVersion);
  return `${Math.floor(code / 1e7)}.${Math.floor(code / 1e5) % 100}`;
}

/** It is all in the kernel. Where HIP finds a GPU by another way, as under WSL, there is one too. */
const driver: LibraryRow[1] = {
  definition: { name: "AMD's driver", functions: {} },
  path: KFD,
  load() {
    if (existsSync(KFD) || amd.hasDriver()) return 0;
    throw new BuncclError("unavailable", `There is no ${KFD}. ${NO_DRIVER}`);
  },
};

export const amd: Vendor = {
  id: "hip",
  name: "ROCm",
  compiler: "hipRTC",
  aCompiler: "a hipRTC",
  collectives: "RCCL",
  collectivesHome: "ROCM_PATH",
  collectivesFile: "BUNCCL_LIBRCCL",
  visibleDevicesVariable: "HIP_VISIBLE_DEVICES",
  visibleList: () => process.env.HIP_VISIBLE_DEVICES ?? process.env.CUDA_VISIBLE_DEVICES,
  numbering: ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
  advice: {
    peerAccess: "See `rocm-smi --showtopoaccess`",
    slowLink: "Check its state and errors with `rocm-smi --shownodesbw` and `--showxgmierr`.",
    oldDriver: "Update the driver, or name an older ROCm in ROCM_PATH.",
    awareMpi: "Open MPI needs version 5, built with --with-rocm.",
    noDriver: NO_DRIVER,
    noGpu: `ROCm sees no GPU. Check rocminfo, ${VISIBLE}. ${NO_DRIVER}`,
    debugger: "rocgdb",
    hidden: `Check ${VISIBLE}, and that ROCm is installed.`,
  },
  isProven: false,
  sharesGpus: false,
  whyNoTrace: "that needs CUPTI, which ROCm lacks. Use rocprofv3.",
  whyNoCapturedWaits:
    "HIP cannot put hipStreamWaitValue64 in a graph. Use the nccl transport, with a GPU for each rank.",

  // Many desktops have the driver only for their screen.
  hasDriver: () =>
    libcudart.isInstalled() && (existsSync(KFD) || libcudart.raw.cudaGetDeviceCount(new Int32Array(1)) === 0),
  runtimeVersion,
  driverVersion: () => undefined,
  versions: () => ({ rocm: runtimeVersion() }),
  libraries: () => [
    ["Driver", driver, () => "amdgpu", "GPUs"],
    ["ROCm runtime", libcudart, runtimeVersion, "GPUs"],
    (require("./nvrtc") as typeof import("./nvrtc")).compilerRow(),
  ],
  functionName: (name) =>
    STAND_INS.driver.symbolOf(name) ?? STAND_INS.compiler.symbolOf(STAND_INS.runtime.symbolOf(name)) ?? name,
  ownsFunction: (name) => /^hip(?!rtc)/.test(name),
  exportEnvironment: exportHipEnvironment,

  attributes: {
    multiprocessors: HIP.hipDeviceAttributeMultiprocessorCount,
    major: HIP.hipDeviceAttributeComputeCapabilityMajor,
    minor: HIP.hipDeviceAttributeComputeCapabilityMinor,
  },
  // The bytes are rocminfo's 16 digits. GPUs that have no serial number all say "XX".
  formatUuid: (bytes, busId) => kfd().uuidFrom(/^[0-9a-f]{16}$/.exec(textOf(bytes))?.[0], busId()),
  // Code that names no features, such as xnack, runs with any.
  architectureOf(ordinal) {
    const properties = new Uint8Array(hipDeviceProp_t.size);
    hip.hipGetDevicePropertiesR0600(properties, ordinal);
    return textOf(properties.subarray(hipDeviceProp_t.offsets.gcnArchName)).split(":")[0]!;
  },
  architectureName: ({ target }) => String(target),
  // RCCL's 8-bit floats are other formats on most GPUs.
  hasFp8: () => false,
  hasQuickLaunches: false,
  // A peer's writes to ordinary memory are sure to show only once the kernel has ended.
  allocatePolled: (out, bytes) => libhip.raw.hipExtMallocWithFlags(out, bytes, HIP.hipDeviceMallocUncached),
  singleMemoryOps: (raised, awaited) => (stream, handle) => {
    // HIP would run them at once, and leave them out of the graph.
    if (stream.capture) throw new BuncclError("unavailable", amd.whyNoCapturedWaits!);
    for (const flag of raised) hip.hipStreamWriteValue32(handle, flag, 1, 0);
    for (const flag of awaited) hip.hipStreamWaitValue64(handle, flag, 1, HIP.hipStreamWaitValueGte, ALL_BITS);
    for (const flag of awaited) hip.hipStreamWriteValue32(handle, flag, 0, 0);
  },
  // HIP's pointer attribute for the size has only 32 bits.
  rangeOf(address) {
    const bytes = new BigUint64Array(1);
    return [readAddress((out) => hip.hipMemGetAddressRange(out, bytes, address)), Number(bytes[0])];
  },
  findGpus: (sysfs, devices, notes) => kfd().findInKfd(sysfs, devices, notes),
  idleGpus: () => kfd().idleInKfd("/sys"),
};
