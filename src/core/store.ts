// The files that bunccl keeps for itself between runs.
import { existsSync, linkSync, mkdirSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";

export function storePath(folder: string, name: string): string {
  const home = process.env.BUNCCL_CACHE || join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "bunccl");
  return join(home, folder, name);
}

/**
 * Processes may save one file at the same moment, so each writes its own and moves it into place. Unless it `replaces`,
 * the first stays. Returns false if nothing was saved, as on a read-only or full disk.
 */
export function saveWhole(path: string, contents: Uint8Array | string, replaces: boolean): boolean {
  const draft = `${path}.${crypto.randomUUID()}`;
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
    writeFileSync(draft, contents, { mode: 0o600 });
    (replaces ? renameSync : linkSync)(draft, path);
    return true;
  } catch {
    return false;
  } finally {
    if (existsSync(draft)) rmSync(draft);
  }
}
