import { Library } from "./library";
import { fn } from "./signature";
import { struct } from "./struct";

const UINT = "unsigned int";

/** The library behind nvidia-smi. It comes with the driver, and sees GPUs that CUDA_VISIBLE_DEVICES hides. */
export const libnvml = new Library({
  name: "NVML",
  places: { override: "BUNCCL_LIBNVML", names: ["libnvidia-ml.so.1"] },
  advice: "Install NVIDIA's driver (in a container, pass the GPU through with the utility capability)",
  functions: {
    nvmlInit_v2: fn("nvmlReturn_t"),
    nvmlShutdown: fn("nvmlReturn_t"),
    nvmlErrorString: fn("const char*", "nvmlReturn_t"),

    nvmlDeviceGetCount_v2: fn("nvmlReturn_t", "unsigned int*"),
    nvmlDeviceGetHandleByIndex_v2: fn("nvmlReturn_t", UINT, "nvmlDevice_t*"),
    nvmlDeviceGetName: fn("nvmlReturn_t", "nvmlDevice_t", "char*", UINT),
    nvmlDeviceGetUUID: fn("nvmlReturn_t", "nvmlDevice_t", "char*", UINT),
    nvmlDeviceGetPciInfo_v3: fn("nvmlReturn_t", "nvmlDevice_t", "nvmlPciInfo_t*"),
    nvmlDeviceGetCudaComputeCapability: fn("nvmlReturn_t", "nvmlDevice_t", "int*", "int*"),
    nvmlDeviceGetMaxPcieLinkGeneration: fn("nvmlReturn_t", "nvmlDevice_t", "unsigned int*"),
    nvmlDeviceGetMaxPcieLinkWidth: fn("nvmlReturn_t", "nvmlDevice_t", "unsigned int*"),
    nvmlDeviceGetComputeRunningProcesses_v3: fn("nvmlReturn_t", "nvmlDevice_t", "unsigned int*", "nvmlProcessInfo_t*"),
    nvmlDeviceGetGraphicsRunningProcesses_v3: fn("nvmlReturn_t", "nvmlDevice_t", "unsigned int*", "nvmlProcessInfo_t*"),
    nvmlDeviceGetFieldValues: fn("nvmlReturn_t", "nvmlDevice_t", "int", "nvmlFieldValue_t*"),

    nvmlDeviceGetNvLinkState: fn("nvmlReturn_t", "nvmlDevice_t", UINT, "nvmlEnableState_t*"),
    nvmlDeviceGetNvLinkRemotePciInfo_v2: fn("nvmlReturn_t", "nvmlDevice_t", UINT, "nvmlPciInfo_t*"),
    nvmlDeviceGetNvLinkRemoteDeviceType: fn("nvmlReturn_t", "nvmlDevice_t", UINT, "nvmlIntNvLinkDeviceType_t*"),
  },
});

/** The enumerators and macros of nvml.h that bunccl uses, which are only some. */
export const NVML = {
  NVML_FEATURE_ENABLED: 1,
  NVML_FI_DEV_NVLINK_GET_STATE: 165,
  NVML_NVLINK_DEVICE_TYPE_GPU: 0,
  NVML_NVLINK_DEVICE_TYPE_IBMNPU: 1,
  NVML_NVLINK_DEVICE_TYPE_SWITCH: 2,
  NVML_NVLINK_MAX_LINKS: 18,
  NVML_DEVICE_NAME_V2_BUFFER_SIZE: 96,
  NVML_DEVICE_UUID_V2_BUFFER_SIZE: 96,
} as const;

/** One query of `nvmlDeviceGetFieldValues`. Set `fieldId` and `scopeId`; `value` counts only if `nvmlReturn` is 0. */
export const nvmlFieldValue_t = struct("nvmlFieldValue_t", {
  fieldId: 4,
  scopeId: 4,
  timestamp: 8,
  latencyUsec: 8,
  valueType: 4,
  nvmlReturn: 4,
  value: 8,
});

export const nvmlProcessInfo_t = struct("nvmlProcessInfo_t", {
  pid: 4,
  usedGpuMemory: 8,
  gpuInstanceId: 4,
  computeInstanceId: 4,
});

/** Only its last field is read, which is text. */
export const nvmlPciInfo_t = { name: "nvmlPciInfo_t", size: 68, sizes: { busId: 32 }, offsets: { busId: 36 } } as const;
