// The steps of the host kernels in NEON. Any of them may use x16 and x17.
import { scratch } from "../vector/lanes";
import { at, general, type JumpLabel, type MemoryOperand, type Register, sized, vector } from "../vector/operands";
import type { Bitwise, Emitter, FloatOp, Intent, Shift } from "../vector/target";
import type { Asm } from "./assembler";
import type { Mnemonic } from "./instructions";
import { lane, lanes, lsl, x0, x1, x2, x3, x4, x5, x6, x7, x16, x17 } from "./operands";

const BITWISE = { and: "and", or: "orr", xor: "eor" } as const;
const SHIFTS = { left: "shl", right: "ushr", signed: "sshr" } as const;
/** An address has an index or an offset, but not both. So x9 to x15 hold places in the buffers of x0 to x6. */
const FIRST_CURSOR = 9;
const FLOAT32_LANES = 4;

/** An instruction holds 16 bits of a constant. */
export function moveImmediate(asm: Asm, to: Register, value: bigint): void {
  const partAt = (bit: number): number => Number(BigInt.asUintN(16, value >> BigInt(bit)));
  asm("mov", to, partAt(0));
  for (let bit = 16; bit < 8 * to.bytes; bit += 16) if (partAt(bit) !== 0) asm("movk", to, partAt(bit), lsl(bit));
}

export class NeonEmitter implements Emitter {
  readonly #asm: Asm;
  readonly width = 16;
  readonly leastWidth = 16;
  readonly unroll = 8;
  readonly args = [x0, x1, x2, x3, x4] as const;
  readonly locals = [x5, x6, x7] as const;

  constructor(asm: Asm) {
    this.#asm = asm;
  }

  /** v8 to v15 are the caller's. */
  vector(index: number, bytes: number): Register {
    return vector(index < 8 ? index : index + 8, bytes);
  }

  place(label: JumpLabel): void {
    this.#asm(label);
  }

  jump(to: JumpLabel): void {
    this.#asm("b", to);
  }

  jumpIfBelow(a: Register, b: Register, to: JumpLabel): void {
    this.#asm("cmp", a, b);
    this.#asm("b.lo", to);
  }

  jumpIfPast(start: Register, more: number, end: Register, to: JumpLabel): void {
    this.sum(x16, start, more);
    this.jumpIfBelow(end, x16, to);
  }

  leave(): void {
    this.#asm("ret");
  }

  set(to: Register, from: Register | MemoryOperand | number): void {
    if (typeof from === "number" || from.kind === "general") this.#asm("mov", to, from);
    else if (from.kind === "memory") this.#asm("ldr", to, from);
    else this.#onLanes("mov", 1, to, from);
  }

  sum(to: Register, a: Register, b: Register | number): void {
    this.#asm("add", to, a, b);
  }

  loadAddress(to: Register, table: Register, entry?: Register): void {
    const [address] = scratch(this, vector(0, 8));
    this.#asm("ldr", address, entry ? at(table, 0, entry, 8) : at(table));
    this.#asm("fcvtzu", to, address);
  }

  locate(base: Register, index: Register, scale: 1 | 2 | 4): MemoryOperand {
    const cursor = general(FIRST_CURSOR + base.number);
    this.#asm("add", cursor, base, index, lsl(Math.log2(scale)));
    return at(cursor);
  }

  prefetch(intent: Intent, place: MemoryOperand): void {
    this.#asm("prfm", intent === "write" ? "pstl1keep" : "pldl1keep", place);
  }

  load(x: Register, from: MemoryOperand, bytes: number): void {
    this.#asm("ldr", sized(x, bytes), from);
  }

  store(to: MemoryOperand, x: Register, bytes: number): void {
    this.#asm("str", sized(x, bytes), to);
  }

  /** Arm's server cores stop filling their caches by themselves, once they see whole lines written in a row. */
  stream(to: MemoryOperand, x: Register): void {
    this.store(to, x, x.bytes);
  }

  fill(x: Register, bits: bigint | Register): void {
    if (typeof bits === "bigint") moveImmediate(this.#asm, x16, bits);
    this.#asm("dup", lanes(x, 8), typeof bits === "bigint" ? x16 : bits);
  }

  fillWithFloat(laneBytes: number, x: Register, integer: Register): void {
    this.#asm("dup", lanes(x, laneBytes), sized(integer, laneBytes));
    this.#onLanes("scvtf", laneBytes, x, x);
  }

  /** Nothing may be kept below the stack pointer, so they stay in the code. */
  keep(constants: readonly number[]): (x: Register, index: number) => void {
    return (x, index) => {
      moveImmediate(this.#asm, sized(x16, 4), BigInt(constants[index]!));
      this.#asm("dup", lanes(x, 4), sized(x16, 4));
    };
  }

  loadExtended(x: Register, from: MemoryOperand, elementBytes: number): void {
    this.load(x, from, FLOAT32_LANES * elementBytes);
    this.#asm("uxtl", lanes(x, 2 * elementBytes), lanes(x, elementBytes, 8 / elementBytes));
  }

  pack(to: Register, x: Register, elementBytes: number): void {
    this.#asm("xtn", lanes(to, 2, 4), lanes(x, 4));
    if (elementBytes === 1) this.#asm("xtn", lanes(to, 1, 8), lanes(to, 2));
  }

  fromFloat16(x: Register, from: Register | MemoryOperand): void {
    if (from.kind === "memory") this.load(x, from, 2 * FLOAT32_LANES);
    this.#asm("fcvtl", lanes(x, 4), lanes(from.kind === "memory" ? x : from, 2, 4));
  }

  toFloat16(to: Register, x: Register): void {
    this.#asm("fcvtn", lanes(to, 2, 4), lanes(x, 4));
  }

  toFloat32(x: Register): void {
    this.#onLanes("scvtf", 4, x, x);
  }

  toInt32(x: Register): void {
    this.#onLanes("fcvtzs", 4, x, x);
  }

  bitwise(op: Bitwise, to: Register, a: Register, b: Register): void {
    this.#onLanes(BITWISE[op], 1, to, a, b);
  }

  /** Only a shift to the left can be by 0. */
  shift(kind: Shift, laneBytes: 2 | 4, to: Register, x: Register, bits: number): void {
    this.#asm(SHIFTS[bits === 0 ? "left" : kind], lanes(to, laneBytes), lanes(x, laneBytes), bits);
  }

  add(laneBytes: number, to: Register, a: Register, b: Register): void {
    this.#onLanes("add", laneBytes, to, a, b);
  }

  subtract32(x: Register, y: Register): void {
    this.#onLanes("sub", 4, x, x, y);
  }

  max32(x: Register, y: Register): void {
    this.#onLanes("smax", 4, x, x, y);
  }

  min(laneBytes: number, x: Register, y: Register): void {
    if (laneBytes < 8) {
      this.#onLanes("smin", laneBytes, x, x, y);
    } else {
      const [greater] = scratch(this, x);
      this.#onLanes("cmgt", 8, greater, x, y);
      this.#onLanes("bit", 1, x, y, greater);
    }
  }

  multiply(laneBytes: number, x: Register, y: Register): void {
    if (laneBytes < 8) {
      this.#onLanes("mul", laneBytes, x, x, y);
    } else {
      // NEON has no 64-bit multiply.
      this.#eachLane(8, x, x.bytes, (value, index) => {
        this.#asm("mov", x17, lane(y, 8, index));
        this.#asm("mul", value, value, x17);
      });
    }
  }

  divideEach(laneBytes: number, isSigned: boolean, x: Register, bytes: number, divisor: Register): void {
    this.#eachLane(laneBytes, x, bytes, (value) =>
      this.#asm(isSigned ? "sdiv" : "udiv", value, value, sized(divisor, laneBytes)),
    );
  }

  float(op: FloatOp, laneBytes: number, to: Register, a: Register, b: Register): void {
    this.#onLanes(`f${op}`, laneBytes, to, a, b);
  }

  minOfFloats(laneBytes: number, x: Register, y: Register): void {
    this.float("min", laneBytes, x, x, y);
  }

  /**
   * Its masks have zeros in the lanes that they mark. Only a quiet NaN has all the bits of the standard one.
   * `fcmeq` would save an instruction, but more than doubles the time of a sum under qemu.
   */
  findNans(laneBytes: number, x: Register, standardNan: Register): Register {
    const [isNumber] = scratch(this, x);
    this.bitwise("and", isNumber, x, standardNan);
    this.#onLanes("cmgt", laneBytes, isNumber, standardNan, isNumber);
    return isNumber;
  }

  blend(_laneBytes: number, x: Register, y: Register, where: Register): void {
    this.#onLanes("bif", 1, x, y, where);
  }

  jumpIfNone(where: Register, to: JumpLabel): void {
    this.#asm("uminv", sized(where, 4), lanes(where, 4));
    this.#asm("mov", sized(x16, 4), lane(where, 4, 0));
    this.#asm("cbnz", sized(x16, 4), to);
  }

  #onLanes(mnemonic: Mnemonic, laneBytes: number, ...registers: Register[]): void {
    this.#asm(mnemonic, ...registers.map((x) => lanes(x, laneBytes)));
  }

  /** Has `change` work on each lane of the low `bytes` in a general register. */
  #eachLane(laneBytes: number, x: Register, bytes: number, change: (value: Register, index: number) => void): void {
    const value = sized(x16, laneBytes);
    for (let index = 0; index < bytes / laneBytes; index++) {
      this.#asm("mov", value, lane(x, laneBytes, index));
      change(value, index);
      this.#asm("mov", lane(x, laneBytes, index), value);
    }
  }
}
