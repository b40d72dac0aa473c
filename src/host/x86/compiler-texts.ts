// @ts-nocheck: TypeScript takes these for modules, whatever their attribute says.
// The compiler's own text, so that the cache never gives out the code of another version.
import struct from "../struct" with { type: "text" };
import commonOperands from "../vector/operands" with { type: "text" };
import assembler from "./assembler" with { type: "text" };
import codegen from "./codegen" with { type: "text" };
import compiler from "./compiler" with { type: "text" };
import instructions from "./instructions" with { type: "text" };
import ir from "./ir" with { type: "text" };
import lower from "./lower" with { type: "text" };
import operands from "./operands" with { type: "text" };
import parser from "./parser" with { type: "text" };
import registers from "./registers" with { type: "text" };
import sources from "./sources" with { type: "text" };

export const COMPILER_TEXTS: readonly string[] = [
  struct,
  commonOperands,
  assembler,
  codegen,
  compiler,
  instructions,
  ir,
  lower,
  operands,
  parser,
  registers,
  sources,
];
