// bunccl's own kernels, compiled on first use. Only the launcher beside each .cu file knows its names and layouts.
import type { ElementType } from "../../core/element";
import { isArithmetic, OPERATORS } from "../../core/operator";
import { GRANULE_BYTES, MAX_INPUTS } from "../../core/size";
import { cachedCubin } from "../cubin-cache";
import type { Device } from "../device";
import { Module } from "../module";
import type { Compilation } from "../nvrtc";
import { HEADERS, KERNELS, type KernelFile } from "./sources";

/** The sizes that the kernels and their callers share. `MAX_PACKED` arrays fill the 4 KiB of a kernel's arguments. */
export const LIMITS = {
  THREADS: 512,
  PUSH_WORDS: 4,
  PUSH_DEPTH: 4,
  MAX_RANKS: 32,
  MAX_BLOCKS: 256,
  MAX_PACKED: 250,
  MAX_INPUTS,
  GRANULE_BYTES,
} as const;

/** A template's arguments: names from elements.cuh, or numbers. */
export type Args = readonly (string | number)[];

/** The two arguments that name a reduction. C++ keeps the words `and`, `or` and `xor` for itself. */
export function reductionArgs(type: ElementType, op: number): Args {
  return [type.name, isArithmetic(op) ? OPERATORS[op]! : `bit_${OPERATORS[op]}`];
}

/** `kernel` is a template in the file. */
export function builtinCompilation(file: KernelFile, kernel: string, args: Args, architecture: number): Compilation {
  return {
    source: KERNELS[file],
    name: `bunccl::${kernel}<${args.map((arg) => (typeof arg === "string" ? `bunccl::${arg}` : arg)).join(", ")}>`,
    headers: HEADERS,
    flags: ["--std=c++17", ...Object.entries(LIMITS).map(([name, value]) => `-DBUNCCL_${name}=${value}`)],
    architecture,
  };
}

/** For each device, the kernels that have been loaded through it. They go when it is closed. */
const loaded = new WeakMap<Device, Map<string, Module>>();

/** Loads a kernel for each device, once for each GPU. Each module belongs to the first device on its GPU. */
export function loadBuiltin(devices: readonly Device[], file: KernelFile, kernel: string, args: Args): Module[] {
  return devices.map(({ ordinal }) => {
    const device = devices.find((first) => first.ordinal === ordinal)!;
    const load = (): Module =>
      new Module(device, cachedCubin(builtinCompilation(file, kernel, args, device.architecture)));
    return loaded.getOrInsert(device, new Map()).getOrInsertComputed(`${kernel} ${args}`, load);
  });
}
