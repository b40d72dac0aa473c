// bunccl's own kernels, compiled on first use. Only the launcher beside each .cu file knows its names and layouts.
import type { ElementType } from "../../core/element";
import { BuncclError, hasCode, show } from "../../core/error";
import { checkHalf, definitionOf, isArithmetic, isDefined, OPERATORS } from "../../core/operator";
import { GRANULE_BYTES, MAX_INPUTS } from "../../core/size";
import { cachedCubin } from "../cubin-cache";
import type { Device } from "../device";
import { Module } from "../module";
import type { Architecture, Compilation, Cubin } from "../nvrtc";
import { vendor } from "../vendor";
import { AMD_HEADERS, HEADERS, KERNELS, type KernelFile } from "./sources";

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

/** A defined operator, for one element type. */
interface DefinedArg {
  readonly name: string;
  readonly type: ElementType;
  readonly expression: string;
}

/** A template's arguments: names from elements.cuh, numbers, or a defined operator. */
export type Args = readonly (string | number | DefinedArg)[];

/** The two arguments that name a reduction. C++ keeps the words `and`, `or` and `xor` for itself. */
export function reductionArgs(type: ElementType, op: number): Args {
  if (isDefined(op)) {
    checkHalf(op, "gpu");
    const { name, gpu } = definitionOf(op);
    return [type.name, { name, type, expression: gpu! }];
  }
  return [type.name, isArithmetic(op) ? OPERATORS[op]! : `bit_${OPERATORS[op]}`];
}

/** The expression is outside our namespace, where `min` and `max` are operators. Each step wraps or rounds as on the host. */
function sourceOf({ type, expression }: DefinedArg): string {
  return `
using bunccl_wide = bunccl::Total<bunccl::${type.name}, bunccl::sum>::Wide;
__device__ inline bunccl::${type.accumulator.name} bunccl_apply(const bunccl_wide a, const bunccl_wide b) {
  return static_cast<bunccl::${type.accumulator.name}>(
#line 1 "gpu"
${expression}
  );
}
namespace bunccl {
struct user : Operator {
  static __device__ bunccl_wide combine(bunccl_wide a, bunccl_wide b) { return widen(bunccl_apply(a, b)); }
};
}
`;
}

const definedIn = (args: Args): DefinedArg | undefined => args.find((arg) => typeof arg === "object");

/** `kernel` is a template in the file. */
export function builtinCompilation(
  file: KernelFile,
  kernel: string,
  args: Args,
  architecture: Architecture,
): Compilation {
  const defined = definedIn(args);
  const spelt = args.map((arg) => (typeof arg === "number" ? arg : `bunccl::${arg === defined ? "user" : arg}`));
  const isAmd = vendor.id === "hip";
  // HIP would fuse even `__fmul_rn` with an addition, and so round otherwise than the host.
  const language = isAmd ? ["--std=c++17", "-ffp-contract=off"] : ["--std=c++17"];
  return {
    source: KERNELS[file] + (defined ? sourceOf(defined) : ""),
    name: `bunccl::${kernel}<${spelt.join(", ")}>`,
    headers: isAmd ? AMD_HEADERS : HEADERS,
    flags: [...language, ...Object.entries(LIMITS).map(([name, value]) => `-DBUNCCL_${name}=${value}`)],
    architecture,
  };
}

export function builtinCubin(file: KernelFile, kernel: string, args: Args, architecture: Architecture): Cubin {
  try {
    return cachedCubin(builtinCompilation(file, kernel, args, architecture));
  } catch (cause) {
    const defined = definedIn(args);
    if (!defined || !hasCode(cause, "usage")) throw cause;
    const message = `The operator ${show(defined.name)} does not compile for ${defined.type.name}. ${cause.message}`;
    throw new BuncclError("usage", message, { native: cause.native, cause });
  }
}

/** For each device, the kernels that have been loaded through it. They go when it is closed. */
const loaded = new WeakMap<Device, Map<string, Module>>();

/** Loads a kernel for each device, once for each GPU. Each module belongs to the first device on its GPU. */
export function loadBuiltin(devices: readonly Device[], file: KernelFile, kernel: string, args: Args): Module[] {
  const key = `${kernel} ${args.map((arg) => (typeof arg === "object" ? `(${arg.expression})` : arg))}`;
  return devices.map(({ ordinal }) => {
    const device = devices.find((first) => first.ordinal === ordinal)!;
    const load = (): Module => new Module(device, builtinCubin(file, kernel, args, device.target));
    return loaded.getOrInsert(device, new Map()).getOrInsertComputed(key, load);
  });
}
