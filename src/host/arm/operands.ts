import { general, type JumpLabel, type MemoryOperand, type Register } from "../vector/operands";

/** A vector register as lanes: `v0.4s` or, with an `index`, the one lane `v0.s[1]`. */
export interface LaneOperand {
  readonly kind: "lanes";
  readonly number: number;
  readonly laneBytes: number;
  readonly count: number;
  readonly index?: number;
}

export interface ShiftOperand {
  readonly kind: "shift";
  readonly bits: number;
}

/** Barriers' domains, hints, cache operations and system registers. */
export type Keyword =
  "ish" | "ishld" | "pldl1keep" | "pstl1keep" | "cvau" | "ivau" | `${"ctr" | "cntvct" | "cntfrq"}_el0`;

/** A vector `Register` is a scalar of its size: b0, h0, s0, d0 or q0. A number is an immediate. */
export type ArmOperand = Register | LaneOperand | ShiftOperand | MemoryOperand | JumpLabel | Keyword | number;

export const x0 = general(0);
export const x1 = general(1);
export const x2 = general(2);
export const x3 = general(3);
export const x4 = general(4);
export const x5 = general(5);
export const x6 = general(6);
export const x7 = general(7);
export const x8 = general(8);
export const x16 = general(16);
export const x17 = general(17);

/** `lanes(v, 4)` is `v.4s`, and `lanes(v, 2, 4)` is `v.4h`. */
export function lanes({ number }: Register, laneBytes: number, count = 16 / laneBytes): LaneOperand {
  return { kind: "lanes", number, laneBytes, count };
}

export function lane(x: Register, laneBytes: number, index: number): LaneOperand {
  return { ...lanes(x, laneBytes), index };
}

export function lsl(bits: number): ShiftOperand {
  return { kind: "shift", bits };
}
