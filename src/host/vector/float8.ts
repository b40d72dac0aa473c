// Conversions between the 8-bit floats and float32 lanes.
import type { Float8Format } from "../../core/element";
import { type MemoryOperand, type Register, sized } from "./operands";
import type { Emitter } from "./target";

const FLOAT16_LEAST_EXPONENT = -14;

const bitsOf = (value: number): number => new Int32Array(Float32Array.of(value).buffer)[0]!;

type ConstantName =
  "leastFraction" | "topOfExponent" | "rescale" | "largest" | "standIn" | "leastExponent" | "toMagic" | "fromMagic";

function constantsOf({ fractionBits, leastExponent, largest }: Float8Format): Record<ConstantName, number> {
  const toMagic = 23 - fractionBits;
  const topExponent = leastExponent + (0x7f >> fractionBits) - 1;
  return {
    leastFraction: 0x0080_0080,
    topOfExponent: 0x4000_4000,
    rescale: bitsOf(2 ** (leastExponent - FLOAT16_LEAST_EXPONENT)),
    largest: bitsOf(largest),
    /** The number whose bits would be those of NaN, 0x7f. */
    standIn: bitsOf((2 - 2 ** -fractionBits) * 2 ** topExponent),
    leastExponent: 127 + leastExponent,
    toMagic,
    fromMagic: 127 + leastExponent + toMagic,
  };
}

export class Float8Lanes {
  readonly #emit: Emitter;
  readonly #format: Float8Format;
  readonly #scratch: (like: Register) => readonly [Register, Register, Register];
  /** Loads one into every lane of the last scratch register. They are too many to have a register each. */
  readonly #constant: (name: ConstantName, like: Register) => Register;

  /** Emits the set-up of its constants. `scratch` gives three registers of a width. */
  constructor(emit: Emitter, format: Float8Format, scratch: (like: Register) => [Register, Register, Register]) {
    this.#emit = emit;
    this.#format = format;
    this.#scratch = scratch;
    const constants = constantsOf(format);
    const fill = emit.keep(Object.values(constants));
    this.#constant = (name, like) => {
      const [, , register] = scratch(like);
      fill(register, Object.keys(constants).indexOf(name));
      return register;
    };
  }

  /** Fills `x` from memory, or converts the one element that it holds. A float8e5m2 is the high half of a float16. */
  widen(x: Register, from: MemoryOperand | undefined): void {
    const emit = this.#emit;
    const half = sized(x, Math.max(16, x.bytes / 2));
    const isFloat16 = this.#format.leastExponent === FLOAT16_LEAST_EXPONENT;
    if (from) emit.loadExtended(half, from, 1);
    emit.shift("left", 2, half, half, 8);
    if (!isFloat16) {
      // The shift puts the sign in the exponent's new top bit. That must be set for NaN alone, whose increment carries into it.
      const [next] = this.#scratch(half);
      emit.shift("signed", 2, half, half, 1);
      emit.add(2, next, half, this.#constant("leastFraction", half));
      emit.bitwise("and", next, next, this.#constant("topOfExponent", half));
      emit.bitwise("xor", half, half, next);
    }
    emit.fromFloat16(x, half);
    if (!isFloat16) emit.float("mul", 4, x, x, this.#constant("rescale", x));
  }

  /** Rounds and saturates lanes whose NaNs are positive, and leaves each element in its lane's low byte. */
  round(x: Register): void {
    const emit = this.#emit;
    const [sign, exponent, magic] = this.#scratch(x);
    emit.shift("right", 4, sign, x, 31);
    emit.shift("left", 4, sign, sign, 7);
    emit.shift("left", 4, x, x, 1);
    emit.shift("right", 4, x, x, 1);
    // The first keeps a NaN, whose bits as an integer are then above all others.
    emit.float("min", 4, x, this.#constant("largest", x), x);
    emit.min(4, x, this.#constant("standIn", x));

    // Adding a power of two whose last bit is worth the element's does the rounding, and leaves the fraction in the low bits.
    emit.shift("right", 4, exponent, x, 23);
    emit.max32(exponent, this.#constant("leastExponent", x));
    emit.add(4, exponent, exponent, this.#constant("toMagic", x));
    emit.shift("left", 4, magic, exponent, 23);
    emit.float("add", 4, x, x, magic);
    emit.subtract32(exponent, this.#constant("fromMagic", x));
    emit.shift("left", 4, exponent, exponent, this.#format.fractionBits);
    emit.add(4, x, x, exponent);
    emit.shift("left", 4, x, x, 25);
    emit.shift("right", 4, x, x, 25);
    emit.bitwise("or", x, x, sign);
  }
}
