// Compiled code from earlier runs. The cache can be deleted at any time.
import { closeSync, fstatSync, openSync, readFileSync } from "node:fs";
import { attempt } from "./error";
import { saveWhole, storePath } from "./store";

const DIGEST_BYTES = 32;

/** What `compile` gives, or gave for the same `key`, which holds all that it depends on. */
export function cachedCode(key: readonly string[], compile: () => Uint8Array): Buffer {
  const path = storePath("kernels", digest(...key.flatMap((part) => [part, "\0"])).toHex());
  const file = attempt(() => readOwn(path));
  // A file is a digest of the rest, and then the code. A damaged one counts as missing.
  const found = file?.subarray(DIGEST_BYTES);
  if (found && file!.subarray(0, DIGEST_BYTES).equals(digest(found))) return found;
  const code = Buffer.from(compile());
  // A read-only or full disk costs only the time to compile again.
  saveWhole(path, Buffer.concat([digest(code), code]), true);
  return code;
}

/** The folder may be one that other users can write to. */
function readOwn(path: string): Buffer | undefined {
  using cleanup = new DisposableStack();
  const fd = cleanup.adopt(openSync(path, "r"), closeSync);
  const { uid, mode } = fstatSync(fd);
  return uid === process.geteuid!() && (mode & 0o022) === 0 ? readFileSync(fd) : undefined;
}

function digest(...parts: (string | Uint8Array)[]): Uint8Array {
  return parts.reduce((hasher, part) => hasher.update(part), new Bun.CryptoHasher("sha256")).digest();
}
