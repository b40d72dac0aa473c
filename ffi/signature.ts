// Functions are declared with their C types, so that a test can hold each one against its header.
import { FFIType } from "bun:ffi";

/** How each named C type travels. Sizes go as `ptr`, which bun:ffi passes five times faster than `u64`. */
export const SCALARS = {
  void: "void",
  int: "i32",
  "unsigned int": "u32",
  long: FFIType.i64_fast,
  "unsigned long long": "ptr",
  size_t: "ptr",
  uint32_t: "u32",
  uint64_t: FFIType.i64_fast,
  off_t: "ptr",
  pid_t: "i32",
  ssize_t: FFIType.i64_fast,
  socklen_t: "u32",
  nfds_t: "ptr",
  pthread_t: "ptr",
  /** A C function that a new thread starts in. */
  "std::add_pointer_t<void*(void*)>": "ptr",
  double: "f64",
  "const char*": "cstring",
  /** A pointer that is always given as an array, which is quicker. */
  "typed array": "buffer",

  cudaError_t: "i32",
  cudaDeviceAttr: "i32",
  cudaMemcpyKind: "i32",
  cudaStream_t: "ptr",
  cudaEvent_t: "ptr",
  cudaGraph_t: "ptr",
  cudaGraphExec_t: "ptr",
  cudaStreamCaptureMode: "i32",

  CUresult: "i32",
  CUdevice: "i32",
  CUpointer_attribute: "i32",
  CUfunction_attribute: "i32",
  CUdeviceptr: "ptr",
  CUmodule: "ptr",
  CUfunction: "ptr",
  CUstream: "ptr",
  CUcontext: "ptr",
  CUgraph: "ptr",
  CUgraphNode: "ptr",
  CUgraphExec: "ptr",

  CUptiResult: "i32",
  CUpti_ActivityKind: "i32",
  CUpti_ActivityAttribute: "i32",
  CUpti_BuffersCallbackRequestFunc: "ptr",
  CUpti_BuffersCallbackCompleteFunc: "ptr",

  hipError_t: "i32",
  hipStream_t: "ptr",
  amd_comgr_status_t: "i32",

  nvmlReturn_t: "i32",
  nvmlDevice_t: "ptr",

  nvrtcResult: "i32",
  nvrtcProgram: "ptr",

  ncclResult_t: "i32",
  ncclDataType_t: "i32",
  ncclRedOp_t: "i32",
  ncclScalarResidence_t: "i32",
  ncclComm_t: "ptr",
  ncclWindow_t: "ptr",

  ucs_status_t: "i8",
  ucs_status_ptr_t: FFIType.i64_fast,
  ucp_tag_t: FFIType.i64_fast,
  ucp_context_h: "ptr",
  ucp_worker_h: "ptr",
  ucp_ep_h: "ptr",

  // MPICH's handles are ints. Each takes a whole register or stack slot, so a pointer's place serves for both.
  MPI_Comm: "ptr",
  MPI_Datatype: "ptr",
  MPI_Group: "ptr",
  MPI_Op: "ptr",
  MPI_Errhandler: "ptr",
} as const;

/** The size of each struct that a function takes by value. */
export const BY_VALUE = {
  ncclUniqueId: 128,
  cudaIpcMemHandle_t: 64,
  cudaIpcEventHandle_t: 64,
} as const;

/** A type as the header spells it. `const char*` is a string, and other pointers are addresses or typed arrays. */
export type CType = keyof typeof SCALARS | keyof typeof BY_VALUE | `${string}*`;

/** A C function's types, as `fn` gives them. */
export interface Signature {
  readonly returns: CType;
  readonly args: readonly CType[];
  /** For a variadic function, how many of `args` its declaration names. */
  readonly fixed?: number;
  /** Drops the result. Turning a pointer into a number costs more than a short call. */
  readonly discards?: true;
}

export type Signatures = Readonly<Record<string, Signature>>;

/** Declares a C function: its return type, then its parameters. */
export function fn<const R extends CType, const A extends readonly CType[]>(
  returns: R,
  ...args: A
): { readonly returns: R; readonly args: A } {
  return { returns, args };
}

/** An address, or an array that C reads or writes during the call. */
export type PointerArgument = number | NodeJS.TypedArray | null;

type Argument<T extends CType> = T extends keyof typeof BY_VALUE
  ? Uint8Array
  : T extends "typed array"
    ? NodeJS.TypedArray
    : T extends "const char*"
      ? string | null
      : T extends `${string}*`
        ? PointerArgument
        : number;

type Result<T extends CType> = T extends "void"
  ? undefined
  : T extends "const char*"
    ? string | null
    : T extends `${string}*`
      ? number | null
      : number;

type Arguments<A extends readonly CType[]> = { -readonly [I in keyof A]: Argument<A[I]> };

/** The callable form of a table of signatures. */
export type Functions<S extends Signatures> = {
  readonly [Name in keyof S]: (
    ...args: Arguments<S[Name]["args"]>
  ) => S[Name] extends { discards: true } ? undefined : Result<S[Name]["returns"]>;
};

export function ffiTypeOf(type: CType): (typeof SCALARS)[keyof typeof SCALARS] {
  return type in SCALARS ? SCALARS[type as keyof typeof SCALARS] : "ptr";
}
