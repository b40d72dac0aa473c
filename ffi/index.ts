// bunccl/ffi: the C libraries under their C names, unchecked. Importing this loads none of them.
export { bind } from "./bind";
export { CUDA, libcuda } from "./cuda";
export { CUDART, libcudart } from "./cudart";
export { CUPTI, libcupti } from "./cupti";
export { HIP, libhip } from "./hip";
export { exportEnvironment, LIBC, libc } from "./libc";
export { Library, type LibraryDefinition } from "./library";
export { libmpi, type MpiAbi, type MpiConstants, mpiAbi, mpiConstants } from "./mpi";
export { libnccl, NCCL, ncclConfig_t } from "./nccl";
export { libnvml, NVML, nvmlFieldValue_t, nvmlPciInfo_t } from "./nvml";
export { libnvrtc, NVRTC } from "./nvrtc";
export { type CType, type Functions, fn, type Signature } from "./signature";
export { readAddress, readInt, type Struct, struct } from "./struct";
export { libucp, UCX } from "./ucx";
export { type GpuVendor, gpuVendor } from "./vendor";
