// A struct whose methods use all that the compiler takes. It is compiled from this text, and also run as it is.
import { readFileSync } from "node:fs";
import { libc } from "../../ffi/libc";
import { clip, KiB } from "../../src/core/size";
import { struct } from "../../src/host/struct";
import { compileMethod } from "../../src/host/x86/compiler";

const [FIRST, SECOND, THIRD] = [3, 5, 7];
const LARGE = 2 ** 40 + FIRST * KiB;
const twice = (a: number): number => a + a;

function distance(a: number, b: number): number {
  if (a > b) return a - b;
  return b - a;
}

export class Sample extends struct({ small: "int", large: "number", flag: "boolean", other: "reference" }) {
  readonly words = new Int32Array(8);
  readonly numbers = new Float64Array(8);
  readonly memcpy = libc.raw.memcpy;
  readonly offset: number;
  changing = 0;

  constructor(offset: number) {
    super();
    this.offset = offset;
    this.other = this;
  }

  get total(): number {
    return this.small + this.large + this.offset;
  }

  arithmetic(a: number, b: number): number {
    const { numbers, words } = this;
    numbers[0] = a * b - LARGE + 1_000 * -SECOND;
    numbers[1] = Math.floor(a / (b + 1)) + Math.ceil(a / THIRD) * (a % (b + 1)) + (4 * a) / 4;
    numbers[2] = Math.min(a - b, THIRD) * Math.max(b - a, -a);
    numbers[3] = distance(twice(a), twice(twice(b))) + clip(a, 100, b);
    words[0] = ((a * 4096 + b) | 0) >> 3;
    words[1] = (a << 13) & -b;
    numbers[4] = (a << 13) + (words[0]! | FIRST);
    numbers[(a & 1) + 5] = words[b & 1]! - numbers[a % 3]!;
    return words[0]!;
  }

  logic(a: number, b: number): number {
    const isOdd = (a & 1) !== 0;
    this.flag = !isOdd || (b % 3 === 0 && !(a <= b));
    let bits = isOdd ? (b >= a ? 1 : 2) : a < b ? 4 : 8;
    if (a > 2 * b || (this.flag && a & 2)) bits += 16;
    else if (!(this.flag || b & 4)) bits += 32;
    else {
      const bits = a - b;
      this.small = bits;
    }
    return bits;
  }

  loops(a: number, b: number): number {
    let sum = 0;
    for (let i = 0; i < a % 9; i++) {
      if (i === b % 4) continue;
      for (let j = i; j >= 0; j -= 2) sum += i * j;
    }
    while (true) {
      sum--;
      if (sum % 5 === 0) return sum;
    }
  }

  structs(a: number, b: number): number {
    const { other } = this;
    other.small = (other.small + 4096 * a) | 0;
    this.other.large += this.#scaled(b);
    this.large = other.total - this.total + other.words[0]!;
    if (a % 5 === 0) other.refuse(b);
    return other.logic(b, a);
  }

  refuse(a: number): void {
    if (a & 1) throw new RangeError(`${a} is odd; (really).`);
  }

  copies(to: number, from: number): number {
    this.memcpy(to, from, THIRD);
    return 1;
  }

  stale(): number {
    return this.changing;
  }

  short(): number {
    return distance(1);
  }

  switches(a: number): number {
    switch (a) {
      default:
        return 1;
    }
  }

  #scaled(a: number): number {
    return this.other.times(a) + this.times(a, 2);
  }

  times(a: number, factor = this.offset): number {
    return a * factor;
  }
}

const [own, sizes] = [import.meta.path, `${import.meta.dir}/../../src/core/size.ts`].map((path) =>
  readFileSync(path, "utf8"),
);

export const sampleRoutine = (name) =>
  compileMethod({ classes: new Map([[Sample, own]]), others: [sizes] }, new Sample(0), name);
