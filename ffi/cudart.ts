import { objectionOfDriver } from "./cuda";
import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { fn } from "./signature";
import { onHip } from "./vendor";

/** The CUDA runtime, or HIP's on AMD's GPUs. Only calls that are the same in versions 12 and 13 are declared. */
export const libcudart = new Library({
  name: "the CUDA runtime",
  places: {
    override: "BUNCCL_LIBCUDART",
    names: ["libcudart.so.13", "libcudart.so.12"],
    homes: ["CUDA_HOME"],
    wheels: ["cu13", "cuda_runtime"],
    objection: objectionOfDriver,
  },
  advice: "Install CUDA 12 or 13, set CUDA_HOME",
  beforeLoad: () => exportEnvironment("CUDA_"),
  standIn: onHip("runtime"),
  functions: {
    cudaRuntimeGetVersion: fn("cudaError_t", "int*"),
    cudaDriverGetVersion: fn("cudaError_t", "int*"),
    cudaGetLastError: fn("cudaError_t"),
    cudaGetErrorString: fn("const char*", "cudaError_t"),

    cudaGetDeviceCount: fn("cudaError_t", "int*"),
    cudaSetDevice: fn("cudaError_t", "int"),
    cudaDeviceGetAttribute: fn("cudaError_t", "int*", "cudaDeviceAttr", "int"),
    cudaDeviceGetPCIBusId: fn("cudaError_t", "char*", "int", "int"),
    cudaDeviceCanAccessPeer: fn("cudaError_t", "int*", "int", "int"),
    cudaDeviceDisablePeerAccess: fn("cudaError_t", "int"),
    cudaDeviceEnablePeerAccess: fn("cudaError_t", "int", "unsigned int"),

    cudaMalloc: fn("cudaError_t", "void**", "size_t"),
    cudaFree: fn("cudaError_t", "void*"),
    cudaMemGetInfo: fn("cudaError_t", "size_t*", "size_t*"),
    cudaHostRegister: fn("cudaError_t", "void*", "size_t", "unsigned int"),
    cudaHostUnregister: fn("cudaError_t", "void*"),
    cudaHostGetDevicePointer: fn("cudaError_t", "void**", "void*", "unsigned int"),
    cudaMemcpyAsync: fn("cudaError_t", "void*", "const void*", "size_t", "cudaMemcpyKind", "cudaStream_t"),
    cudaMemsetAsync: fn("cudaError_t", "void*", "int", "size_t", "cudaStream_t"),

    cudaStreamCreateWithFlags: fn("cudaError_t", "cudaStream_t*", "unsigned int"),
    cudaStreamDestroy: fn("cudaError_t", "cudaStream_t"),
    cudaStreamQuery: fn("cudaError_t", "cudaStream_t"),
    cudaStreamWaitEvent: fn("cudaError_t", "cudaStream_t", "cudaEvent_t", "unsigned int"),

    cudaEventCreateWithFlags: fn("cudaError_t", "cudaEvent_t*", "unsigned int"),
    cudaEventDestroy: fn("cudaError_t", "cudaEvent_t"),
    cudaEventRecord: fn("cudaError_t", "cudaEvent_t", "cudaStream_t"),
    cudaEventQuery: fn("cudaError_t", "cudaEvent_t"),
    cudaEventSynchronize: fn("cudaError_t", "cudaEvent_t"),
    cudaEventElapsedTime: fn("cudaError_t", "float*", "cudaEvent_t", "cudaEvent_t"),

    cudaIpcGetMemHandle: fn("cudaError_t", "cudaIpcMemHandle_t*", "void*"),
    cudaIpcOpenMemHandle: fn("cudaError_t", "void**", "cudaIpcMemHandle_t", "unsigned int"),
    cudaIpcCloseMemHandle: fn("cudaError_t", "void*"),
    cudaIpcGetEventHandle: fn("cudaError_t", "cudaIpcEventHandle_t*", "cudaEvent_t"),
    cudaIpcOpenEventHandle: fn("cudaError_t", "cudaEvent_t*", "cudaIpcEventHandle_t"),

    cudaStreamBeginCapture: fn("cudaError_t", "cudaStream_t", "cudaStreamCaptureMode"),
    cudaStreamEndCapture: fn("cudaError_t", "cudaStream_t", "cudaGraph_t*"),
    cudaGraphInstantiateWithFlags: fn("cudaError_t", "cudaGraphExec_t*", "cudaGraph_t", "unsigned long long"),
    cudaGraphUpload: fn("cudaError_t", "cudaGraphExec_t", "cudaStream_t"),
    cudaGraphLaunch: fn("cudaError_t", "cudaGraphExec_t", "cudaStream_t"),
    cudaGraphDestroy: fn("cudaError_t", "cudaGraph_t"),
    cudaGraphExecDestroy: fn("cudaError_t", "cudaGraphExec_t"),
  },
});

/** The enumerators and flags of the runtime's headers that bunccl uses, which are only some. */
export const CUDART = {
  cudaErrorMemoryAllocation: 2,
  cudaErrorStubLibrary: 34,
  cudaErrorInsufficientDriver: 35,
  cudaErrorDevicesUnavailable: 46,
  cudaErrorNoDevice: 100,
  cudaErrorNotReady: 600,
  cudaErrorIllegalAddress: 700,
  cudaErrorPeerAccessAlreadyEnabled: 704,
  cudaErrorSystemDriverMismatch: 803,

  cudaDevAttrMultiProcessorCount: 16,
  cudaDevAttrComputeCapabilityMajor: 75,
  cudaDevAttrComputeCapabilityMinor: 76,

  cudaMemcpyDefault: 4,
  cudaStreamNonBlocking: 1,
  cudaEventDisableTiming: 2,
  cudaEventInterprocess: 4,
  cudaIpcMemLazyEnablePeerAccess: 1,
  cudaStreamCaptureModeRelaxed: 2,
  cudaHostRegisterPortable: 1,
  cudaHostRegisterMapped: 2,
} as const;
