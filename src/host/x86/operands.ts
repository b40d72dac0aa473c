export interface Register {
  readonly kind: "general" | "vector" | "mask";
  readonly number: number;
  readonly bytes: number;
  /** For an AVX-512 destination, the mask that selects its lanes. */
  readonly mask?: Register;
}

/** `[base + index * scale + offset]` */
export interface MemoryOperand {
  readonly kind: "memory";
  readonly base: Register;
  readonly index?: Register;
  readonly scale?: 1 | 2 | 4 | 8;
  readonly offset: number;
}

export interface JumpLabel {
  readonly kind: "label";
}

/** A number is an immediate of up to 32 bits, and a BigInt one of 64. */
export type X86Operand = Register | MemoryOperand | JumpLabel | number | bigint;

const general = (number: number): Register => ({ kind: "general", number, bytes: 8 });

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

/** xmm, ymm or zmm register 0 to 15, for 16, 32 or 64 bytes. */
export function vector(number: number, bytes: number): Register {
  return { kind: "vector", number, bytes };
}

/** The same register at another width: `sized(rax, 4)` is eax. */
export function sized(register: Register, bytes: number): Register {
  return { ...register, bytes };
}

export function at(base: Register, offset = 0, index?: Register, scale?: MemoryOperand["scale"]): MemoryOperand {
  return { kind: "memory", base, offset, index, scale };
}

export function label(): JumpLabel {
  return { kind: "label" };
}
