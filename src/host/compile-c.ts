import { cc, type FFIFunction, type Library } from "bun:ffi";
import { writeFileSync } from "node:fs";
import { SharedFile } from "./shared-file";

/**
 * Compiles C with Bun's built-in compiler, for code that is called where JavaScript cannot run. A user's machine may
 * have no headers and nothing to link with, so the source must need neither.
 */
export function compileC<Symbols extends Record<string, FFIFunction>>(
  source: string,
  symbols: Symbols,
): Library<Symbols> {
  // The compiler takes only files, and a bundled program has none.
  using file = SharedFile.create(0);
  writeFileSync(file.fd, source);
  return cc({ source: `/proc/self/fd/${file.fd}`, flags: ["-nostdlib", "-nostdinc"], symbols });
}
