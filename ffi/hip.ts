// AMD's libraries. They take CUDA's calls under other names, so only what differs is declared here.
import { dirname, join } from "node:path";
import { exportEnvironment } from "./libc";
import { Library, type StandIn } from "./library";
import { libnvrtc } from "./nvrtc";
import type { LibraryPlaces } from "./search";
import { fn } from "./signature";

const IN_ROCM = { homes: ["ROCM_PATH", "HIPLIB_HOME"], program: "hipcc", usualRoot: "/opt/rocm" } as const;

const placesOf = (override: string, ...names: string[]): LibraryPlaces => ({ override, names, ...IN_ROCM });

/** Passes the variables of `process.env` on to HIP, and to the ROCr runtime below it. */
export function exportHipEnvironment(): void {
  // Streams share 4 hardware queues by default, and a kernel that waits for one behind it in its queue never ends.
  process.env.GPU_MAX_HW_QUEUES ||= "16";
  // Without this, RCCL 7 may refuse to start on an MI300 or MI350 with older firmware.
  process.env.HSA_NO_SCRATCH_RECLAIM ||= "1";
  for (const prefix of ["HIP_", "ROCR_", "HSA_", "AMD_", "GPU_", "CUDA_"]) exportEnvironment(prefix);
}

/** Only HIP 6 and later have the probe. */
const RUNTIME = {
  name: "the HIP runtime",
  places: placesOf("BUNCCL_LIBHIP", "libamdhip64.so.7", "libamdhip64.so.6"),
  advice: "Install ROCm 6 or later, set ROCM_PATH",
  beforeLoad: exportHipEnvironment,
  probe: "hipGetDevicePropertiesR0600",
};

/** The rest of the driver's calls are missing from HIP, or mean something else there. */
const DRIVER_CALLS: Readonly<Record<string, string>> = {
  cuGetErrorString: "hipDrvGetErrorString",
  cuDeviceGet: "hipDeviceGet",
  cuDeviceGetName: "hipDeviceGetName",
  cuDeviceGetUuid_v2: "hipDeviceGetUuid",
  cuPointerGetAttributes: "hipDrvPointerGetAttributes",
  cuPointerGetAttribute: "hipPointerGetAttribute",
  cuModuleLoadData: "hipModuleLoadData",
  cuModuleUnload: "hipModuleUnload",
  cuModuleGetFunction: "hipModuleGetFunction",
  cuLaunchKernel: "hipModuleLaunchKernel",
};

/** What takes the place of each of NVIDIA's libraries. */
export const STAND_INS = {
  runtime: { ...RUNTIME, symbolOf: (name) => name.replace(/^cuda/, "hip") },
  driver: { ...RUNTIME, symbolOf: (name) => DRIVER_CALLS[name] },
  compiler: {
    name: "hipRTC",
    places: placesOf("BUNCCL_LIBHIPRTC", "libhiprtc.so.7", "libhiprtc.so.6"),
    advice: RUNTIME.advice,
    afterLoad: undefined,
    symbolOf: (name) => (name.endsWith("Archs") ? undefined : name.replace(/^nv/, "hip").replace("CUBIN", "Code")),
  },
  collectives: {
    name: "RCCL",
    places: placesOf("BUNCCL_LIBRCCL", "librccl.so.1"),
    advice: "Install RCCL from ROCm 6 or later, set ROCM_PATH",
    symbolOf: (name) => (/Window|Revoke/.test(name) ? undefined : name),
  },
} satisfies Record<string, StandIn>;

/** The calls of the HIP runtime that have no equal in CUDA. */
export const libhip = new Library({
  ...RUNTIME,
  functions: {
    hipGetDevicePropertiesR0600: fn("hipError_t", "hipDeviceProp_t*", "int"),
    hipExtMallocWithFlags: fn("hipError_t", "void**", "size_t", "unsigned int"),
    hipMemGetAddressRange: fn("hipError_t", "hipDeviceptr_t*", "size_t*", "void*"),
    hipStreamWriteValue32: fn("hipError_t", "hipStream_t", "void*", "uint32_t", "unsigned int"),
    hipStreamWaitValue64: fn("hipError_t", "hipStream_t", "void*", "uint64_t", "unsigned int", "uint64_t"),
  },
});

/** The enumerators and flags of HIP 6 that CUDA lacks, or numbers otherwise. */
export const HIP = {
  hipDeviceAttributeComputeCapabilityMajor: 23,
  hipDeviceAttributeComputeCapabilityMinor: 61,
  hipDeviceAttributeMultiprocessorCount: 63,
  hipDeviceMallocUncached: 3,
  hipStreamWaitValueGte: 0,
} as const;

/** Only one field is read, which is text. */
export const hipDeviceProp_t = {
  name: "hipDeviceProp_t",
  size: 1472,
  sizes: { gcnArchName: 256 },
  offsets: { gcnArchName: 1160 },
} as const;

const COMGR_FILES = ["libamd_comgr.so.3", "libamd_comgr.so.2"];

/** The compiler behind hipRTC. Unlike hipRTC, it can list the architectures that it knows. */
export const libcomgr = new Library({
  name: "AMD's code object manager",
  places: {
    override: "BUNCCL_LIBCOMGR",
    names: COMGR_FILES,
    search: () => [...COMGR_FILES.map((file) => join(dirname(libnvrtc.path), file)), ...COMGR_FILES],
  },
  advice: "Install comgr from the same ROCm as hipRTC",
  functions: {
    amd_comgr_get_isa_count: fn("amd_comgr_status_t", "size_t*"),
    amd_comgr_get_isa_name: fn("amd_comgr_status_t", "size_t", "const char**"),
  },
});
