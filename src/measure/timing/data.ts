import { bytesOf, elementType, type TypedArray } from "../../core/element";
import { newArray } from "../../core/size";
import { type CaseOp, type CaseType, decode, encode, exactUpTo, mulsumFactor, storageOf } from "./elements";
import { ALL, type Case, PATTERNS } from "./patterns";

/** Data repeats after a prime number of elements, so that no chunk or slice can stand in for another. */
export const PERIOD = 4099;
export const POISON = 0xa5;

let last: { readonly key: string; readonly data: TestData } | undefined;

/**
 * Different inputs for every rank, and the result that they must give in whatever order they are combined, even if
 * every step rounds to the element type, as NCCL's do.
 */
export class TestData {
  readonly #type: CaseType;
  /** Data that is only moved has none. */
  readonly #op: CaseOp | undefined;
  readonly #size: number;
  /** Left out where the arithmetic is that of integers. */
  readonly #exactUpTo: number | undefined;
  /** How many ranks have something other than 0 in each element of a float. */
  readonly #contributors: number;
  readonly #largest: number;
  /** By rank. Each holds two periods, so that one can be read from any start. */
  readonly #periods = new Map<number, TypedArray>();

  /** It does not depend on the count, so a sweep builds it once. */
  static of({ pattern, dtype, op = "sum" }: Case, size: number): TestData {
    const reduction = PATTERNS[pattern].reduces && op;
    const key = `${dtype} ${reduction} ${size}`;
    if (last?.key !== key) last = { key, data: new TestData(dtype, reduction, size) };
    return last.data;
  }

  private constructor(type: CaseType, op: CaseOp | undefined, size: number) {
    this.#type = type;
    this.#op = op;
    this.#size = size;
    this.#exactUpTo = exactUpTo(type);
    const room = (this.#exactUpTo ?? 1) / (op === "mulsum" ? 2 : 1);
    const adds = op === "sum" || op === "avg" || op === "mulsum";
    // NCCL rounds each term of an average, so a narrow type gets only two.
    this.#contributors = Math.min(size, !adds ? size : op === "avg" && room < 2 ** 24 ? 2 : room);
    this.#largest = Math.min(62, adds ? Math.floor(room / this.#contributors) : room);
  }

  /** With one rank's input, from `offset` on. */
  fill(array: TypedArray, rank: number, offset = 0): void {
    const start = offset % PERIOD;
    if (array.length > 0) bytesOf(array).fill(bytesOf(this.#periodsOf(rank).subarray(start, start + PERIOD)));
  }

  /** Holds an array against one rank's input, or the reduction of all, from `offset` on. */
  countWrong(array: TypedArray, from = ALL, offset = 0): number {
    const expected = this.#periodsOf(from).subarray(offset % PERIOD);
    let wrong = 0;
    for (let start = 0; start < array.length; start += PERIOD) {
      const part = array.subarray(start, start + PERIOD);
      if (bytesOf(part).equals(bytesOf(expected.subarray(0, part.length)))) continue;
      for (let i = 0; i < part.length; i++) if (!this.#matches(part[i]!, expected[i]!)) wrong++;
    }
    return wrong;
  }

  #matches(actual: number | bigint, expected: number | bigint): boolean {
    if (this.#op !== "avg" || !this.#exactUpTo) return actual === expected;
    const [got, wanted] = [decode(this.#type, Number(actual)), decode(this.#type, Number(expected))];
    return Math.abs(got - wanted) <= (wanted * (this.#contributors + 2)) / this.#exactUpTo;
  }

  /** Integers take any bits. Floats are whole numbers, small enough for every partial result to be exact. */
  #input(rank: number, i: number): bigint | number {
    const random = Bun.hash.wyhash(Uint32Array.of(rank, i));
    if (!this.#exactUpTo) return this.#wrap(this.#op === "prod" ? random | 1n : random);
    const turn = (rank + i) % this.#size;
    const sign = random & 1n && this.#op !== "avg" ? -1 : 1;
    if (this.#op === "prod" && turn > 0) return sign;
    return turn < this.#contributors ? sign * (1 + (Number(random >> 32n) % this.#largest)) : 0;
  }

  #result(i: number): bigint | number {
    // The operators below are the same for numbers and BigInts.
    const inputs = Array.from({ length: this.#size }, (_, rank) => {
      const input = this.#input(rank, i) as number;
      return this.#op === "mulsum" && mulsumFactor(rank) === 2 ? input + input : input;
    });
    const total = inputs.reduce((a, b) => {
      if (this.#op === "min" || this.#op === "max") return b < a === (this.#op === "min") ? b : a;
      return this.#op === "prod" ? a * b : a + b;
    });
    if (this.#exactUpTo) return this.#op === "avg" ? total / this.#size : total;
    const wrapped = this.#wrap(BigInt(total));
    return this.#op === "avg" ? wrapped / BigInt(this.#size) : wrapped;
  }

  #wrap(value: bigint): bigint {
    const { kind, bytes } = elementType(storageOf(this.#type));
    return (kind === "signed" ? BigInt.asIntN : BigInt.asUintN)(8 * bytes, value);
  }

  #periodsOf(rank: number): TypedArray {
    return this.#periods.getOrInsertComputed(rank, () => {
      const array = newArray(storageOf(this.#type), 2 * PERIOD);
      const isBig = typeof array[0] === "bigint";
      for (let i = 0; i < PERIOD; i++) {
        const value = rank === ALL ? this.#result(i) : this.#input(rank, i);
        array[i] = array[PERIOD + i] = isBig ? value : encode(this.#type, Number(value));
      }
      return array;
    });
  }
}
