import { existsSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { libnvrtc } from "../../ffi/nvrtc";
import { attempt } from "../core/error";
import { saveWhole, storePath } from "../core/store";
import { type Compilation, type Cubin, compileToCubin, nvrtcVersion } from "./nvrtc";

const DIGEST_BYTES = 32;

/** Compiles a kernel, or finds it on disk from an earlier run. The cache can be deleted at any time. */
export function cachedCubin(request: Compilation): Cubin {
  const compilation = { ...request, flags: [...request.flags, ...toolkitIncludes()] };
  if (readsOwnFiles(request)) return compileToCubin(compilation);

  const key = Bun.SHA256.hash(JSON.stringify([nvrtcVersion(), libnvrtc.path, compilation]), "hex");
  const path = storePath("kernels", key);
  const found = load(path);
  if (found) return found;
  const cubin = compileToCubin(compilation);
  save(path, cubin);
  return cubin;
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

/** A file is a digest of the rest, the symbol, a newline and the image. A damaged one counts as missing. */
function load(path: string): Cubin | undefined {
  const file = attempt(() => readFileSync(path));
  const body = file?.subarray(DIGEST_BYTES);
  if (!body || !file!.subarray(0, DIGEST_BYTES).equals(digest(body))) return undefined;
  const end = body.indexOf("\n");
  return { symbol: body.toString("utf8", 0, end), image: Uint8Array.from(body.subarray(end + 1)) };
}

function save(path: string, { symbol, image }: Cubin): void {
  const body = Buffer.concat([Buffer.from(`${symbol}\n`), image]);
  // A read-only or full disk costs only the time to compile again.
  saveWhole(path, Buffer.concat([digest(body), body]), true);
}

function digest(body: Uint8Array): Uint8Array {
  return new Bun.CryptoHasher("sha256").update(body).digest();
}
