import { libnvrtc, NVRTC } from "../../ffi/nvrtc";
import { readAddress, readInt, readString, stringArray, textOf } from "../../ffi/struct";
import { BuncclError, nativeError } from "../core/error";

/** Everything that decides what the compiler makes. */
export interface Compilation {
  readonly source: string;
  /** The kernel, as C++ names it. */
  readonly name: string;
  /** The text of each header that the source may include, by name. */
  readonly headers: Readonly<Record<string, string>>;
  readonly flags: readonly string[];
  /** The compute capability, such as 90. */
  readonly architecture: number;
}

export interface Cubin {
  /** The kernel's name in the image. */
  readonly symbol: string;
  readonly image: Uint8Array;
}

function nvrtcError(name: string, status: number, advice?: string): BuncclError {
  const text = libnvrtc.raw.nvrtcGetErrorString(status) ?? "";
  const isUsers = status === NVRTC.NVRTC_ERROR_COMPILATION || status === NVRTC.NVRTC_ERROR_INVALID_OPTION;
  return nativeError(isUsers ? "usage" : "native", { function: name, status, text }, advice);
}

const nvrtc = libnvrtc.checked(nvrtcError);

export function nvrtcVersion(): string {
  const [major, minor] = [new Int32Array(1), new Int32Array(1)];
  nvrtc.nvrtcVersion(major, minor);
  return `${major[0]}.${minor[0]}`;
}

/** Throws `unavailable` unless NVRTC is installed and knows this compute capability. */
export function checkArchitecture(architecture: number): void {
  const known = new Int32Array(readInt(nvrtc.nvrtcGetNumSupportedArchs));
  nvrtc.nvrtcGetSupportedArchs(known);
  if (known.includes(architecture)) return;
  throw new BuncclError(
    "unavailable",
    `NVRTC ${nvrtcVersion()} cannot compile for this GPU (sm_${architecture}). ` +
      `Name ${architecture < known[0]! ? "an older" : "a newer"} one in BUNCCL_LIBNVRTC.`,
  );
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
    const options = [`--gpu-architecture=sm_${architecture}`, "--no-source-include", ...flags];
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
