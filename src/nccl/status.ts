import { libnccl, NCCL } from "../../ffi/nccl";
import { readInt } from "../../ffi/struct";
import { type ElementType, FLOAT8_FORMATS } from "../core/element";
import { type BuncclError, nativeError, usageError } from "../core/error";
import { ARITHMETIC, nameOf } from "../core/operator";
import { vendor } from "../cuda/internal";

/** For the doctor, and for the baseline that must call NCCL with nothing of ours between. */
export { libnccl, NCCL };

/** Data that is only moved goes as bytes, so every element type works. */
export const NCCL_BYTES = NCCL.ncclUint8;

export function ncclError(name: string, status: number): BuncclError {
  const { ncclGetErrorString, ncclGetLastError } = libnccl.raw;
  // That warning may be about something else, if this failure gave none.
  const text = [ncclGetErrorString(status), ncclGetLastError(0)?.trim()].filter(Boolean).join("; its last warning: ");
  const isUsage = status === NCCL.ncclInvalidArgument || status === NCCL.ncclInvalidUsage;
  const code = isUsage ? "usage" : status === NCCL.ncclRemoteError ? "peer-lost" : "native";
  return nativeError(code, { function: name, status, text }, `The library is ${libnccl.path}.`);
}

export const hasFailed = (status: number): boolean => status !== 0 && status !== NCCL.ncclInProgress;

export const nccl = libnccl.checked(ncclError);

/** The loaded NCCL's version as its code, such as 22803, and as text, such as "2.28.3". */
export function ncclVersion(): { code: number; text: string } {
  const code = readInt(nccl.ncclGetVersion);
  return { code, text: versionText(code) };
}

export const versionText = (code: number): string =>
  `${Math.floor(code / 10000)}.${Math.floor(code / 100) % 100}.${code % 100}`;

/** The same, if there is an NCCL to load. */
export const installedNccl = (): ReturnType<typeof ncclVersion> | undefined =>
  libnccl.isInstalled() ? ncclVersion() : undefined;

const TYPES: Readonly<Record<string, number | undefined>> = {
  int8: NCCL.ncclInt8,
  uint8: NCCL.ncclUint8,
  int32: NCCL.ncclInt32,
  uint32: NCCL.ncclUint32,
  int64: NCCL.ncclInt64,
  uint64: NCCL.ncclUint64,
  float16: NCCL.ncclFloat16,
  bfloat16: NCCL.ncclBfloat16,
  float32: NCCL.ncclFloat32,
  float64: NCCL.ncclFloat64,
  float8e4m3: NCCL.ncclFloat8e4m3,
  float8e5m2: NCCL.ncclFloat8e5m2,
};

const OPS = ARITHMETIC.map(
  (op) => ({ sum: NCCL.ncclSum, prod: NCCL.ncclProd, min: NCCL.ncclMin, max: NCCL.ncclMax, avg: NCCL.ncclAvg })[op],
);

/** Whether every NCCL has it, on every GPU. The 8-bit floats need 2.24, and compute capability 9.0. */
export const hasNcclType = ({ name }: ElementType): boolean => TYPES[name] !== undefined && !FLOAT8_FORMATS[name];

export function ncclType({ name }: ElementType): number {
  const type = TYPES[name];
  // RCCL has the same numbers for other 8-bit formats.
  if (type !== undefined && !(FLOAT8_FORMATS[name] && vendor.id === "hip")) return type;
  throw usageError(`${vendor.collectives} cannot reduce ${name}. A Communicator or DeviceGroup can.`);
}

/** `op` is from `operatorId`. */
export function ncclOp(op: number): number {
  const native = OPS[op];
  if (native !== undefined) return native;
  throw usageError(`NCCL has no operator "${nameOf(op)}". A Communicator or DeviceGroup has.`);
}
