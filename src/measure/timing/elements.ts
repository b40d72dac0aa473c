// The types and operators that can be measured: bunccl's own, and those that only NCCL has.
import { type DType, ELEMENT_TYPES, elementType } from "../../core/element";
import { ARITHMETIC } from "../../core/operator";

/** The 8-bit floats go by nccl-tests' names, which stored results have. */
const FP8 = { f8e4m3: "float8e4m3", f8e5m2: "float8e5m2" } as const;

/** An element type. */
export type CaseType = Exclude<DType, (typeof FP8)[keyof typeof FP8]> | keyof typeof FP8;
export const CASE_TYPES = ELEMENT_TYPES.map(({ name }) => name.replace("float8", "f8")) as readonly CaseType[];

export const CASE_OPS = [...ARITHMETIC, "mulsum"] as const;
/** An operator, or NCCL's `mulsum`, which multiplies each rank's input by a factor of its own before adding. */
export type CaseOp = (typeof CASE_OPS)[number];
export const mulsumFactor = (rank: number): number => 1 + (rank % 2);

export const isFp8 = (type: CaseType): type is keyof typeof FP8 => type in FP8;
/** Its name in the library. */
export const storageOf = (type: CaseType): DType => (isFp8(type) ? FP8[type] : type);
export const bytesPer = (type: CaseType): number => elementType(storageOf(type)).bytes;

/** As nccl-tests calls it. */
export const printedName = (type: CaseType): string =>
  ({ float16: "half", float32: "float", float64: "double" })[type as string] ?? type;

/** Every whole number up to this one is exact in a float type. Integer types have none. */
export const exactUpTo = (type: CaseType): number | undefined =>
  ({ f8e5m2: 8, f8e4m3: 16, bfloat16: 256, float16: 2048, float32: 2 ** 24, float64: 2 ** 53 })[type as string];

/** The value of what an array of this type holds. */
export const decode = (type: CaseType, stored: number): number =>
  elementType(storageOf(type)).bits?.toNumber(stored) ?? stored;

/** What an array of this type holds for the nearest value. */
export const encode = (type: CaseType, value: number): number =>
  elementType(storageOf(type)).bits?.from(value) ?? value;
