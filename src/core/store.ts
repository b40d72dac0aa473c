// The files that bunccl keeps for itself between runs.
import { existsSync, linkSync, mkdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { attempt } from "./error";

/** A container's user may have none. Nothing can then be read or saved there, as /dev/null is no folder. */
export const homeFolder = (): string => attempt(homedir) ?? "/dev/null";

export function storePath(folder: string, name: string): string {
  const home = process.env.BUNCCL_CACHE || join(process.env.XDG_CACHE_HOME || join(homeFolder(), ".cache"), "bunccl");
  return join(home, folder, name);
}

/**
 * Processes may save one file at the same moment, so each writes its own and moves it into place. Unless it `replaces`,
 * the first stays, and the rest get EEXIST. A link is made whole or not at all, even over NFS.
 */
export function writeWhole(path: string, contents: Uint8Array | string, replaces: boolean): true {
  const draft = `${path}.${crypto.randomUUID()}`;
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    writeFileSync(draft, contents, { mode: 0o600 });
    (replaces ? renameSync : linkSync)(draft, path);
    return true;
  } finally {
    if (existsSync(draft)) rmSync(draft);
  }
}

/** The same, but it returns false if nothing was saved, as on a read-only or full disk. */
export const saveWhole = (...args: Parameters<typeof writeWhole>): boolean =>
  attempt(() => writeWhole(...args)) ?? false;
