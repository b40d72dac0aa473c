import { ELEMENT_TYPES, type ElementType, type TypedArray } from "./element";
import { show, usageError } from "./error";

/** Those that take every element type. */
export const ARITHMETIC = ["sum", "prod", "min", "max", "avg"] as const;
/** Ranks exchange positions, so a new operator goes last. */
export const OPERATORS = [...ARITHMETIC, "and", "or", "xor"] as const;

/** Integers wrap, and integer `avg` truncates the wrapped sum. `and`, `or` and `xor` are bitwise, on integers. */
export type Op = (typeof OPERATORS)[number];

/** The operator's position in `OPERATORS`. */
export function operatorId(op?: Op): number {
  return op === undefined ? 0 : lookUp(op);
}

/** A small number for each type and operator, by which their kernels are kept. */
export const reductionKey = (type: ElementType, op: number): number => op * ELEMENT_TYPES.length + type.id;

export const isArithmetic = (op: number): boolean => op < ARITHMETIC.length;

export const takesType = (op: number, type: ElementType): boolean => isArithmetic(op) || type.kind !== "float";

export function checkTakesType(op: number, type: ElementType): void {
  if (!takesType(op, type))
    throw usageError(`The operator "${OPERATORS[op]}" is bitwise, so it takes integers, and not ${type.name}.`);
}

const identities = new Map<number, TypedArray>();

/** An array of one element: what rank 0 gets from an exclusive scan. It throws `usage` if the operator has none. */
export function identityOf(type: ElementType, op: number): TypedArray {
  const key = reductionKey(type, op);
  return identities.get(key) ?? identities.getOrInsert(key, elementOf(type, identityValueOf(type, op)));
}

function identityValueOf({ kind, bytes }: ElementType, op: number): number | bigint {
  const name = OPERATORS[op]!;
  if (name === "avg") throw usageError(`An exclusive scan gives rank 0 the operator's identity, and "avg" has none.`);
  const most = 2n ** BigInt(8 * bytes - (kind === "signed" ? 1 : 0)) - 1n;
  const [min, max] = kind === "float" ? [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY] : [most, ~most];
  return { sum: 0, prod: 1, min, max, and: -1, or: 0, xor: 0 }[name];
}

/** Integers wrap. */
function elementOf(type: ElementType, value: number | bigint): TypedArray {
  const array = new type.Array(new ArrayBuffer(type.bytes));
  if (type.kind === "float") array[0] = type.bits?.from(Number(value)) ?? Number(value);
  else array[0] = type.bytes === 8 ? BigInt(value) : Number(BigInt.asIntN(32, BigInt(value)));
  return array;
}

function lookUp(op: Op): number {
  for (let id = 0; id < OPERATORS.length; id++) if (OPERATORS[id] === op) return id;
  throw usageError(`Unknown operator ${show(op)}. Use one of: ${OPERATORS.join(", ")}.`);
}

// A sum of floats can overflow though their average is finite. Scaling the terms by a power of two prevents that, and
// changes no bit of the result unless a scaled term is subnormal.

/** For a kernel that has all the terms. It scales them only where their plain sum is not finite. */
export const OVERFLOW_SCALE = 2 ** -16;

/** For an average that is added up in stages, whose terms are always scaled: by 2 to the minus this. */
export const headroomBits = (terms: number): number => 32 - Math.clz32(terms - 1);
