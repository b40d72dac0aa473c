import { objectionOfDriver } from "./cuda";
import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { fn } from "./signature";

const UINT = "unsigned int";

/** NVIDIA's profiling interface, for its records of what ran on the GPU. */
export const libcupti = new Library({
  name: "CUPTI",
  places: {
    override: "BUNCCL_LIBCUPTI",
    names: ["libcupti.so.13", "libcupti.so.12"],
    homes: ["CUDA_HOME"],
    wheels: ["cu13", "cuda_cupti"],
    objection: objectionOfDriver,
    extras: "extras/CUPTI/lib64",
  },
  advice: "Install CUDA 12 or 13 with CUPTI, set CUDA_HOME",
  beforeLoad: () => exportEnvironment("CUDA_"),
  functions: {
    cuptiGetVersion: fn("CUptiResult", "uint32_t*"),
    cuptiGetResultString: fn("CUptiResult", "CUptiResult", "const char**"),
    cuptiGetTimestamp: fn("CUptiResult", "uint64_t*"),
    cuptiActivityGetAttribute: fn("CUptiResult", "CUpti_ActivityAttribute", "size_t*", "void*"),
    cuptiActivitySetAttribute: fn("CUptiResult", "CUpti_ActivityAttribute", "size_t*", "void*"),
    cuptiActivityRegisterCallbacks: fn(
      "CUptiResult",
      "CUpti_BuffersCallbackRequestFunc",
      "CUpti_BuffersCallbackCompleteFunc",
    ),
    cuptiActivityEnable: fn("CUptiResult", "CUpti_ActivityKind"),
    cuptiActivityDisable: fn("CUptiResult", "CUpti_ActivityKind"),
    cuptiActivityFlushAll: fn("CUptiResult", UINT),
    cuptiActivityGetNextRecord: fn("CUptiResult", "uint8_t*", "size_t", "CUpti_Activity**"),
    cuptiActivityGetNumDroppedRecords: fn("CUptiResult", "CUcontext", UINT, "size_t*"),
  },
});

/** The enumerators of CUPTI's headers that bunccl uses, which are only some. */
export const CUPTI = {
  CUPTI_ERROR_MAX_LIMIT_REACHED: 12,
  CUPTI_ERROR_NOT_INITIALIZED: 15,
  CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: 39,
  CUPTI_ACTIVITY_KIND_MEMCPY: 1,
  CUPTI_ACTIVITY_KIND_MEMSET: 2,
  CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: 10,
  CUPTI_ACTIVITY_KIND_MEMCPY2: 22,
  CUPTI_ACTIVITY_MEMCPY_KIND_HTOD: 1,
  CUPTI_ACTIVITY_MEMCPY_KIND_DTOH: 2,
  CUPTI_ACTIVITY_MEMCPY_KIND_DTOD: 8,
  CUPTI_ACTIVITY_MEMCPY_KIND_HTOH: 9,
  CUPTI_ACTIVITY_MEMCPY_KIND_PTOP: 10,
  CUPTI_ACTIVITY_FLAG_FLUSH_FORCED: 1,
  CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE: 0,
  CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE_CDP: 1,
  CUPTI_ACTIVITY_ATTR_PROFILING_SEMAPHORE_POOL_SIZE: 3,
} as const;

/** The version of CUDA 12.3, from which CUPTI has no semaphore pool. */
export const WITHOUT_SEMAPHORES = 21;

// Each release may bring a new version of a record. From CUDA 12.0 on, they have only grown past these fields.

export const kernelRecord = {
  name: "CUpti_ActivityKernel9",
  offsets: { kind: 0, start: 16, end: 24, deviceId: 40, streamId: 48, gridX: 52, blockX: 64, name: 104 },
  sizes: { kind: 4, start: 8, end: 8, deviceId: 4, streamId: 4, gridX: 4, blockX: 4, name: 8 },
} as const;

/** The records of a copy between GPUs and of a fill have these too, except that a fill has no `copyKind`. */
export const copyRecord = {
  name: "CUpti_ActivityMemcpy5",
  offsets: { kind: 0, copyKind: 4, bytes: 8, start: 16, end: 24, deviceId: 32, streamId: 40 },
  sizes: { kind: 4, copyKind: 1, bytes: 8, start: 8, end: 8, deviceId: 4, streamId: 4 },
} as const;

/** The C++ runtime, only to spell out the kernels' names, which CUPTI gives mangled. */
export const libstdcxx = new Library({
  name: "the C++ runtime",
  places: { override: "BUNCCL_LIBSTDCXX", names: ["libstdc++.so.6"] },
  advice: "Install libstdc++",
  functions: { __cxa_demangle: fn("char*", "const char*", "char*", "size_t*", "int*") },
});
