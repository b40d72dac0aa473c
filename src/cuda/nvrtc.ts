import { libnvrtc, NVRTC } from "../../ffi/nvrtc";
import { readAddress, readInt, readString, stringArray, textOf } from "../../ffi/struct";
import { BuncclError, nativeError, show, usageError } from "../core/error";
import { type LibraryRow, vendor } from "./vendor";

/** A compute capability, such as 90, or the name of one of AMD's processors, such as "gfx942". */
export type Architecture = number | string;

/** Everything that decides what the compiler makes. */
export interface Compilation {
  readonly source: string;
  /** The kernel, as C++ names it. */
  readonly name: string;
  /** The text of each header that the source may include, by name. */
  readonly headers: Readonly<Record<string, string>>;
  readonly flags: readonly string[];
  readonly architecture: Architecture;
}

export interface Cubin {
  /** The kernel's name in the image. */
  readonly symbol: string;
  readonly image: Uint8Array;
}

function nvrtcError(name: string, status: number, advice?: string): BuncclError {
  const text = libnvrtc.raw.nvrtcGetErrorString(status) ?? "";
  const isUsers = status === NVRTC.NVRTC_ERROR_COMPILATION || status === NVRTC.NVRTC_ERROR_INVALID_OPTION;
  return nativeError(isUsers ? "usage" : "native", { function: vendor.functionName(name), status, text }, advice);
}

const nvrtc = libnvrtc.checked(nvrtcError);

export function nvrtcVersion(): string {
  // hipRTC's own number is the same in every release.
  if (vendor.id === "hip") return vendor.runtimeVersion();
  const [major, minor] = [new Int32Array(1), new Int32Array(1)];
  nvrtc.nvrtcVersion(major, minor);
  return `${major[0]}.${minor[0]}`;
}

export const compilerRow = (): LibraryRow => [
  vendor.compiler,
  libnvrtc,
  nvrtcVersion,
  "the ipc transport, plans on GPUs and your own kernels",
];

/** hipRTC aborts the process for a processor that it does not know, so the library behind it is asked first. */
function checkProcessor(processor: string): void {
  const { libcomgr } = require("../../ffi/hip") as typeof import("../../ffi/hip");
  libnvrtc.load();
  const { amd_comgr_get_isa_count, amd_comgr_get_isa_name } = libcomgr.raw;
  const nameOf = (i: number): string => readString(readAddress((out) => amd_comgr_get_isa_name(i, out)));
  const known = Array.from({ length: readAddress(amd_comgr_get_isa_count) }, (_, i) => nameOf(i));
  if (known.includes(`amdgcn-amd-amdhsa--${processor}`)) return;
  throw new BuncclError(
    "unavailable",
    `hipRTC ${nvrtcVersion()} cannot compile for this GPU (${processor}). Name a newer ROCm in ROCM_PATH.`,
  );
}

/** Throws `unavailable` unless the compiler is installed and knows this architecture. */
export function checkArchitecture(architecture: Architecture): void {
  if (typeof architecture === "string") checkProcessor(architecture);
  else checkCapability(architecture);
}

function checkCapability(architecture: number): void {
  const known = new Int32Array(readInt(nvrtc.nvrtcGetNumSupportedArchs));
  nvrtc.nvrtcGetSupportedArchs(known);
  if (known.includes(architecture)) return;
  throw new BuncclError(
    "unavailable",
    `NVRTC ${nvrtcVersion()} cannot compile for this GPU (sm_${architecture}). ` +
      `Name ${architecture < known[0]! ? "an older" : "a newer"} one in BUNCCL_LIBNVRTC.`,
  );
}

function targetFlags(architecture: Architecture, flags: readonly string[]): string[] {
  if (typeof architecture === "number") return [`--gpu-architecture=sm_${architecture}`, "--no-source-include"];
  const other = flags.find((flag) => /--(offload-arch|gpu-architecture)/.test(flag));
  if (other) throw usageError(`A kernel is compiled for its own GPU (${architecture}), so leave out ${show(other)}.`);
  return [`--offload-arch=${architecture}`];
}

/** Compiles to machine code, not PTX, so a driver older than NVRTC can load the result. It needs no GPU. */
export function compileToCubin({ source, name, headers, flags, architecture }: Compilation): Cubin {
  checkArchitecture(architecture);
  const [names, texts] = [Object.keys(headers), Object.values(headers)];
  const owner = new BigUint64Array(1);
  nvrtc.nvrtcCreateProgram(owner, source, "kernel.cu", names.length, stringArray(texts), stringArray(names));
  const program = Number(owner[0]);
  try {
    nvrtc.nvrtcAddNameExpression(program, name);
    const options = [...targetFlags(architecture, flags), ...flags];
    const status = libnvrtc.raw.nvrtcCompileProgram(program, options.length, stringArray(options));
    if (status !== 0) {
      const log = new Uint8Array(readAddress((out) => nvrtc.nvrtcGetProgramLogSize(program, out)));
      nvrtc.nvrtcGetProgramLog(program, log);
      throw nvrtcError("nvrtcCompileProgram", status, `The compiler's log for ${name}:\n${textOf(log).trimEnd()}`);
    }
    const image = new Uint8Array(readAddress((out) => nvrtc.nvrtcGetCUBINSize(program, out)));
    nvrtc.nvrtcGetCUBIN(program, image);
    return { symbol: readString(readAddress((out) => nvrtc.nvrtcGetLoweredName(program, name, out))), image };
  } finally {
    libnvrtc.raw.nvrtcDestroyProgram(owner);
  }
}
