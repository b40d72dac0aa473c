// Compiles a method of a `Struct`, and all that it calls, from its TypeScript. An algorithm is thus written once, and is as
// quick in its first call as in its millionth. It takes:
//
// - whole numbers and booleans, with the usual operators. `/` must be exact unless Math.floor or Math.ceil is around it, and
//   shifts are by constants. Math.min and Math.max take two arguments;
// - `const`, `let`, `if`, `for`, `while`, `continue` and `return`;
// - a struct's variables and readonly fields, and the elements of an Int32Array or a Float64Array in one;
// - calls of its methods, getters and native functions, and the files' own constants and functions. A default argument is a number
//   or a field;
// - `throw`, which makes the whole routine return 0. The caller then runs the same TypeScript, which throws.

import type { Struct } from "../struct";
import type { Routine } from "./assembler";
import { FunctionEmitter } from "./codegen";
import { lower } from "./lower";
import { type JumpLabel, label } from "./operands";
import { type Definition, Sources, type Texts } from "./sources";

/** The routine takes the struct's `ints`, and then the method's arguments, which must not be negative. */
export function compileMethod(texts: Texts, owner: Struct, name: string): Routine {
  const sources = new Sources(texts);
  return (asm) => {
    const [labels, thrown] = [new Map<Definition, JumpLabel>(), label()];
    const unit = {
      sources,
      thrown,
      labelOf: (definition: Definition) => labels.getOrInsertComputed(definition, label),
    };
    new FunctionEmitter(asm, lower(unit, sources.method(owner, name))).emit(thrown);
    // The map grows as calls are met.
    for (const [definition, start] of labels) {
      asm(start);
      new FunctionEmitter(asm, lower(unit, definition)).emit();
    }
  };
}
