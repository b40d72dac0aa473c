import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { fn } from "./signature";
import { readInt, struct } from "./struct";
import { onHip } from "./vendor";

const UINT = "unsigned int";
const NODE = "const CUDA_KERNEL_NODE_PARAMS*";

/** The CUDA driver, for the few things that the runtime lacks or changed between versions. On AMD's GPUs, HIP takes the calls that it has. */
export const libcuda = new Library({
  name: "the NVIDIA driver",
  places: { override: "BUNCCL_LIBCUDA", names: ["libcuda.so.1"] },
  advice: "Install NVIDIA's driver (in a container, pass the GPU through)",
  beforeLoad: () => exportEnvironment("CUDA_"),
  standIn: onHip("driver"),
  functions: {
    cuGetErrorString: fn("CUresult", "CUresult", "const char**"),
    cuDriverGetVersion: fn("CUresult", "int*"),
    cuDeviceGet: fn("CUresult", "CUdevice*", "int"),
    cuDeviceGetName: fn("CUresult", "char*", "int", "CUdevice"),
    cuDeviceGetUuid_v2: fn("CUresult", "CUuuid*", "CUdevice"),
    cuDevicePrimaryCtxGetState: fn("CUresult", "CUdevice", "unsigned int*", "int*"),
    cuPointerGetAttributes: fn("CUresult", "unsigned int", "CUpointer_attribute*", "void**", "CUdeviceptr"),
    cuPointerGetAttribute: fn("CUresult", "void*", "CUpointer_attribute", "CUdeviceptr"),
    cuStreamBatchMemOp_v2: fn("CUresult", "CUstream", UINT, "CUstreamBatchMemOpParams*", UINT),

    cuModuleLoadData: fn("CUresult", "CUmodule*", "const void*"),
    cuModuleUnload: fn("CUresult", "CUmodule"),
    cuModuleGetFunction: fn("CUresult", "CUfunction*", "CUmodule", "const char*"),
    cuFuncSetAttribute: fn("CUresult", "CUfunction", "CUfunction_attribute", "int"),
    /** From CUDA 12.4. */
    cuFuncGetParamInfo: fn("CUresult", "CUfunction", "size_t", "size_t*", "size_t*"),
    cuLaunchKernel: fn(
      "CUresult",
      "CUfunction",
      UINT,
      UINT,
      UINT,
      UINT,
      UINT,
      UINT,
      UINT,
      "CUstream",
      "void**",
      "void**",
    ),
    cuGraphCreate: fn("CUresult", "CUgraph*", UINT),
    cuGraphAddKernelNode_v2: fn("CUresult", "CUgraphNode*", "CUgraph", "const CUgraphNode*", "size_t", NODE),
    cuGraphExecKernelNodeSetParams_v2: fn("CUresult", "CUgraphExec", "CUgraphNode", NODE),
    cuLaunchKernelEx: fn("CUresult", "const CUlaunchConfig*", "CUfunction", "void**", "void**"),
  },
});

/** A driver runs no toolkit library of a later major version, nor what its compiler makes. Asking starts no GPU. */
export function objectionOfDriver(file: string): string | undefined {
  const version = libcuda.isInstalled() ? readInt(libcuda.raw.cuDriverGetVersion) : 0;
  const [major, needed] = [Math.floor(version / 1000), Number(file.split(".").at(-1))];
  if (major === 0 || needed <= major) return undefined;
  return `passed over, as NVIDIA's driver here runs CUDA ${major} and not ${needed}. Update it, or install CUDA ${major}`;
}

/** The enumerators of cuda.h that bunccl uses, which are only some. */
export const CUDA = {
  CU_MEMORYTYPE_DEVICE: 2,
  CU_POINTER_ATTRIBUTE_MEMORY_TYPE: 2,
  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: 9,
  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: 11,
  CU_POINTER_ATTRIBUTE_RANGE_SIZE: 12,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: 8,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: 6,
  CU_STREAM_MEM_OP_WRITE_VALUE_32: 2,
  CU_STREAM_MEM_OP_WAIT_VALUE_64: 4,
  CU_STREAM_WAIT_VALUE_GEQ: 0,
} as const;

export const launchConfig = struct("CUlaunchConfig", {
  gridDimX: 4,
  gridDimY: 4,
  gridDimZ: 4,
  blockDimX: 4,
  blockDimY: 4,
  blockDimZ: 4,
  sharedMemBytes: 4,
  hStream: 8,
  attrs: 8,
  numAttrs: 4,
});

export const kernelNodeParams = struct("CUDA_KERNEL_NODE_PARAMS", {
  func: 8,
  gridDimX: 4,
  gridDimY: 4,
  gridDimZ: 4,
  blockDimX: 4,
  blockDimY: 4,
  blockDimZ: 4,
  sharedMemBytes: 4,
  kernelParams: 8,
  extra: 8,
  kern: 8,
  ctx: 8,
});

/** A `CUlaunchAttribute` has its number, and then a union of values. */
export const LAUNCH_ATTRIBUTE = { bytes: 72, valueOffset: 8 } as const;

/** The size of one stream memory operation. */
export const MEM_OP_BYTES = 48;

/** A wait. A write has the same fields. */
export const waitValueParams = struct("CUstreamBatchMemOpParams::CUstreamMemOpWaitValueParams_st", {
  operation: 4,
  address: 8,
  value64: 8,
  flags: 4,
});
