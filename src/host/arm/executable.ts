// Making arm64 code callable. Its instruction caches do not follow stores, as x86-64's do.
import { bind } from "../../../ffi/bind";
import { type Functions, fn, type Signature } from "../../../ffi/signature";
import { mapExecutable } from "../memory";
import { label } from "../vector/operands";
import { assemble, type Routine } from "./assembler";
import { x0, x1, x2, x3, x4, x5 } from "./operands";

/** `(start, end)` cleans the data cache and invalidates the instruction caches. `start` must begin a cache line. */
export const flushRoutine: Routine = (asm) => {
  const [start, end, cacheType, address, lineBytes, wordBytes] = [x0, x1, x2, x3, x4, x5];
  asm("mrs", cacheType, "ctr_el0");
  asm("mov", wordBytes, 4);
  // Each cache's shortest line is a field of four bits, with the logarithm of its words.
  for (const [instruction, operation, field] of [
    ["dc", "cvau", 16],
    ["ic", "ivau", 0],
  ] as const) {
    const next = label();
    asm("ubfx", lineBytes, cacheType, field, 4);
    asm("lsl", lineBytes, wordBytes, lineBytes);
    asm("mov", address, start);
    asm(next);
    asm(instruction, operation, address);
    asm("add", address, address, lineBytes);
    asm("cmp", address, end);
    asm("b.lo", next);
    asm("dsb", "ish");
  }
  asm("isb");
  asm("ret");
};

let flush: ((start: number, end: number) => void) | undefined;

export function makeCallable<S extends Signature>(routine: Routine, signature: S): Functions<{ f: S }>["f"] {
  // glibc has no such function. Ours can run unflushed because Linux flushes a fresh page when it first becomes executable.
  flush ??= bind(mapExecutable(assemble(flushRoutine)), fn("void", "void*", "void*"));
  const code = assemble(routine);
  const address = mapExecutable(code);
  flush(address, address + code.length);
  return bind(address, signature);
}
