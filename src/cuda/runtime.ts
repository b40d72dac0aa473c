// CUDA's calls, with each status turned into an error that says what to do.
import { libcuda } from "../../ffi/cuda";
import { CUDART, libcudart } from "../../ffi/cudart";
import { exportEnvironment } from "../../ffi/libc";
import { readAddress, readString } from "../../ffi/struct";
import { type BuncclError, nativeError, usageError } from "../core/error";

const DRIVER_ADVICE =
  "NVIDIA's driver is missing, or older than this CUDA runtime. Install or update it (in a container, pass the " +
  "GPU through), or name an older runtime in BUNCCL_LIBCUDART.";

/** The statuses that mean something is missing, and not that a call went wrong. */
const MISSING: Readonly<Record<number, string>> = {
  [CUDART.cudaErrorMemoryAllocation]: "Free some GPU memory, or ask for less.",
  [CUDART.cudaErrorStubLibrary]: DRIVER_ADVICE,
  [CUDART.cudaErrorInsufficientDriver]: DRIVER_ADVICE,
  [CUDART.cudaErrorSystemDriverMismatch]: "The driver's library and its kernel module differ. Reboot, or reinstall it.",
  [CUDART.cudaErrorDevicesUnavailable]: "Another process holds the GPU in exclusive mode.",
  [CUDART.cudaErrorNoDevice]: "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
};

const FAULT_ADVICE =
  "A kernel faulted, and this process cannot use the GPU again. Run it under compute-sanitizer to find which.";

/** A kernel's fault makes every later call fail in the same way. */
let lastReported = 0;

/** The runtime and the driver number their statuses alike. */
function errorFrom(name: string, status: number, text: string): BuncclError {
  lastReported = status;
  const advice = MISSING[status] ?? (status === CUDART.cudaErrorIllegalAddress ? FAULT_ADVICE : undefined);
  return nativeError(status in MISSING ? "unavailable" : "native", { function: name, status, text }, advice);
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
  return native?.status === CUDART.cudaErrorMemoryAllocation && native.function.startsWith("cu");
}

/** Checks a call that releases something. It stays quiet about a failure that the caller has already been thrown. */
export function checkRelease(name: string, status: number): void {
  if (status !== 0 && status !== lastReported) throw cudaError(name, status);
}

/** A GPU's 16 bytes, as nvidia-smi and NVML spell them. */
export function formatUuid(bytes: Uint8Array): string {
  return `GPU-${bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-")}`;
}

/** The variables that decide what each GPU's number means. */
const NUMBERING = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"];
let numberingInForce: (string | undefined)[] | undefined;

/** Call before counting GPUs. CUDA reads its variables on the first count, and a later change would pick the wrong GPU. */
export function fixNumbering(): void {
  libcudart.load();
  if (!numberingInForce) exportEnvironment("CUDA_");
  numberingInForce ??= NUMBERING.map((name) => process.env[name]);
  const changed = NUMBERING.find((name, i) => process.env[name] !== numberingInForce![i]);
  if (changed)
    throw usageError(
      `${changed} was changed after CUDA had started, which is too late. Set it before any GPU is counted or opened.`,
    );
}
