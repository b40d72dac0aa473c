import { ELEMENT_TYPES, type ElementType, type TypedArray } from "./element";
import { show, usageError } from "./error";
import type { MemorySpace } from "./transports";

/** Those that take every element type. */
export const ARITHMETIC = ["sum", "prod", "min", "max", "avg"] as const;
/** Ranks exchange positions, so a new operator goes last. */
export const OPERATORS = [...ARITHMETIC, "and", "or", "xor"] as const;

/** Integers wrap, and integer `avg` truncates the wrapped sum. `and`, `or` and `xor` are bitwise, on integers. */
export type OpName = (typeof OPERATORS)[number];

/** A built-in operator's name, or what `defineOperator` returns. */
export type Op = OpName | Operator;

/** An operator of your own. `T` is `bigint` for one that takes 64-bit integers. */
export interface OperatorDefinition<T extends number | bigint = number> {
  /** What ranks compare, and what errors call it. */
  readonly name: string;
  /** For host arrays. `a` is the result of the ranks so far, and `b` the next rank's element. */
  readonly host?: (a: T, b: T) => T;
  /** For GPU buffers: the same as a C++ expression in `a` and `b`. */
  readonly gpu?: string;
  /** What rank 0 gets from an exclusive scan. Nothing else needs it. */
  readonly identity?: number | bigint;
}

/** The first number of a defined operator. Ranks may define theirs in any order, so they all exchange this one. */
export const DEFINED = 15;
const NAME_HASH_BITS = 21;

/** This thread's, from number `DEFINED` on. */
const definitions: (OperatorDefinition & { readonly nameHash: number })[] = [];

/** What `defineOperator` returns. Pass it as a call's `op`. */
export class Operator {
  readonly #id: number;

  /** @internal */
  constructor(definition: OperatorDefinition) {
    this.#id = DEFINED + definitions.length;
    definitions.push({ ...definition, nameHash: Bun.hash.crc32(definition.name) >>> (32 - NAME_HASH_BITS) });
  }

  /** @internal */
  static idOf(op: unknown): number | undefined {
    return typeof op === "object" && op !== null && #id in op ? op.#id : undefined;
  }

  /** What ranks compare. */
  get name(): string {
    return nameOf(this.#id);
  }
}

/** The operator's position in `OPERATORS`, or the number that a defined one has in this thread. */
export function operatorId(op?: Op): number {
  return op === undefined ? 0 : lookUp(op);
}

/** The same where only the built-in operators work. `who` is what refuses the others. */
export function builtInId(op: Op | undefined, who: string): number {
  const id = operatorId(op);
  if (!isDefined(id)) return id;
  throw usageError(
    `${who} takes only the built-in operators, and not ${show(nameOf(id))}. A Communicator's collectives take it.`,
  );
}

export const isDefined = (op: number): boolean => op >= DEFINED;
export const definitionOf = (op: number): (typeof definitions)[number] => definitions[op - DEFINED]!;
export const nameOf = (op: number): string => OPERATORS[op] ?? definitionOf(op).name;

/** A peer's operator, which this thread may never have heard of. */
export function describeDefined(nameHash: number): string {
  const known = definitions.find((each) => each.nameHash === nameHash);
  return known ? show(known.name) : `of another name, which hashes to ${nameHash.toString(16)}`;
}

const HALVES = { host: "host function, which host arrays need", gpu: "gpu expression, which GPU buffers need" };

/** Throws `usage` if the operator is a defined one that cannot work in this memory. `why` says how the data gets there. */
export function checkHalf(op: number, space: MemorySpace, why = ""): void {
  if (isDefined(op) && definitionOf(op)[space] === undefined)
    throw usageError(
      `The operator ${show(nameOf(op))} has no ${HALVES[space]}. ${why}Give it one in defineOperator().`,
    );
}

/** A small number for each type and operator, by which their kernels are kept. */
export const reductionKey = (type: ElementType, op: number): number => op * ELEMENT_TYPES.length + type.id;

export const isArithmetic = (op: number): boolean => op < ARITHMETIC.length;

export const takesType = (op: number, type: ElementType): boolean =>
  isArithmetic(op) || isDefined(op) || type.kind !== "float";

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

function identityValueOf(type: ElementType, op: number): number | bigint {
  if (isDefined(op)) return definedIdentityOf(type, definitionOf(op));
  const { kind, bytes } = type;
  const name = OPERATORS[op]!;
  if (name === "avg") throw usageError(`An exclusive scan gives rank 0 the operator's identity, and "avg" has none.`);
  const most = 2n ** BigInt(8 * bytes - (kind === "signed" ? 1 : 0)) - 1n;
  const [min, max] = kind === "float" ? [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY] : [most, ~most];
  return { sum: 0, prod: 1, min, max, and: -1, or: 0, xor: 0 }[name];
}

function definedIdentityOf(type: ElementType, { name, identity }: OperatorDefinition): number | bigint {
  if (identity === undefined)
    throw usageError(
      `An exclusive scan gives rank 0 the operator's identity, and ${show(name)} has none. Give it one in defineOperator().`,
    );
  if (type.kind === "float" || Number.isInteger(Number(identity))) return identity;
  throw usageError(`The identity of ${show(name)} is ${identity}, which ${type.name} cannot hold.`);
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
  const id = Operator.idOf(op);
  if (id !== undefined) return id;
  throw usageError(
    `Unknown operator ${show(op)}. Use one of: ${OPERATORS.join(", ")}, or what defineOperator() returns.`,
  );
}

// A sum of floats can overflow though their average is finite. Scaling the terms by a power of two prevents that, and
// changes no bit of the result unless a scaled term is subnormal.

/** For a kernel that has all the terms. It scales them only where their plain sum is not finite. */
export const OVERFLOW_SCALE = 2 ** -16;

/** For an average that is added up in stages, whose terms are always scaled: by 2 to the minus this. */
export const headroomBits = (terms: number): number => 32 - Math.clz32(terms - 1);
