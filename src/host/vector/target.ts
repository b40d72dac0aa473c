// What an instruction set must supply to run the host kernels.
import type { Functions, Signature } from "../../../ffi/signature";
import type { JumpLabel, MemoryOperand, Register } from "./operands";

/** `Asm` is the function through which its assembler takes instructions. */
export interface Target<Asm> {
  emitter(asm: Asm): Emitter;
  makeCallable<S extends Signature>(routine: (asm: Asm) => void, signature: S): Functions<{ f: S }>["f"];
  /** The members of `HostKernels` that are no loops over data. */
  readonly routines: Record<
    "fetch" | "claim" | "publish" | "poll" | "yieldFor" | "load" | "wake" | "addressOf",
    (asm: Asm) => void
  >;
}

export type Intent = "read" | "write";
export type Bitwise = "and" | "or" | "xor";
/** `right` shifts zeros in, and `signed` the sign. */
export type Shift = "left" | "right" | "signed";
/** `min` gives a NaN if its second operand is one. */
export type FloatOp = "add" | "sub" | "mul" | "div" | "min";

/**
 * The steps that loops and lanes are written in. Each emits an instruction or a few, destination first. A vector step may
 * change the two `scratch` registers only where it says so.
 */
export interface Emitter {
  /** The bytes of the widest and of the narrowest vector that a loop fills. */
  readonly width: number;
  readonly leastWidth: number;
  /** How many vectors a turn of the main loop handles. */
  readonly unroll: number;
  /** The routine's arguments. The third lasts only until the first `divideEach`. */
  readonly args: readonly [Register, Register, Register, Register, Register];
  readonly locals: readonly [Register, Register, Register];
  /** One of the `2 * unroll + 8` vector registers that a routine may change. */
  vector(index: number, bytes: number): Register;

  place(label: JumpLabel): void;
  jump(to: JumpLabel): void;
  jumpIfBelow(a: Register, b: Register, to: JumpLabel): void;
  /** Jumps if `start + more > end`. */
  jumpIfPast(start: Register, more: number, end: Register, to: JumpLabel): void;
  /** Returns. What it has streamed is then ordered as other stores are. */
  leave(hasStreamed: boolean): void;

  /** Sets a general register, or copies a vector register. */
  set(to: Register, from: Register | MemoryOperand | number): void;
  sum(to: Register, a: Register, b: Register | number): void;
  /** Reads an address from a table of doubles: that `entry`, or the first. It may use scratch. */
  loadAddress(to: Register, table: Register, entry?: Register): void;
  /** The place `base + index * scale`, to which offsets may be added. It holds until either register changes. */
  locate(base: Register, index: Register, scale: 1 | 2 | 4): MemoryOperand;
  prefetch(intent: Intent, place: MemoryOperand): void;

  /** Loads the low `bytes` of a register, and zeroes the rest. */
  load(x: Register, from: MemoryOperand, bytes: number): void;
  store(to: MemoryOperand, x: Register, bytes: number): void;
  /** Stores a whole register past the caches. */
  stream(to: MemoryOperand, x: Register): void;

  /** Repeats 64 bits. */
  fill(x: Register, bits: bigint | Register): void;
  fillWithFloat(laneBytes: number, x: Register, integer: Register): void;
  /** Keeps 32-bit constants outside the vector registers, and returns what fills a register with one. */
  keep(constants: readonly number[]): (x: Register, index: number) => void;

  /** Loads an element for each float32 lane, and pads each with zeros to twice its size. */
  loadExtended(x: Register, from: MemoryOperand, elementBytes: number): void;
  /** Packs 32-bit lanes that each hold a narrower element into `to`, the low part of `x`. It may use scratch. */
  pack(to: Register, x: Register, elementBytes: number): void;
  fromFloat16(x: Register, from: Register | MemoryOperand): void;
  /** Rounds to the nearest, ties to even. */
  toFloat16(to: Register, x: Register): void;
  toFloat32(x: Register): void;
  /** Truncates. */
  toInt32(x: Register): void;

  bitwise(op: Bitwise, to: Register, a: Register, b: Register): void;
  shift(kind: Shift, laneBytes: 2 | 4, to: Register, x: Register, bits: number): void;
  add(laneBytes: number, to: Register, a: Register, b: Register): void;
  subtract32(x: Register, y: Register): void;
  max32(x: Register, y: Register): void;
  /** Of signed integers. On 64-bit lanes it may use scratch. */
  min(laneBytes: number, x: Register, y: Register): void;
  /** Of integers. It may use scratch. */
  multiply(laneBytes: number, x: Register, y: Register): void;
  /** Divides the low `bytes` of wide integers one by one, as no vector unit does it. */
  divideEach(laneBytes: number, isSigned: boolean, x: Register, bytes: number, divisor: Register): void;

  float(op: FloatOp, laneBytes: number, to: Register, a: Register, b: Register): void;
  /** As `Math.min`: a NaN wins, and -0 is below 0. It may use scratch. */
  minOfFloats(laneBytes: number, x: Register, y: Register): void;
  /**
   * `x` must come from arithmetic, which leaves no NaN signalling. Returns a mask, which may be the first scratch register.
   * It serves one `blend` or `jumpIfNone`.
   */
  findNans(laneBytes: number, x: Register, standardNan: Register): Register;
  /** `x = where ? y : x` */
  blend(laneBytes: number, x: Register, y: Register, where: Register): void;
  jumpIfNone(where: Register, to: JumpLabel): void;
}
