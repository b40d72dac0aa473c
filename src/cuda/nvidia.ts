import { CUDA, libcuda } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { exportEnvironment } from "../../ffi/libc";
import { readAddress, readInt } from "../../ffi/struct";
import type { Vendor } from "./vendor";

const versionText = (code: number): string => `${Math.floor(code / 1000)}.${(code % 1000) / 10}`;
const nvml = (): typeof import("./nvml") => require("./nvml");

export const nvidia: Vendor = {
  id: "cuda",
  name: "CUDA",
  compiler: "NVRTC",
  aCompiler: "an NVRTC",
  collectives: "NCCL",
  collectivesHome: "NCCL_HOME",
  collectivesFile: "BUNCCL_LIBNCCL",
  visibleDevicesVariable: "CUDA_VISIBLE_DEVICES",
  visibleList: () => process.env.CUDA_VISIBLE_DEVICES,
  numbering: ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"],
  advice: {
    peerAccess: "See `nvidia-smi topo -p2p r`",
    slowLink: "Check its state and errors with `nvidia-smi nvlink -s` and `-e`, and reseat the GPU or bridge.",
    oldDriver: "Update the driver, or name an older runtime in CUDA_HOME or BUNCCL_LIBCUDART.",
    awareMpi: "Some builds of Open MPI need OMPI_MCA_opal_cuda_support=1.",
    noDriver:
      "NVIDIA's driver is missing, or older than this CUDA runtime. Install or update it (in a container, pass the " +
      "GPU through), or name an older runtime in BUNCCL_LIBCUDART.",
    noGpu: "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    debugger: "compute-sanitizer",
    hidden: "Check CUDA_VISIBLE_DEVICES, and that the CUDA runtime is installed.",
  },
  isProven: true,
  sharesGpus: true,

  hasDriver: () => libcuda.isInstalled(),
  runtimeVersion: () => versionText(readInt(libcudart.raw.cudaRuntimeGetVersion)),
  driverVersion: () => versionText(readInt(libcudart.raw.cudaDriverGetVersion)),
  versions: () => ({ cuda: nvidia.runtimeVersion(), driver: nvidia.driverVersion()! }),
  libraries() {
    const { libnvml } = require("../../ffi/nvml") as typeof import("../../ffi/nvml");
    return [
      ["Driver", libcuda, () => (libcudart.isInstalled() ? `for CUDA ${nvidia.driverVersion()}` : ""), "GPUs"],
      ["CUDA runtime", libcudart, nvidia.runtimeVersion, "GPUs"],
      (require("./nvrtc") as typeof import("./nvrtc")).compilerRow(),
      ["NVML", libnvml, () => "", "finding NVLinks and idle GPUs"],
    ];
  },
  functionName: (name) => name,
  ownsFunction: (name) => name.startsWith("cu"),
  exportEnvironment: () => exportEnvironment("CUDA_"),

  attributes: {
    multiprocessors: CUDART.cudaDevAttrMultiProcessorCount,
    major: CUDART.cudaDevAttrComputeCapabilityMajor,
    minor: CUDART.cudaDevAttrComputeCapabilityMinor,
  },
  // As nvidia-smi and NVML spell it.
  formatUuid: (bytes) => `GPU-${bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-")}`,
  architectureOf: (_, capability) => capability,
  architectureName: ({ architecture }) => `sm_${architecture}`,
  hasFp8: ({ architecture }) => architecture >= 90,
  hasQuickLaunches: true,
  allocatePolled: (out, bytes) => libcudart.raw.cudaMalloc(out, bytes),
  rangeOf: (address) =>
    [CUDA.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CUDA.CU_POINTER_ATTRIBUTE_RANGE_SIZE].map((attribute) =>
      readAddress((out) => libcuda.raw.cuPointerGetAttribute(out, attribute, address)),
    ) as [number, number],
  findGpus: (_, devices, notes) => nvml().findWithNvml(devices, notes),
  idleGpus: () =>
    nvml()
      .readNvml([])
      .filter(({ isIdle }) => isIdle),
};
