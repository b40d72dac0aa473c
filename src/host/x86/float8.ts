// Conversions between the 8-bit floats and float32 lanes. They use vector registers 8, 9 and 13 as scratch.
import type { Float8Format } from "../../core/element";
import type { Asm } from "./assembler";
import { at, type MemoryOperand, type Register, rax, rsp, sized, vector } from "./operands";

const FLOAT16_LEAST_EXPONENT = -14;
/** A leaf function may use the 128 bytes below its stack pointer. */
const CONSTANTS_AT = -128;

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
  readonly #asm: Asm;
  readonly #format: Float8Format;
  /** They are too many for the registers, so they are kept on the stack. */
  readonly #constants: Record<ConstantName, number>;

  constructor(asm: Asm, format: Float8Format) {
    this.#asm = asm;
    this.#format = format;
    this.#constants = constantsOf(format);
  }

  /** It uses rax. */
  prepare(): void {
    for (const [i, value] of Object.values(this.#constants).entries()) {
      this.#asm("mov", sized(rax, 4), value);
      this.#asm("mov", at(rsp, CONSTANTS_AT + 4 * i), sized(rax, 4));
    }
  }

  /** Fills `x` from memory, or converts the one element that it holds. A float8e5m2 is the high half of a float16. */
  widen(x: Register, from: MemoryOperand | undefined): void {
    const asm = this.#asm;
    const half = sized(x, Math.max(16, x.bytes / 2));
    const isFloat16 = this.#format.leastExponent === FLOAT16_LEAST_EXPONENT;
    if (from) asm("vpmovzxbw", half, from);
    asm("vpsllw", half, half, 8);
    if (!isFloat16) {
      // The shift puts the sign in the exponent's new top bit. That must be set for NaN alone, whose increment carries into it.
      const next = vector(8, half.bytes);
      asm("vpsraw", half, half, 1);
      asm("vpaddw", next, half, this.#constant("leastFraction", half));
      asm("vandps", next, next, this.#constant("topOfExponent", half));
      asm("vxorps", half, half, next);
    }
    asm("vcvtph2ps", x, half);
    if (!isFloat16) asm("vmulps", x, x, this.#constant("rescale", x));
  }

  /** Rounds and saturates lanes whose NaNs are positive, and returns the register that has the elements. */
  narrow(x: Register): Register {
    const asm = this.#asm;
    const [sign, exponent] = [vector(8, x.bytes), vector(9, x.bytes)];
    asm("vpsrld", sign, x, 31);
    asm("vpslld", sign, sign, 7);
    asm("vpslld", x, x, 1);
    asm("vpsrld", x, x, 1);
    // The first keeps a NaN, whose bits as an integer are then above all others.
    asm("vminps", x, this.#constant("largest", x), x);
    asm("vpminsd", x, x, this.#constant("standIn", x));

    // Adding a power of two whose last bit is worth the element's does the rounding, and leaves the fraction in the low bits.
    asm("vpsrld", exponent, x, 23);
    asm("vpmaxsd", exponent, exponent, this.#constant("leastExponent", x));
    asm("vpaddd", exponent, exponent, this.#constant("toMagic", x));
    asm("vpslld", vector(13, x.bytes), exponent, 23);
    asm("vaddps", x, x, vector(13, x.bytes));
    asm("vpsubd", exponent, exponent, this.#constant("fromMagic", x));
    asm("vpslld", exponent, exponent, this.#format.fractionBits);
    asm("vpaddd", x, x, exponent);
    asm("vpslld", x, x, 25);
    asm("vpsrld", x, x, 25);
    asm("vorps", x, x, sign);

    const packed = sized(x, 16);
    if (x.bytes === 64) {
      asm("vpmovdb", packed, x);
    } else if (x.bytes === 32) {
      asm("vextracti128", sized(sign, 16), x, 1);
      asm("vpackusdw", packed, packed, sized(sign, 16));
      asm("vpackuswb", packed, packed, packed);
    }
    return packed;
  }

  /** Loads one into every lane of a register as wide as `like`. */
  #constant(name: ConstantName, like: Register): Register {
    const register = vector(13, like.bytes);
    this.#asm("vpbroadcastd", register, at(rsp, CONSTANTS_AT + 4 * Object.keys(this.#constants).indexOf(name)));
    return register;
  }
}
