import { fn } from "../../../ffi/signature";
import { makeCallable, type Routine } from "./assembler";
import { at, r8, r9, rax, rbx, rcx, rdi, rsi, sized } from "./operands";

/** `(leaf, out)` stores eax, ebx and ecx of CPUID's subleaf 0. */
export const cpuidRoutine: Routine = (asm) => {
  asm("mov", r8, rbx);
  asm("mov", r9, rsi);
  asm("mov", rax, rdi);
  asm("xor", rcx, rcx);
  asm("cpuid");
  for (const [i, register] of [rax, rbx, rcx].entries()) asm("mov", at(r9, 4 * i), sized(register, 4));
  asm("mov", rbx, r8);
  asm("ret");
};

/** `()` returns the register state that the operating system saves. */
export const savedStateRoutine: Routine = (asm) => {
  asm("xor", rcx, rcx);
  asm("xgetbv");
  asm("ret");
};

/** The width in bytes of the widest vectors that our kernels can use here: 64, 32, or 0 without AVX2. */
export function vectorBytes(): number {
  if (process.arch !== "x64") return 0;
  const native = makeCallable(cpuidRoutine, fn("void", "int", "int*"));
  const cpuid = (leaf: number): { eax: number; ebx: number; ecx: number } => {
    const out = new Int32Array(3);
    native(leaf, out);
    return { eax: out[0]!, ebx: out[1]!, ecx: out[2]! };
  };
  const has = (word: number, ...bits: number[]): boolean => bits.every((bit) => (word >>> bit) & 1);

  const [OSXSAVE, AVX, F16C] = [27, 28, 29];
  if (cpuid(0).eax < 7 || !has(cpuid(1).ecx, OSXSAVE, AVX, F16C)) return 0;
  const saved = makeCallable(savedStateRoutine, fn("int"))();
  const { ebx } = cpuid(7);
  const [AVX2, AVX512F, AVX512DQ, AVX512BW] = [5, 16, 17, 30];
  if (!has(saved, 1, 2) || !has(ebx, AVX2)) return 0;
  return has(saved, 5, 6, 7) && has(ebx, AVX512F, AVX512DQ, AVX512BW) ? 64 : 32;
}
