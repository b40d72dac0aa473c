// CUDA's calls, with each status turned into an error that says what to do.
import { libcuda } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { readAddress, readString } from "../../ffi/struct";
import { type BuncclError, nativeError, usageError } from "../core/error";
import { vendor } from "./vendor";

/** The statuses that mean something is missing, and not that a call went wrong. */
const missing = (): Readonly<Record<number, string>> => ({
  [CUDART.cudaErrorMemoryAllocation]: "Free some GPU memory, or ask for less.",
  [CUDART.cudaErrorStubLibrary]: vendor.advice.noDriver,
  [CUDART.cudaErrorInsufficientDriver]: vendor.advice.noDriver,
  [CUDART.cudaErrorSystemDriverMismatch]: "The driver's library and its kernel module differ. Reboot, or reinstall it.",
  [CUDART.cudaErrorDevicesUnavailable]: "Another process holds the GPU in exclusive mode.",
  [CUDART.cudaErrorNoDevice]: vendor.advice.noGpu,
});

/** A kernel's fault makes every later call fail in the same way. */
let lastReported = 0;

/** The runtime, the driver and HIP number their statuses alike. */
function errorFrom(name: string, status: number, text: string): BuncclError {
  lastReported = status;
  const lack = missing()[status];
  const native = { function: vendor.functionName(name), status, text };
  if (status !== CUDART.cudaErrorIllegalAddress) return nativeError(lack ? "unavailable" : "native", native, lack);
  const advice = `A kernel faulted, and this process cannot use the GPU again. Run it under ${vendor.advice.debugger} to find which.`;
  return nativeError("native", native, advice);
}

export function cudaError(name: string, status: number): BuncclError {
  // Other libraries in this process would take the stale status for their own.
  libcudart.raw.cudaGetLastError();
  return errorFrom(name, status, libcudart.raw.cudaGetErrorString(status) ?? "");
}

export function driverError(name: string, status: number): BuncclError {
  return errorFrom(name, status, readString(readAddress((out) => libcuda.raw.cuGetErrorString(status, out))));
}

export const cudart = libcudart.checked(cudaError);
export const driver = libcuda.checked(driverError);

export function isOutOfMemory(error: unknown): error is BuncclError {
  const native = (error as BuncclError).native;
  return native?.status === CUDART.cudaErrorMemoryAllocation && vendor.ownsFunction(native.function);
}

/** Checks a call that releases something. It stays quiet about a failure that the caller has already been thrown. */
export function checkRelease(name: string, status: number): void {
  if (status !== 0 && status !== lastReported) throw cudaError(name, status);
}

let numberingInForce: (string | undefined)[] | undefined;

/** Call before counting GPUs. CUDA reads its variables on the first count, and a later change would pick the wrong GPU. */
export function fixNumbering(): void {
  libcudart.load();
  if (!numberingInForce) vendor.exportEnvironment();
  numberingInForce ??= vendor.numbering.map((name) => process.env[name]);
  const changed = vendor.numbering.find((name, i) => process.env[name] !== numberingInForce![i]);
  if (changed)
    throw usageError(
      `${changed} was changed after ${vendor.name} had started, which is too late. Set it before any GPU is counted or opened.`,
    );
}

/** The function that picks a thread's GPU, for a thread that calls by address. */
export const SET_DEVICE = "cudaSetDevice";
export const setDeviceAddress = (): number => libcudart.addressOf(SET_DEVICE);

/** The variables that limit this process to some GPUs, with their values. */
export const visibleDevices = (): [name: string, list: string][] =>
  vendor.numbering.flatMap((name) =>
    name.endsWith("VISIBLE_DEVICES") && process.env[name] !== undefined ? [[name, process.env[name]]] : [],
  );

/** Whether the user has asked for no GPU at all. HIP reads CUDA's variable only if its own is not set. */
export const areGpusHidden = (): boolean => vendor.visibleList() === "" || process.env[vendor.numbering[0]!] === "";
