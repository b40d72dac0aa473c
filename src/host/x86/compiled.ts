// Machine code for a struct's method: from the cache, or else from the compiler.
import { cachedCode } from "../../core/code-cache";
import { mapExecutable } from "../memory";
import type { Struct } from "../struct";
import { assemble } from "./assembler";
import { compileMethod } from "./compiler";
import { COMPILER_TEXTS } from "./compiler-texts";
import type { Texts } from "./sources";

/** Returns the routine's address. It serves every instance of the class that has been linked. */
export function loadMethod(texts: Texts, owner: Struct, name: string): number {
  const key = [name, owner.layout(), ...texts.classes.values(), ...texts.others, ...COMPILER_TEXTS];
  return mapExecutable(cachedCode(key, () => assemble(compileMethod(texts, owner, name))));
}
