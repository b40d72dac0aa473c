// The arithmetic of one element type and operator, on vector registers of any width.
// Vector registers 0 to 7 are the caller's, 8 and 9 are scratch, and 10 to 15 hold constants.
import { type ElementType, FLOAT8_FORMATS } from "../../core/element";
import { type OpName, OVERFLOW_SCALE } from "../../core/operator";
import type { Asm } from "./assembler";
import { Float8Lanes } from "./float8";
import { at, k1, type MemoryOperand, type Register, rax, rdx, rsi, rsp, sized, vector } from "./operands";

const [FLIP, NAN, DIVISOR, ONES, ROUNDING, SCALE] = [10, 11, 12, 13, 14, 15];
const UNORDERED = 3;
const NEAREST_EVEN = 0;

// A leaf function may use the 128 bytes below its stack pointer.
const SPILL = -128;

/** Holds the number of inputs, by which `avg` divides. */
export const INPUT_COUNT = rsi;

export class Lanes {
  readonly #asm: Asm;
  readonly #type: ElementType;
  readonly #op: OpName;
  readonly #float8: Float8Lanes | undefined;
  /** Narrow floats are widened to float32 lanes. */
  readonly laneBytes: number;
  /** Whether a sum can overflow its lane though the result is finite. */
  readonly mayOverflow: boolean;

  constructor(asm: Asm, type: ElementType, op: OpName) {
    this.#asm = asm;
    this.#type = type;
    this.#op = op;
    const format = FLOAT8_FORMATS[type.name];
    this.#float8 = format && new Float8Lanes(asm, format);
    this.laneBytes = type.kind === "float" ? Math.max(4, type.bytes) : type.bytes;
    this.mayOverflow = op === "avg" && type.kind === "float" && type.name !== "float16" && !format;
  }

  /** Fills the constant registers. Like the other methods, it may use rax and rdx. */
  prepare(width: number): void {
    const asm = this.#asm;
    const constant = (register: number, lane: bigint, laneBytes: number): void => {
      const repeated = (lane * (2n ** 64n - 1n)) / (2n ** BigInt(8 * laneBytes) - 1n);
      asm("mov", rax, repeated);
      asm("vmovq", vector(register, 16), rax);
      asm("vpbroadcastq", vector(register, width), vector(register, 16));
    };
    if (this.#flip !== 0n) constant(FLIP, this.#flip, this.laneBytes);
    if (this.#type.kind === "float") {
      constant(NAN, this.laneBytes === 4 ? 0x7fc0_0000n : 0x7ff8_0000_0000_0000n, this.laneBytes);
    }
    if (this.#type.name === "bfloat16") {
      constant(ONES, 1n, 4);
      constant(ROUNDING, 0x7fffn, 4);
    }
    this.#float8?.prepare();
    if (this.mayOverflow) {
      const scale = this.laneBytes === 4 ? Float32Array.of(OVERFLOW_SCALE, 0) : Float64Array.of(OVERFLOW_SCALE);
      constant(SCALE, new BigUint64Array(scale.buffer)[0]!, this.laneBytes);
    }
    if (this.#op === "avg") {
      const divisor = vector(DIVISOR, width);
      asm("vmovq", sized(divisor, 16), INPUT_COUNT);
      asm("vpbroadcastd", divisor, sized(divisor, 16));
      if (this.laneBytes === 8) asm("vcvtdq2pd", divisor, sized(divisor, width / 2));
      else asm("vcvtdq2ps", divisor, divisor);
    }
  }

  /** Loads `bytes` of elements: enough to fill `x`, or exactly one. */
  load(x: Register, from: MemoryOperand, bytes: number): void {
    const asm = this.#asm;
    const single = bytes === this.#type.bytes;
    if (single) loadElement(asm, x, from, bytes);
    if (this.#float8) {
      this.#float8.widen(x, single ? undefined : from);
    } else if (this.#type.name === "float16") {
      asm("vcvtph2ps", x, single ? x : from);
    } else if (this.#type.name === "bfloat16") {
      if (!single) asm("vpmovzxwd", x, from);
      asm("vpslld", x, x, 16);
    } else if (!single) {
      asm("vmovups", x, from);
    }
    this.#applyFlip(x);
  }

  /** `x = op(x, y)`. It may change `y`. */
  combine(x: Register, y: Register): void {
    const isFloat = this.#type.kind === "float";
    const lane = ({ 1: "b", 2: "w", 4: "d", 8: "q" } as const)[this.laneBytes]!;
    if (this.#op === "sum" || this.#op === "avg") {
      this.#asm(isFloat ? `vadd${this.#packed}` : `vpadd${lane}`, x, x, y);
    } else if (this.#op === "prod") {
      if (isFloat) this.#asm(`vmul${this.#packed}`, x, x, y);
      else this.#multiplyIntegers(x, y);
    } else if (this.#op === "and" || this.#op === "or" || this.#op === "xor") {
      this.#asm(`v${this.#op}ps`, x, x, y);
    } else if (isFloat) {
      this.#minOfFloats(x, y);
    } else if (lane !== "q" || x.bytes === 64) {
      this.#asm(`vpmins${lane}`, x, x, y);
    } else {
      const [greater] = scratch(x);
      this.#asm("vpcmpgtq", greater, x, y);
      this.#select(x, y, greater);
    }
  }

  /** Turns a sum of floats into their average, if that is the operator. */
  divide(x: Register): void {
    if (this.#op === "avg" && this.#type.kind === "float")
      this.#asm(`vdiv${this.#packed}`, x, x, vector(DIVISOR, x.bytes));
  }

  /** After `prepare`, takes a factor for `scale` that fills 64 bits, and has `divide` undo it. */
  useScale(factor: Register, width: number): void {
    const [scale, divisor] = [vector(SCALE, width), vector(DIVISOR, width)];
    this.#asm("vmovq", sized(scale, 16), factor);
    this.#asm("vpbroadcastq", scale, sized(scale, 16));
    this.#asm(`vmul${this.#packed}`, divisor, divisor, scale);
  }

  scale(x: Register): void {
    this.#asm(`vmul${this.#packed}`, x, x, vector(SCALE, x.bytes));
  }

  /** Sets the zero flag only if every lane of these is finite. */
  testFinite([first, ...rest]: readonly Register[]): void {
    const [all] = scratch(first!);
    for (const [i, x] of rest.entries()) this.#asm(`vadd${this.#packed}`, all, i === 0 ? first! : all, x);
    const where = this.#findNotFinite(rest.length > 0 ? all : first!);
    this.#asm(where === k1 ? "kortestw" : "vptest", where, where);
  }

  /** Adds the elements at `from` to `sum`, scaled so that it cannot overflow. */
  addScaled(sum: Register, from: MemoryOperand, bytes: number): void {
    const [term] = scratch(sum);
    this.load(term, from, bytes);
    this.#asm(`vmul${this.#packed}`, term, term, vector(SCALE, sum.bytes));
    this.#asm(`vadd${this.#packed}`, sum, sum, term);
  }

  /** Replaces the averages in `x` that are not finite with those of the scaled `sum`. */
  replaceNotFinite(x: Register, sum: Register): void {
    const [divisor] = scratch(x);
    this.#asm(`vmul${this.#packed}`, divisor, vector(DIVISOR, x.bytes), vector(SCALE, x.bytes));
    this.#asm(`vdiv${this.#packed}`, sum, sum, divisor);
    this.#blend(x, sum, this.#findNotFinite(x));
  }

  /** After `divide`, turns the accumulator into `bytes` of elements, ready to store, and returns the register that holds them. */
  finish(x: Register, bytes: number): Register {
    const asm = this.#asm;
    this.#applyFlip(x);
    if (this.#type.kind !== "float") {
      if (this.#op === "avg") this.#divideIntegers(x, bytes);
      return x;
    }
    // A NaN's payload depends on the CPU and on operand order, so every NaN becomes the standard one.
    this.#blend(x, vector(NAN, x.bytes), this.#findNans(x));
    if (this.#type.accumulator === this.#type) return x;
    if (this.#float8) return this.#float8.narrow(x);

    const half = sized(x, Math.max(16, x.bytes / 2));
    if (this.#type.name === "float16") asm("vcvtps2ph", half, x, NEAREST_EVEN);
    else this.#roundToBfloat16(half, x);
    return half;
  }

  get #packed(): "ps" | "pd" {
    return this.laneBytes === 4 ? "ps" : "pd";
  }

  /** The bits to flip in each lane so that a signed minimum picks the wanted value. */
  get #flip(): bigint {
    const sign = 1n << BigInt(8 * this.laneBytes - 1);
    const toSigned = this.#type.kind === "unsigned" ? sign : 0n;
    if (this.#op === "min") return toSigned;
    if (this.#op !== "max") return 0n;
    return this.#type.kind === "float" ? sign : toSigned ^ (2n * sign - 1n);
  }

  #applyFlip(x: Register): void {
    if (this.#flip !== 0n) this.#asm("vxorps", x, x, vector(FLIP, x.bytes));
  }

  /** `x = where ? y : x`, bit by bit. It changes `where`. */
  #select(x: Register, y: Register, where: Register): void {
    this.#asm("vandnps", x, where, x);
    this.#asm("vandps", where, where, y);
    this.#asm("vorps", x, x, where);
  }

  /** vmin gives its second operand for a NaN or two zeros. The OR of both orders keeps the NaN, and -0. */
  #minOfFloats(x: Register, y: Register): void {
    const [other] = scratch(x);
    this.#asm(`vmin${this.#packed}`, other, y, x);
    this.#asm(`vmin${this.#packed}`, x, x, y);
    this.#asm("vorps", x, x, other);
  }

  /** Returns the mask or scratch register that marks them. */
  #findNans(x: Register): Register {
    const isNan = x.bytes === 64 ? k1 : scratch(x)[0];
    this.#asm(`vcmp${this.#packed}`, isNan, x, x, UNORDERED);
    return isNan;
  }

  #findNotFinite(x: Register): Register {
    const [, difference] = scratch(x);
    this.#asm(`vsub${this.#packed}`, difference, x, x);
    return this.#findNans(difference);
  }

  #blend(x: Register, y: Register, where: Register): void {
    if (where === k1) this.#asm(`vblendm${this.#packed}`, { ...x, mask: where }, x, y);
    else this.#select(x, y, where);
  }

  #roundToBfloat16(half: Register, x: Register): void {
    const asm = this.#asm;
    const [odd] = scratch(x);
    asm("vpsrld", odd, x, 16);
    asm("vandps", odd, odd, vector(ONES, x.bytes));
    asm("vpaddd", x, x, vector(ROUNDING, x.bytes));
    asm("vpaddd", x, x, odd);
    asm("vpsrld", x, x, 16);
    if (x.bytes === 64) {
      asm("vpmovdw", half, x);
    } else if (x.bytes === 32) {
      asm("vextracti128", sized(odd, 16), x, 1);
      asm("vpackusdw", half, half, sized(odd, 16));
    }
  }

  #multiplyIntegers(x: Register, y: Register): void {
    const asm = this.#asm;
    const [a, b] = scratch(x);
    if (this.laneBytes === 1) {
      // There is no byte multiply: the odd and the even bytes each go through a 16-bit one.
      asm("vpsrlw", a, x, 8);
      asm("vpsrlw", b, y, 8);
      asm("vpmullw", a, a, b);
      asm("vpsllw", a, a, 8);
      asm("vpmullw", x, x, y);
      asm("vpsllw", x, x, 8);
      asm("vpsrlw", x, x, 8);
      asm("vorps", x, x, a);
    } else if (this.laneBytes === 8) {
      // low × low + ((high × low + low × high) << 32)
      asm("vpsrlq", a, x, 32);
      asm("vpmuludq", a, a, y);
      asm("vpsrlq", b, y, 32);
      asm("vpmuludq", b, b, x);
      asm("vpaddq", a, a, b);
      asm("vpsllq", a, a, 32);
      asm("vpmuludq", x, x, y);
      asm("vpaddq", x, x, a);
    } else {
      asm(this.laneBytes === 2 ? "vpmullw" : "vpmulld", x, x, y);
    }
  }

  #divideIntegers(x: Register, bytes: number): void {
    const asm = this.#asm;
    const signed = this.#type.kind === "signed";
    if (this.laneBytes >= 4) {
      // No vector unit divides wide integers, so these go one by one.
      const value = sized(rax, this.laneBytes);
      asm("vmovups", at(rsp, SPILL), x);
      for (let offset = SPILL; offset < SPILL + bytes; offset += this.laneBytes) {
        asm("mov", value, at(rsp, offset));
        if (signed) asm(this.laneBytes === 4 ? "cdq" : "cqo");
        else asm("xor", rdx, rdx);
        asm(signed ? "idiv" : "div", sized(INPUT_COUNT, this.laneBytes));
        asm("mov", at(rsp, offset), value);
      }
      asm("vmovups", x, at(rsp, SPILL));
      return;
    }
    // float32 divides narrow integers exactly. Each place within a 32-bit lane takes its turn.
    const bits = 8 * this.laneBytes;
    const [part, result] = scratch(x);
    asm("vxorps", result, result, result);
    for (let above = 0; above < 32; above += bits) {
      asm("vpslld", part, x, above);
      asm(signed ? "vpsrad" : "vpsrld", part, part, 32 - bits);
      asm("vcvtdq2ps", part, part);
      asm("vdivps", part, part, vector(DIVISOR, x.bytes));
      asm("vcvttps2dq", part, part);
      asm("vpslld", part, part, 32 - bits);
      asm("vpsrld", part, part, above);
      asm("vorps", result, result, part);
    }
    asm("vmovups", x, result);
  }
}

function scratch({ bytes }: Register): [Register, Register] {
  return [vector(8, bytes), vector(9, bytes)];
}

/** Loads one element into the low lane, and zeroes the rest. Uses rax. */
export function loadElement(asm: Asm, x: Register, from: MemoryOperand, bytes: number): void {
  const eax = sized(rax, 4);
  if (bytes < 4) asm(bytes === 1 ? "movzxb" : "movzxw", eax, from);
  asm(bytes === 8 ? "vmovsd" : "vmovd", x, bytes < 4 ? eax : from);
}

/** Stores the low `bytes` of a register: one element, or all of it. */
export function store(asm: Asm, to: MemoryOperand, x: Register, bytes: number): void {
  if (bytes < 4) asm(bytes === 1 ? "vpextrb" : "vpextrw", to, x, 0);
  else asm(bytes === 4 ? "vmovd" : bytes === 8 ? "vmovsd" : "vmovups", to, x);
}
