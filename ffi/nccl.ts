import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { fn } from "./signature";
import { struct } from "./struct";
import { keepSignalsFromUcx } from "./ucx";
import { onHip } from "./vendor";

/** Source, destination, count and type. */
const DATA = ["const void*", "void*", "size_t", "ncclDataType_t"] as const;
/** Where the call runs. */
const ON = ["ncclComm_t", "cudaStream_t"] as const;

/** NCCL 2.18 or later, or RCCL on AMD's GPUs. As it loads, the `NCCL_` variables of `process.env` are passed on to it. */
export const libnccl = new Library({
  name: "NCCL",
  places: { override: "BUNCCL_LIBNCCL", names: ["libnccl.so.2"], homes: ["NCCL_HOME", "CUDA_HOME"], wheels: ["nccl"] },
  advice: "Install NCCL 2.18 or later, set NCCL_HOME",
  beforeLoad: () => {
    // Its network plug-ins use UCX or libfabric.
    keepSignalsFromUcx();
    for (const prefix of ["NCCL_", "RCCL_", "FI_"]) exportEnvironment(prefix);
  },
  standIn: onHip("collectives"),
  functions: {
    ncclGetVersion: fn("ncclResult_t", "int*"),
    ncclGetErrorString: fn("const char*", "ncclResult_t"),
    ncclGetLastError: fn("const char*", "ncclComm_t"),
    ncclGetUniqueId: fn("ncclResult_t", "ncclUniqueId*"),
    ncclCommInitRankConfig: fn("ncclResult_t", "ncclComm_t*", "int", "ncclUniqueId", "int", "ncclConfig_t*"),
    ncclCommSplit: fn("ncclResult_t", "ncclComm_t", "int", "int", "ncclComm_t*", "ncclConfig_t*"),
    ncclCommGetAsyncError: fn("ncclResult_t", "ncclComm_t", "ncclResult_t*"),
    ncclCommCount: fn("ncclResult_t", "ncclComm_t", "int*"),
    ncclCommDestroy: fn("ncclResult_t", "ncclComm_t"),
    ncclCommAbort: fn("ncclResult_t", "ncclComm_t"),
    ncclGroupStart: fn("ncclResult_t"),
    ncclGroupEnd: fn("ncclResult_t"),

    ncclAllReduce: fn("ncclResult_t", ...DATA, "ncclRedOp_t", ...ON),
    ncclBroadcast: fn("ncclResult_t", ...DATA, "int", ...ON),
    ncclReduce: fn("ncclResult_t", ...DATA, "ncclRedOp_t", "int", ...ON),
    ncclAllGather: fn("ncclResult_t", ...DATA, ...ON),
    ncclReduceScatter: fn("ncclResult_t", ...DATA, "ncclRedOp_t", ...ON),
    ncclSend: fn("ncclResult_t", "const void*", "size_t", "ncclDataType_t", "int", ...ON),
    ncclRecv: fn("ncclResult_t", "void*", "size_t", "ncclDataType_t", "int", ...ON),

    ncclRedOpCreatePreMulSum: fn(
      "ncclResult_t",
      "ncclRedOp_t*",
      "void*",
      "ncclDataType_t",
      "ncclScalarResidence_t",
      "ncclComm_t",
    ),
    ncclRedOpDestroy: fn("ncclResult_t", "ncclRedOp_t", "ncclComm_t"),
    /** From NCCL 2.19. */
    ncclMemAlloc: fn("ncclResult_t", "void**", "size_t"),
    ncclMemFree: fn("ncclResult_t", "void*"),
    ncclCommRegister: fn("ncclResult_t", "ncclComm_t", "void*", "size_t", "void**"),
    ncclCommDeregister: fn("ncclResult_t", "ncclComm_t", "void*"),
    /** From NCCL 2.27. */
    ncclCommWindowRegister: fn("ncclResult_t", "ncclComm_t", "void*", "size_t", "ncclWindow_t*", "int"),
    ncclCommWindowDeregister: fn("ncclResult_t", "ncclComm_t", "ncclWindow_t"),
    /** From NCCL 2.28.7. */
    ncclCommRevoke: fn("ncclResult_t", "ncclComm_t", "int"),
  },
});

/** The enumerators and macros of nccl.h that bunccl uses, which are only some. */
export const NCCL = {
  ncclInvalidArgument: 4,
  ncclInvalidUsage: 5,
  ncclRemoteError: 6,
  ncclInProgress: 7,

  ncclSum: 0,
  ncclProd: 1,
  ncclMax: 2,
  ncclMin: 3,
  ncclAvg: 4,

  ncclInt8: 0,
  ncclUint8: 1,
  ncclInt32: 2,
  ncclUint32: 3,
  ncclInt64: 4,
  ncclUint64: 5,
  ncclFloat16: 6,
  ncclFloat32: 7,
  ncclFloat64: 8,
  ncclBfloat16: 9,
  ncclFloat8e4m3: 10,
  ncclFloat8e5m2: 11,

  ncclScalarHostImmediate: 1,
  NCCL_WIN_COLL_SYMMETRIC: 1,
  NCCL_WIN_REQUIRED_ALIGNMENT: 4096,

  NCCL_API_MAGIC: 0xcafebeef,
  NCCL_CONFIG_UNDEF_INT: -(2 ** 31),
} as const;

/** The fields of NCCL 2.17. Later versions read `size` and `version`, and give the rest their defaults. */
export const ncclConfig_t = struct("ncclConfig_t", {
  size: 8,
  magic: 4,
  version: 4,
  blocking: 4,
  cgaClusterSize: 4,
  minCTAs: 4,
  maxCTAs: 4,
  netName: 8,
});
