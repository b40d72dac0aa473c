// The types and operators that can be measured: bunccl's own, and those that only NCCL has.
import { type DType, ELEMENT_TYPES, elementType } from "../../core/element";
import { ARITHMETIC } from "../../core/operator";

/** For each, the bits of its exponent. */
const FP8 = { f8e4m3: 4, f8e5m2: 5 } as const;

/** An element type, or one of NCCL's two 8-bit floats. Any transport moves those, but only NCCL reduces them. */
export type CaseType = DType | keyof typeof FP8;
export const CASE_TYPES: readonly CaseType[] = [...ELEMENT_TYPES.map(({ name }) => name), "f8e4m3", "f8e5m2"];

export const CASE_OPS = [...ARITHMETIC, "mulsum"] as const;
/** An operator, or NCCL's `mulsum`, which multiplies each rank's input by a factor of its own before adding. */
export type CaseOp = (typeof CASE_OPS)[number];
export const mulsumFactor = (rank: number): number => 1 + (rank % 2);

export const isFp8 = (type: CaseType): type is keyof typeof FP8 => type in FP8;
/** The arrays that hold a type. */
export const storageOf = (type: CaseType): DType => (isFp8(type) ? "uint8" : type);
export const bytesPer = (type: CaseType): number => elementType(storageOf(type)).bytes;

/** As nccl-tests calls it. */
export const printedName = (type: CaseType): string =>
  ({ float16: "half", float32: "float", float64: "double" })[type as string] ?? type;

/** Every whole number up to this one is exact in a float type. Integer types have none. */
export const exactUpTo = (type: CaseType): number | undefined =>
  ({ f8e5m2: 8, f8e4m3: 16, bfloat16: 256, float16: 2048, float32: 2 ** 24, float64: 2 ** 53 })[type as string];

/** The value of what an array of this type holds. */
export function decode(type: CaseType, stored: number): number {
  if (!isFp8(type)) return elementType(type).bits?.toNumber(stored) ?? stored;
  const fractionBits = 7 - FP8[type];
  const exponent = (stored & 0x7f) >> fractionBits;
  const fraction = (stored & (2 ** fractionBits - 1)) / 2 ** fractionBits;
  const size = (Math.sign(exponent) + fraction) * 2 ** (Math.max(1, exponent) + 1 - 2 ** (FP8[type] - 1));
  return stored & 0x80 ? -size : size;
}

/** What an array of this type holds for the nearest value. */
export function encode(type: CaseType, value: number): number {
  if (!isFp8(type)) return elementType(type).bits?.from(value) ?? value;
  const distance = (stored: number): number => Math.abs(decode(type, stored) - Math.abs(value));
  let nearest = 0;
  while (nearest < 0x7b && distance(nearest + 1) < distance(nearest)) nearest++;
  return value < 0 ? nearest | 0x80 : nearest;
}
