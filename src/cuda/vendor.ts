// What upper layers need to know or say about the GPUs' vendor.
import { libcuda } from "../../ffi/cuda";
import { libcudart } from "../../ffi/cudart";
import { readInt } from "../../ffi/struct";
import type { Device } from "./device";
import { isReady } from "./wait";

const versionText = (code: number): string => `${Math.floor(code / 1000)}.${(code % 1000) / 10}`;

export const vendor = {
  name: "CUDA",
  compiler: "NVRTC",
  aCompiler: "an NVRTC",
  visibleDevicesVariable: "CUDA_VISIBLE_DEVICES",
  advice: {
    peerAccess: "See `nvidia-smi topo -p2p r`",
    slowLink: "Check its state and errors with `nvidia-smi nvlink -s` and `-e`, and reseat the GPU or bridge.",
    oldDriver: "Update the driver, or name an older runtime in CUDA_HOME or BUNCCL_LIBCUDART.",
    awareMpi: "Some builds of Open MPI need OMPI_MCA_opal_cuda_support=1.",
  },
  hasDriver: (): boolean => libcuda.isInstalled(),
  runtimeVersion: (): string => versionText(readInt(libcudart.raw.cudaRuntimeGetVersion)),
  /** The newest runtime that the driver supports, such as "13.0". Without a driver, that is "0.0". */
  driverVersion: (): string => versionText(readInt(libcudart.raw.cudaDriverGetVersion)),
  /** As tuning keys and results store them. */
  versions: (): Record<string, string> => ({ cuda: vendor.runtimeVersion(), driver: vendor.driverVersion() }),
  compilerVersion: (): string => (require("./nvrtc") as typeof import("./nvrtc")).nvrtcVersion(),
  libraries() {
    const { libnvrtc, libnvml } = require("../../ffi") as typeof import("../../ffi");
    return { driver: libcuda, runtime: libcudart, compiler: libnvrtc, management: libnvml };
  },
  ownsFunction: (name: string): boolean => name.startsWith("cu"),
  architectureName: ({ architecture }: Device): string => `sm_${architecture}`,
  hasFp8: ({ architecture }: Device): boolean => architecture >= 90,
  /** The function that picks a thread's GPU, for a thread that calls by address. */
  setDevice: "cudaSetDevice",
  setDeviceAddress: (): number => libcudart.addressOf("cudaSetDevice"),
  isDefaultStreamIdle(device: Device): boolean {
    device.activate();
    return isReady("cudaStreamQuery", libcudart.raw.cudaStreamQuery(0));
  },
} as const;
