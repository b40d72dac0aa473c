import { bytesOf, type ElementType, elementType, fromBfloat16, type TypedArray, toBfloat16 } from "../core/element";
import type { Op } from "../core/operator";
import { newArray } from "../core/size";
import type { Case } from "./sweep";

/** Data repeats after a prime number of elements, so that no chunk or slice can stand in for another. */
export const PERIOD = 4099;

let last: { readonly key: string; readonly data: TestData } | undefined;

/** Different inputs for every rank, and the result that they must give in whatever order they are combined. */
export class TestData {
  readonly #type: ElementType;
  readonly #op: Op;
  readonly #size: number;
  readonly #expected: TypedArray;
  readonly #inputs: TypedArray[] = [];

  /** It does not depend on the count, so a sweep builds it once. */
  static of(testCase: Case, size: number): TestData {
    const key = JSON.stringify([{ ...testCase, count: 0 }, size]);
    if (last?.key !== key) last = { key, data: new TestData(testCase, size) };
    return last.data;
  }

  private constructor({ pattern, dtype, op, root }: Case, size: number) {
    this.#type = elementType(dtype);
    this.#op = op;
    this.#size = size;
    this.#expected = this.#period((i) => (pattern === "broadcast" ? this.#input(root, i) : this.#result(i)));
  }

  fill(array: TypedArray, rank: number): void {
    this.#inputs[rank] ??= this.#period((i) => this.#input(rank, i));
    if (array.length > 0) bytesOf(array).fill(bytesOf(this.#inputs[rank]));
  }

  countWrong(array: TypedArray): number {
    const expected = bytesOf(this.#expected);
    let wrong = 0;
    for (let start = 0; start < array.length; start += PERIOD) {
      const part = array.subarray(start, start + PERIOD);
      if (bytesOf(part).equals(expected.subarray(0, part.byteLength))) continue;
      for (let i = 0; i < part.length; i++) if (!this.#matches(part[i]!, this.#expected[i]!)) wrong++;
    }
    return wrong;
  }

  #matches(actual: number | bigint, expected: number | bigint): boolean {
    if (this.#type.kind !== "float") return actual === expected;
    const value = (x: number | bigint): number =>
      this.#type.name === "bfloat16" ? fromBfloat16(Number(x)) : Number(x);
    // NCCL averages by scaling each input first, which rounds differently.
    const slack =
      this.#op === "avg" && this.#type.bytes > 2 ? 2 ** (this.#type.bytes === 4 ? -14 : -43) * this.#size : 0;
    return Math.abs(value(actual) - value(expected)) <= slack;
  }

  /** Integers take any bits. Floats are small whole numbers, whose sums and products are exact. */
  #input(rank: number, i: number): bigint | number {
    const random = Bun.hash.wyhash(Uint32Array.of(rank, i));
    if (this.#type.kind !== "float") return this.#wrap(this.#op === "prod" ? random | 1n : random);
    const small = Number(random % 125n) - 62;
    return this.#op !== "prod" || i % this.#size === rank ? small : Math.sign(small + 0.5);
  }

  #result(i: number): bigint | number {
    // The operators below are the same for numbers and BigInts.
    const inputs = Array.from({ length: this.#size }, (_, rank) => this.#input(rank, i) as number);
    const total = inputs.reduce((a, b) => {
      if (this.#op === "min" || this.#op === "max") return b < a === (this.#op === "min") ? b : a;
      return this.#op === "prod" ? a * b : a + b;
    });
    if (this.#type.kind === "float") {
      const exact = this.#op === "avg" ? total / this.#size : total;
      return this.#type.bytes < 8 ? Math.fround(exact) : exact;
    }
    const wrapped = this.#wrap(BigInt(total));
    return this.#op === "avg" ? wrapped / BigInt(this.#size) : wrapped;
  }

  #wrap(value: bigint): bigint {
    return (this.#type.kind === "signed" ? BigInt.asIntN : BigInt.asUintN)(8 * this.#type.bytes, value);
  }

  #period(valueAt: (i: number) => bigint | number): TypedArray {
    const { name, kind, bytes } = this.#type;
    const array = newArray(name, PERIOD);
    for (let i = 0; i < PERIOD; i++) {
      const value = kind !== "float" && bytes === 8 ? valueAt(i) : Number(valueAt(i));
      array[i] = name === "bfloat16" ? toBfloat16(Number(value)) : value;
    }
    return array;
  }
}

export const POISON = 0xa5;
