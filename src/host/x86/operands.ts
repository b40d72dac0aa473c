import { general, type JumpLabel, type MemoryOperand, type Register } from "../vector/operands";

export * from "../vector/operands";

/** A number is an immediate of up to 32 bits, and a BigInt one of 64. */
export type X86Operand = Register | MemoryOperand | JumpLabel | number | bigint;

export const rax = general(0);
export const rcx = general(1);
export const rdx = general(2);
export const rbx = general(3);
export const rsp = general(4);
export const rbp = general(5);
export const rsi = general(6);
export const rdi = general(7);
export const r8 = general(8);
export const r9 = general(9);
export const r10 = general(10);
export const r11 = general(11);
export const r12 = general(12);
export const r13 = general(13);
export const r14 = general(14);
export const r15 = general(15);
export const k1: Register = { kind: "mask", number: 1, bytes: 8 };
