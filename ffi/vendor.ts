// Whose GPUs this process uses. It is settled when a GPU library is first asked for, so a script may still set the variables.
import { existsSync } from "node:fs";
import { show, usageError } from "../src/core/error";
import type { StandIn } from "./library";

/** The interface through which GPUs are reached: NVIDIA's CUDA, or AMD's HIP. */
export type GpuVendor = "cuda" | "hip";

/** Variables and paths, most telling first: a runtime that was named, a kernel driver, and then an installation. */
const SIGNS: readonly (readonly [GpuVendor, ...string[]])[] = [
  ["cuda", "BUNCCL_LIBCUDART"],
  ["hip", "BUNCCL_LIBHIP"],
  ["cuda", "/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/libcuda.so.1"],
  ["hip", "/dev/kfd"],
  // NVIDIA's module may load on first use, and a container under WSL has none.
  ["cuda", "/usr/bin/nvidia-smi"],
  ["hip", "ROCM_PATH", "HIPLIB_HOME"],
  ["cuda", "CUDA_HOME"],
  ["hip", "/opt/rocm"],
];

const isShown = (sign: string): boolean => (sign.startsWith("/") ? existsSync(sign) : Boolean(process.env[sign]));

let chosen: GpuVendor | undefined;

export function chooseVendor(named = process.env.BUNCCL_GPU, shows = isShown): GpuVendor {
  const name = named?.trim().toLowerCase();
  if (name === "cuda" || name === "hip") return name;
  if (name) throw usageError(`BUNCCL_GPU must be cuda or hip, but got ${show(named)}.`);
  return SIGNS.find(([, ...signs]) => signs.some(shows))?.[0] ?? "cuda";
}

/** The vendor that `BUNCCL_GPU` names, or else the one whose driver is present. It never changes once asked. */
export function gpuVendor(): GpuVendor {
  chosen ??= chooseVendor();
  return chosen;
}

/** For the `standIn` of one of NVIDIA's libraries. */
export const onHip = (part: keyof typeof import("./hip").STAND_INS) => (): StandIn | undefined =>
  gpuVendor() === "hip" ? (require("./hip") as typeof import("./hip")).STAND_INS[part] : undefined;
