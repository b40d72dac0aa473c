import { openSync } from "node:fs";
import { BuncclError, show } from "./error";

/** Opens a file that did not exist: `path`, or else the first free of `path.0`, `path.1` and so on. */
export function createNew(path: string): { fd: number; path: string } {
  for (let tries = 0; ; tries++) {
    const free = tries === 0 ? path : `${path}.${tries - 1}`;
    try {
      return { fd: openSync(free, "wx"), path: free };
    } catch (cause) {
      if ((cause as NodeJS.ErrnoException).code === "EEXIST") continue;
      throw new BuncclError("usage", `Cannot write ${show(path)}: ${(cause as Error).message}.`, { cause });
    }
  }
}
