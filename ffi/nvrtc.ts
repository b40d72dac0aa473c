import { dirname } from "node:path";
import { objectionOfDriver } from "./cuda";
import { Library } from "./library";
import { openLibrary } from "./loader";
import { fn } from "./signature";
import { onHip } from "./vendor";

const STRINGS = "const char* const*";

/** NVIDIA's run-time compiler, or hipRTC on AMD's GPUs. */
export const libnvrtc = new Library({
  name: "NVRTC",
  places: {
    override: "BUNCCL_LIBNVRTC",
    names: ["libnvrtc.so.13", "libnvrtc.so.12"],
    homes: ["CUDA_HOME"],
    wheels: ["cu13", "cuda_nvrtc"],
    objection: objectionOfDriver,
  },
  advice: "Install CUDA 12 or 13 with NVRTC, set CUDA_HOME",
  // NVRTC asks the loader for its builtins by name, and its folder need not be on the loader's path.
  afterLoad: (path) => {
    const builtins = new Bun.Glob("libnvrtc-builtins.so.*");
    for (const file of builtins.scanSync({ cwd: dirname(path), absolute: true })) openLibrary(file);
  },
  standIn: onHip("compiler"),
  functions: {
    nvrtcVersion: fn("nvrtcResult", "int*", "int*"),
    nvrtcGetErrorString: fn("const char*", "nvrtcResult"),
    nvrtcGetNumSupportedArchs: fn("nvrtcResult", "int*"),
    nvrtcGetSupportedArchs: fn("nvrtcResult", "int*"),
    nvrtcCreateProgram: fn("nvrtcResult", "nvrtcProgram*", "const char*", "const char*", "int", STRINGS, STRINGS),
    nvrtcDestroyProgram: fn("nvrtcResult", "nvrtcProgram*"),
    nvrtcAddNameExpression: fn("nvrtcResult", "nvrtcProgram", "const char*"),
    nvrtcCompileProgram: fn("nvrtcResult", "nvrtcProgram", "int", STRINGS),
    nvrtcGetLoweredName: fn("nvrtcResult", "nvrtcProgram", "const char*", "const char**"),
    nvrtcGetProgramLogSize: fn("nvrtcResult", "nvrtcProgram", "size_t*"),
    nvrtcGetProgramLog: fn("nvrtcResult", "nvrtcProgram", "char*"),
    nvrtcGetCUBINSize: fn("nvrtcResult", "nvrtcProgram", "size_t*"),
    nvrtcGetCUBIN: fn("nvrtcResult", "nvrtcProgram", "char*"),
  },
});

/** The two statuses that mean the source or the flags are at fault. */
export const NVRTC = { NVRTC_ERROR_INVALID_OPTION: 5, NVRTC_ERROR_COMPILATION: 6 } as const;
