// The arithmetic of one element type and operator, on vector registers of any width and instruction set.
import { type ElementType, FLOAT8_FORMATS } from "../../core/element";
import { type OpName, OVERFLOW_SCALE } from "../../core/operator";
import { Float8Lanes } from "./float8";
import { type JumpLabel, type MemoryOperand, type Register, sized } from "./operands";
import type { Emitter, FloatOp } from "./target";

// The loops have the first `2 * unroll` vector registers. After those come two for scratch, and these for constants.
const [FLIP, NAN, DIVISOR, ONES, ROUNDING, SCALE] = [2, 3, 4, 5, 6, 7];

export function scratch(emit: Emitter, { bytes }: Register): [Register, Register] {
  return [emit.vector(2 * emit.unroll, bytes), emit.vector(2 * emit.unroll + 1, bytes)];
}

export class Lanes {
  readonly #emit: Emitter;
  readonly #type: ElementType;
  readonly #op: OpName;
  readonly #terms: Register;
  readonly #float8: Float8Lanes | undefined;
  /** Narrow floats are widened to float32 lanes. */
  readonly laneBytes: number;
  /** Whether a sum can overflow its lane though the result is finite. */
  readonly mayOverflow: boolean;

  /** Emits what fills the constant registers. `terms` holds the number by which `avg` divides. */
  constructor(emit: Emitter, type: ElementType, op: OpName, terms: Register) {
    this.#emit = emit;
    this.#type = type;
    this.#op = op;
    this.#terms = terms;
    const format = FLOAT8_FORMATS[type.name];
    this.laneBytes = type.kind === "float" ? Math.max(4, type.bytes) : type.bytes;
    this.mayOverflow = op === "avg" && type.kind === "float" && type.name !== "float16" && !format;

    if (this.#flip !== 0n) this.#fill(FLIP, this.#flip);
    if (type.kind === "float") this.#fill(NAN, this.laneBytes === 4 ? 0x7fc0_0000n : 0x7ff8_0000_0000_0000n);
    if (type.name === "bfloat16") {
      this.#fill(ONES, 1n);
      this.#fill(ROUNDING, 0x7fffn);
    }
    this.#float8 = format && new Float8Lanes(emit, format, (x) => [...scratch(emit, x), this.#constant(ONES, x.bytes)]);
    if (this.mayOverflow) {
      const scale = this.laneBytes === 4 ? Float32Array.of(OVERFLOW_SCALE, 0) : Float64Array.of(OVERFLOW_SCALE);
      this.#fill(SCALE, new BigUint64Array(scale.buffer)[0]!);
    }
    if (op === "avg") emit.fillWithFloat(Math.max(4, this.laneBytes), this.#constant(DIVISOR), terms);
  }

  /** Loads `bytes` of elements: enough to fill `x`, or exactly one. */
  load(x: Register, from: MemoryOperand, bytes: number): void {
    const emit = this.#emit;
    const isPlain = bytes === this.#type.bytes || this.laneBytes === this.#type.bytes;
    if (isPlain) emit.load(x, from, bytes);
    if (this.#float8) {
      this.#float8.widen(x, isPlain ? undefined : from);
    } else if (this.#type.name === "float16") {
      emit.fromFloat16(x, isPlain ? x : from);
    } else if (this.#type.name === "bfloat16") {
      if (!isPlain) emit.loadExtended(x, from, 2);
      emit.shift("left", 4, x, x, 16);
    }
    this.#applyFlip(x);
  }

  /** `x = op(x, y)` */
  combine(x: Register, y: Register): void {
    const [emit, op, isFloat] = [this.#emit, this.#op, this.#type.kind === "float"];
    if (op === "sum" || op === "avg") {
      if (isFloat) this.#float("add", x, x, y);
      else emit.add(this.laneBytes, x, x, y);
    } else if (op === "prod") {
      if (isFloat) this.#float("mul", x, x, y);
      else emit.multiply(this.laneBytes, x, y);
    } else if (op === "min" || op === "max") {
      if (isFloat) emit.minOfFloats(this.laneBytes, x, y);
      else emit.min(this.laneBytes, x, y);
    } else {
      emit.bitwise(op, x, x, y);
    }
  }

  /** Turns a sum of floats into their average, if that is the operator. */
  divide(x: Register): void {
    if (this.#op === "avg" && this.#type.kind === "float") this.#float("div", x, x, this.#constant(DIVISOR, x.bytes));
  }

  /** Takes a factor for `scale` that fills 64 bits, and has `divide` undo it. */
  useScale(factor: Register): void {
    const [scale, divisor] = [this.#constant(SCALE), this.#constant(DIVISOR)];
    this.#emit.fill(scale, factor);
    this.#float("mul", divisor, divisor, scale);
  }

  scale(x: Register): void {
    this.#float("mul", x, x, this.#constant(SCALE, x.bytes));
  }

  /** Jumps only if every lane of these is finite. */
  jumpIfFinite([first, ...rest]: readonly Register[], to: JumpLabel): void {
    const [all] = scratch(this.#emit, first!);
    for (const [i, x] of rest.entries()) this.#float("add", all, i === 0 ? first! : all, x);
    this.#emit.jumpIfNone(this.#findNotFinite(rest.length > 0 ? all : first!), to);
  }

  /** Adds the elements at `from` to `sum`, scaled so that it cannot overflow. */
  addScaled(sum: Register, from: MemoryOperand, bytes: number): void {
    const [term] = scratch(this.#emit, sum);
    this.load(term, from, bytes);
    this.scale(term);
    this.#float("add", sum, sum, term);
  }

  /** Replaces the averages in `x` that are not finite with those of the scaled `sum`. */
  replaceNotFinite(x: Register, sum: Register): void {
    const [divisor] = scratch(this.#emit, x);
    this.#float("mul", divisor, this.#constant(DIVISOR, x.bytes), this.#constant(SCALE, x.bytes));
    this.#float("div", sum, sum, divisor);
    this.#emit.blend(this.laneBytes, x, sum, this.#findNotFinite(x));
  }

  /** After `divide`, turns the accumulator into `bytes` of elements, ready to store, and returns the register that holds them. */
  finish(x: Register, bytes: number): Register {
    const [emit, type] = [this.#emit, this.#type];
    this.#applyFlip(x);
    if (type.kind !== "float") {
      if (this.#op === "avg") this.#divideIntegers(x, bytes);
      return x;
    }
    // A NaN's payload depends on the CPU and on operand order, so every NaN becomes the standard one.
    emit.blend(this.laneBytes, x, this.#constant(NAN, x.bytes), this.#findNans(x));
    if (type.accumulator === type) return x;

    const narrow = sized(x, Math.max(16, (x.bytes * type.bytes) / 4));
    if (type.name === "float16") {
      emit.toFloat16(narrow, x);
    } else {
      if (this.#float8) this.#float8.round(x);
      else this.#roundToBfloat16(x);
      emit.pack(narrow, x, type.bytes);
    }
    return narrow;
  }

  #constant(which: number, bytes = this.#emit.width): Register {
    return this.#emit.vector(2 * this.#emit.unroll + which, bytes);
  }

  #fill(which: number, lane: bigint): void {
    this.#emit.fill(this.#constant(which), (lane * (2n ** 64n - 1n)) / (2n ** BigInt(8 * this.laneBytes) - 1n));
  }

  #float(op: FloatOp, to: Register, a: Register, b: Register): void {
    this.#emit.float(op, this.laneBytes, to, a, b);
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
    if (this.#flip !== 0n) this.#emit.bitwise("xor", x, x, this.#constant(FLIP, x.bytes));
  }

  #findNotFinite(x: Register): Register {
    const [, difference] = scratch(this.#emit, x);
    this.#float("sub", difference, x, x);
    return this.#findNans(difference);
  }

  #findNans(x: Register): Register {
    return this.#emit.findNans(this.laneBytes, x, this.#constant(NAN, x.bytes));
  }

  #roundToBfloat16(x: Register): void {
    const emit = this.#emit;
    const [odd] = scratch(emit, x);
    emit.shift("right", 4, odd, x, 16);
    emit.bitwise("and", odd, odd, this.#constant(ONES, x.bytes));
    emit.add(4, x, x, this.#constant(ROUNDING, x.bytes));
    emit.add(4, x, x, odd);
    emit.shift("right", 4, x, x, 16);
  }

  #divideIntegers(x: Register, bytes: number): void {
    const emit = this.#emit;
    const isSigned = this.#type.kind === "signed";
    if (this.laneBytes >= 4) {
      emit.divideEach(this.laneBytes, isSigned, x, bytes, this.#terms);
      return;
    }
    // float32 divides narrow integers exactly. Each place within a 32-bit lane takes its turn.
    const bits = 8 * this.laneBytes;
    const [part, result] = scratch(emit, x);
    emit.bitwise("xor", result, result, result);
    for (let above = 0; above < 32; above += bits) {
      emit.shift("left", 4, part, x, above);
      emit.shift(isSigned ? "signed" : "right", 4, part, part, 32 - bits);
      emit.toFloat32(part);
      emit.float("div", 4, part, part, this.#constant(DIVISOR, x.bytes));
      emit.toInt32(part);
      emit.shift("left", 4, part, part, 32 - bits);
      emit.shift("right", 4, part, part, above);
      emit.bitwise("or", result, result, part);
    }
    emit.set(x, result);
  }
}
