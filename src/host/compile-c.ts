import { cc, type FFIFunction, type Library } from "bun:ffi";
import { writeFileSync } from "node:fs";
import { SharedFile } from "./shared-file";

/**
 * Compiles C with Bun's built-in compiler, for code that is called where JavaScript cannot run. A user's machine may
 * have no headers and nothing to link with, so the source must need neither. It gets whole numbers as `macros`.
 */
export function compileC<Symbols extends Record<string, FFIFunction>>(
  source: string,
  symbols: Symbols,
  macros: readonly (readonly [string, number])[] = [],
): Library<Symbols> {
  // The compiler takes only files, and a bundled program has none.
  using file = SharedFile.create(0);
  writeFileSync(file.fd, macros.map(([name, value]) => `#define ${name} (${value}L)\n`).join("") + source);
  return cc({ source: `/proc/self/fd/${file.fd}`, flags: ["-nostdlib", "-nostdinc"], symbols });
}
