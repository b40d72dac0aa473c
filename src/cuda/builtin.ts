// bunccl's own kernels, compiled on first use.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { cachedCubin } from "./cubin-cache";
import type { Device } from "./device";
import { Module } from "./module";
import type { Compilation } from "./nvrtc";

/** The sizes that the kernels and their callers share. */
export const LIMITS = { THREADS: 512, MAX_RANKS: 32, MAX_BLOCKS: 256 } as const;

export type KernelFile = "direct.cu" | "convert.cu";

/** `kernel` is a template in the file, and `args` are its arguments: names from elements.cuh, or numbers. */
export function builtinCompilation(
  file: KernelFile,
  kernel: string,
  args: readonly (string | number)[],
  architecture: number,
): Compilation {
  const read = (name: string): string => readFileSync(join(import.meta.dir, "kernels", name), "utf8");
  return {
    source: read(file),
    name: `bunccl::${kernel}<${args.map((arg) => (typeof arg === "string" ? `bunccl::${arg}` : arg)).join(", ")}>`,
    headers: { "elements.cuh": read("elements.cuh") },
    flags: ["--std=c++17", ...Object.entries(LIMITS).map(([name, value]) => `-DBUNCCL_${name}=${value}`)],
    architecture,
  };
}

/** Loads a kernel for each device, once for each GPU. Each module belongs to the first device on its GPU. */
export function loadBuiltin(
  devices: readonly Device[],
  file: KernelFile,
  kernel: string,
  args: readonly (string | number)[],
): Module[] {
  const byOrdinal = new Map<number, Module>();
  return devices.map((device) => {
    if (!byOrdinal.has(device.ordinal)) {
      const cubin = cachedCubin(builtinCompilation(file, kernel, args, device.architecture));
      byOrdinal.set(device.ordinal, new Module(device, cubin));
    }
    return byOrdinal.get(device.ordinal)!;
  });
}
