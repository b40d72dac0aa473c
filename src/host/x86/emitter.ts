// The steps of the host kernels in AVX2 and AVX-512. Any of them may use rax and rdx.
import { scratch } from "../vector/lanes";
import type { Bitwise, Emitter, FloatOp, Intent, Shift } from "../vector/target";
import type { Asm } from "./assembler";
import type { JumpLabel, MemoryOperand, Register } from "./operands";
import { at, k1, r8, r9, r10, r11, rax, rcx, rdi, rdx, rsi, rsp, sized, vector } from "./operands";

const UNORDERED = 3;
const NEAREST_EVEN = 0;
/** A leaf function may use the 128 bytes below its stack pointer. */
const RED_ZONE = -128;

const packed = (laneBytes: number): "ps" | "pd" => (laneBytes === 4 ? "ps" : "pd");
const suffix = (laneBytes: number): "b" | "w" | "d" | "q" =>
  (({ 1: "b", 2: "w", 4: "d", 8: "q" }) as const)[laneBytes]!;
const SHIFTS = { left: "vpsll", right: "vpsrl", signed: "vpsra" } as const;

export class AvxEmitter implements Emitter {
  readonly #asm: Asm;
  readonly width: number;
  readonly leastWidth = 32;
  readonly unroll = 4;
  readonly args = [rdi, rsi, rdx, rcx, r8] as const;
  readonly locals = [r9, r10, r11] as const;
  readonly vector = vector;

  constructor(asm: Asm, width: number) {
    this.#asm = asm;
    this.width = width;
  }

  place(label: JumpLabel): void {
    this.#asm(label);
  }

  jump(to: JumpLabel): void {
    this.#asm("jmp", to);
  }

  jumpIfBelow(a: Register, b: Register, to: JumpLabel): void {
    this.#asm("cmp", a, b);
    this.#asm("jb", to);
  }

  jumpIfPast(start: Register, more: number, end: Register, to: JumpLabel): void {
    this.#asm("lea", rax, at(start, more));
    this.#asm("cmp", rax, end);
    this.#asm("ja", to);
  }

  leave(hasStreamed: boolean): void {
    this.#asm("vzeroupper");
    if (hasStreamed) this.#asm("sfence");
    this.#asm("ret");
  }

  set(to: Register, from: Register | MemoryOperand | number): void {
    if (from === 0) this.#asm("xor", to, to);
    else this.#asm(to.kind === "vector" ? "vmovups" : "mov", to, from);
  }

  sum(to: Register, a: Register, b: Register | number): void {
    if (to === a) this.#asm("add", to, b);
    else this.#asm("lea", to, typeof b === "number" ? at(a, b) : at(a, 0, b));
  }

  loadAddress(to: Register, table: Register, entry?: Register): void {
    this.#asm("vcvttsd2si", to, entry ? at(table, 0, entry, 8) : at(table));
  }

  locate(base: Register, index: Register, scale: 1 | 2 | 4): MemoryOperand {
    return at(base, 0, index, scale);
  }

  prefetch(intent: Intent, place: MemoryOperand): void {
    this.#asm(intent === "write" ? "prefetchw" : "prefetcht0", place);
  }

  load(x: Register, from: MemoryOperand, bytes: number): void {
    const eax = sized(rax, 4);
    if (bytes < 4) this.#asm(bytes === 1 ? "movzxb" : "movzxw", eax, from);
    this.#asm(moveOf(bytes), x, bytes < 4 ? eax : from);
  }

  store(to: MemoryOperand, x: Register, bytes: number): void {
    if (bytes < 4) this.#asm(bytes === 1 ? "vpextrb" : "vpextrw", to, x, 0);
    else this.#asm(moveOf(bytes), to, x);
  }

  stream(to: MemoryOperand, x: Register): void {
    this.#asm("vmovntps", to, x);
  }

  fill(x: Register, bits: bigint | Register): void {
    if (typeof bits === "bigint") this.#asm("mov", rax, bits);
    this.#asm("vmovq", sized(x, 16), typeof bits === "bigint" ? rax : bits);
    this.#asm("vpbroadcastq", x, sized(x, 16));
  }

  fillWithFloat(laneBytes: number, x: Register, integer: Register): void {
    this.#asm("vmovq", sized(x, 16), integer);
    this.#asm("vpbroadcastd", x, sized(x, 16));
    if (laneBytes === 8) this.#asm("vcvtdq2pd", x, sized(x, x.bytes / 2));
    else this.toFloat32(x);
  }

  keep(constants: readonly number[]): (x: Register, index: number) => void {
    for (const [i, value] of constants.entries()) {
      this.#asm("mov", sized(rax, 4), value);
      this.#asm("mov", at(rsp, RED_ZONE + 4 * i), sized(rax, 4));
    }
    return (x, index) => this.#asm("vpbroadcastd", x, at(rsp, RED_ZONE + 4 * index));
  }

  loadExtended(x: Register, from: MemoryOperand, elementBytes: number): void {
    this.#asm(elementBytes === 1 ? "vpmovzxbw" : "vpmovzxwd", x, from);
  }

  pack(to: Register, x: Register, elementBytes: number): void {
    if (x.bytes === 64) {
      this.#asm(elementBytes === 1 ? "vpmovdb" : "vpmovdw", to, x);
    } else if (x.bytes === 32) {
      const [high] = scratch(this, to);
      this.#asm("vextracti128", high, x, 1);
      this.#asm("vpackusdw", to, to, high);
      if (elementBytes === 1) this.#asm("vpackuswb", to, to, to);
    }
  }

  fromFloat16(x: Register, from: Register | MemoryOperand): void {
    this.#asm("vcvtph2ps", x, from);
  }

  toFloat16(to: Register, x: Register): void {
    this.#asm("vcvtps2ph", to, x, NEAREST_EVEN);
  }

  toFloat32(x: Register): void {
    this.#asm("vcvtdq2ps", x, x);
  }

  toInt32(x: Register): void {
    this.#asm("vcvttps2dq", x, x);
  }

  bitwise(op: Bitwise, to: Register, a: Register, b: Register): void {
    this.#asm(`v${op}ps`, to, a, b);
  }

  shift(kind: Shift, laneBytes: 2 | 4, to: Register, x: Register, bits: number): void {
    this.#asm(`${SHIFTS[kind]}${laneBytes === 2 ? "w" : "d"}`, to, x, bits);
  }

  add(laneBytes: number, to: Register, a: Register, b: Register): void {
    this.#asm(`vpadd${suffix(laneBytes)}`, to, a, b);
  }

  subtract32(x: Register, y: Register): void {
    this.#asm("vpsubd", x, x, y);
  }

  max32(x: Register, y: Register): void {
    this.#asm("vpmaxsd", x, x, y);
  }

  min(laneBytes: number, x: Register, y: Register): void {
    if (laneBytes < 8 || x.bytes === 64) {
      this.#asm(`vpmins${suffix(laneBytes)}`, x, x, y);
    } else {
      const [greater] = scratch(this, x);
      this.#asm("vpcmpgtq", greater, x, y);
      this.blend(laneBytes, x, y, greater);
    }
  }

  multiply(laneBytes: number, x: Register, y: Register): void {
    const asm = this.#asm;
    const [a, b] = scratch(this, x);
    if (laneBytes === 1) {
      // There is no byte multiply: the odd and the even bytes each go through a 16-bit one.
      asm("vpsrlw", a, x, 8);
      asm("vpsrlw", b, y, 8);
      asm("vpmullw", a, a, b);
      asm("vpsllw", a, a, 8);
      asm("vpmullw", x, x, y);
      asm("vpsllw", x, x, 8);
      asm("vpsrlw", x, x, 8);
      asm("vorps", x, x, a);
    } else if (laneBytes === 8) {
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
      asm(laneBytes === 2 ? "vpmullw" : "vpmulld", x, x, y);
    }
  }

  divideEach(laneBytes: number, isSigned: boolean, x: Register, bytes: number, divisor: Register): void {
    const asm = this.#asm;
    const value = sized(rax, laneBytes);
    asm("vmovups", at(rsp, RED_ZONE), x);
    for (let offset = RED_ZONE; offset < RED_ZONE + bytes; offset += laneBytes) {
      asm("mov", value, at(rsp, offset));
      if (isSigned) asm(laneBytes === 4 ? "cdq" : "cqo");
      else asm("xor", rdx, rdx);
      asm(isSigned ? "idiv" : "div", sized(divisor, laneBytes));
      asm("mov", at(rsp, offset), value);
    }
    asm("vmovups", x, at(rsp, RED_ZONE));
  }

  float(op: FloatOp, laneBytes: number, to: Register, a: Register, b: Register): void {
    this.#asm(`v${op}${packed(laneBytes)}`, to, a, b);
  }

  /** vmin gives its second operand for a NaN or two zeros. The OR of both orders keeps the NaN, and -0. */
  minOfFloats(laneBytes: number, x: Register, y: Register): void {
    const [other] = scratch(this, x);
    this.float("min", laneBytes, other, y, x);
    this.float("min", laneBytes, x, x, y);
    this.#asm("vorps", x, x, other);
  }

  findNans(laneBytes: number, x: Register): Register {
    const isNan = x.bytes === 64 ? k1 : scratch(this, x)[0];
    this.#asm(`vcmp${packed(laneBytes)}`, isNan, x, x, UNORDERED);
    return isNan;
  }

  blend(laneBytes: number, x: Register, y: Register, where: Register): void {
    if (where === k1) {
      this.#asm(`vblendm${packed(laneBytes)}`, { ...x, mask: where }, x, y);
    } else {
      this.#asm("vandnps", x, where, x);
      this.#asm("vandps", where, where, y);
      this.#asm("vorps", x, x, where);
    }
  }

  jumpIfNone(where: Register, to: JumpLabel): void {
    this.#asm(where === k1 ? "kortestw" : "vptest", where, where);
    this.#asm("je", to);
  }
}

function moveOf(bytes: number): "vmovd" | "vmovsd" | "vmovups" {
  return bytes <= 4 ? "vmovd" : bytes === 8 ? "vmovsd" : "vmovups";
}
