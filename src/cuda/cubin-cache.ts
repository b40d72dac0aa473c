import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { libnvrtc } from "../../ffi/nvrtc";
import { cachedCode } from "../core/code-cache";
import { type Compilation, type Cubin, compileToCubin, nvrtcVersion } from "./nvrtc";

/** Compiles a kernel, or finds it on disk from an earlier run. */
export function cachedCubin(request: Compilation): Cubin {
  const compilation = { ...request, flags: [...request.flags, ...toolkitIncludes()] };
  if (readsOwnFiles(request)) return compileToCubin(compilation);

  const code = cachedCode([JSON.stringify([nvrtcVersion(), libnvrtc.path, compilation])], () => {
    const { symbol, image } = compileToCubin(compilation);
    return Buffer.concat([Buffer.from(`${symbol}\n`), image]);
  });
  const end = code.indexOf("\n");
  return { symbol: code.toString("utf8", 0, end), image: Uint8Array.from(code.subarray(end + 1)) };
}

/** Lets users' kernels include cuda_fp16.h and the like, if headers are installed beside NVRTC. */
function toolkitIncludes(): string[] {
  const include = join(dirname(libnvrtc.path), "..", "include");
  return [include, join(include, "cccl")].filter((folder) => existsSync(folder)).map((folder) => `-I${folder}`);
}

/** The key cannot cover a user's header on disk, and an edit to one must not leave the old kernel running. */
function readsOwnFiles({ source, headers, flags }: Compilation): boolean {
  return (
    flags.some((flag) => /^\s*(-I|--?(pre-)?include)/.test(flag)) ||
    [source, ...Object.values(headers)].some((text) => /#\s*include\s*(["<][./]|\w)/.test(text))
  );
}
