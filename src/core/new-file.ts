import { closeSync, lstatSync, openSync, rmSync } from "node:fs";
import { show, usageError } from "./error";

/** Creates a file to write. One that exists is never replaced: as in nccl-tests, the next names are PATH.0, PATH.1. */
export function createNew(path: string): { fd: number; path: string } {
  for (let number = -1; ; number++) {
    const next = number < 0 ? path : `${path}.${number}`;
    try {
      return { fd: openSync(next, "wx"), path: next };
    } catch (error) {
      const { code, message } = error as NodeJS.ErrnoException;
      if (code !== "EEXIST") throw usageError(`Cannot write ${show(next)}: ${message}.`);
      if (number < 0 && lstatSync(path, { throwIfNoEntry: false })?.isFile() === false)
        throw usageError(`Cannot write ${show(path)}, which is not a regular file. Name a file.`);
    }
  }
}

/** Throws what `createNew` would, so that a bad name costs no run. */
export function checkCreatable(path: string): void {
  const made = createNew(path);
  closeSync(made.fd);
  rmSync(made.path);
}
