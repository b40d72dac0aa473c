// The operands that both assemblers take.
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

export const general = (number: number): Register => ({ kind: "general", number, bytes: 8 });

/** On x86-64, 16, 32 or 64 bytes make it an xmm, ymm or zmm register. */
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
