import { bind } from "../../../ffi/bind";
import type { Functions, Signature } from "../../../ffi/signature";
import { mapExecutable } from "../memory";
import { type Form, INSTRUCTIONS, type Mnemonic } from "./instructions";
import type { JumpLabel, MemoryOperand, Register, X86Operand } from "./operands";

/** `asm("add", rax, 8)` emits an instruction, destination first, and `asm(label)` places a label. */
export type Asm = (head: Mnemonic | JumpLabel, ...operands: X86Operand[]) => void;

/** A function of the System V ABI: arguments in rdi, rsi, rdx, rcx, r8 and r9, and the result in rax. */
export type Routine = (asm: Asm) => void;

export function assemble(routine: Routine): Uint8Array {
  const code: number[] = [];
  const labels = new Map<X86Operand, number>();
  const jumps: { end: number; target: X86Operand }[] = [];
  routine((head, ...operands) => {
    if (typeof head !== "string") return void labels.set(head, code.length);
    const forms: readonly Form[] = INSTRUCTIONS[head];
    const form = forms.find(
      ([roles]) => roles.length === operands.length && operands.every((o, i) => fits(roles[i]!, o)),
    );
    if (!form) throw new TypeError(`No form of ${head} takes these operands.`);
    code.push(...encode(form, operands));
    if (form[0] === "j") jumps.push({ end: code.length, target: operands[0]! });
  });
  for (const { end, target } of jumps) code.splice(end - 4, 4, ...littleEndian(labels.get(target)! - end, 4));
  return Uint8Array.from(code);
}

/** Assembles a routine and makes it callable. */
export function makeCallable<S extends Signature>(routine: Routine, signature: S): Functions<{ f: S }>["f"] {
  return bind(mapExecutable(assemble(routine)), signature);
}

function fits(role: string, operand: X86Operand): boolean {
  if (typeof operand === "number") return role === "b" || role === "d";
  if (typeof operand === "bigint") return role === "q";
  if (operand.kind === "label") return role === "j";
  return role === "m" || (operand.kind !== "memory" && "rvo".includes(role));
}

function littleEndian(value: number | bigint, bytes: number): number[] {
  return Array.from({ length: bytes }, (_, i) => Number(BigInt.asUintN(8, BigInt(value) >> BigInt(8 * i))));
}

function encode([roles, encoding]: Form, operands: X86Operand[]): number[] {
  const words = encoding.split(" ");
  const bytes = words.filter((word) => /^[0-9A-F]{2}$/.test(word)).map((word) => Number.parseInt(word, 16));
  const digit = Number(words.find((word) => word.startsWith("/"))?.slice(1) ?? 0);
  const operand = <T extends X86Operand>(role: string): T | undefined => operands[roles.indexOf(role)] as T | undefined;
  const registers = operands.filter((o): o is Register => typeof o === "object" && "number" in o);

  const reg = operand<Register>("r")?.number ?? digit;
  const rm = operand<Register | MemoryOperand>("m") ?? operand<Register>("o");
  const base = rm?.kind === "memory" ? rm.base : rm;
  const index = rm?.kind === "memory" ? rm.index : undefined;
  // The fourth bit of each register number travels in the prefix, as R, X and B.
  const rxb = ((reg >> 3) << 2) | (((index?.number ?? 0) >> 3) << 1) | ((base?.number ?? 0) >> 3);
  const wide = registers.some(({ kind, bytes }) => kind === "general" && bytes === 8) ? 1 : 0;

  const code: number[] = [];
  if (words[0] === "V") {
    const length = Math.max(...registers.map(({ kind, bytes }) => (kind === "vector" ? bytes : 0)));
    const pp = [0x66, 0xf3, 0xf2].indexOf(bytes[0]!) + 1;
    const map = bytes.length - (pp ? 1 : 0) === 2 ? 1 : bytes.at(-2) === 0x38 ? 2 : 3;
    const extensions = ((~rxb & 7) << 5) | map;
    const source = ((~(operand<Register>("v")?.number ?? 0) & 15) << 3) | pp;
    if (length === 64) {
      const w = words.includes("W") ? 0x80 : 0;
      code.push(0x62, extensions | 0x10, w | source | 4, 0x48 | (registers[0]?.mask?.number ?? 0));
    } else {
      code.push(0xc4, extensions, (wide << 7) | source | (length === 32 ? 4 : 0));
    }
    code.push(bytes.at(-1)!);
  } else {
    if (wide || rxb) code.push(0x40 | (wide << 3) | rxb);
    code.push(...(roles.includes("o") ? [bytes[0]! + (base!.number & 7)] : bytes));
  }

  if (roles.includes("m")) code.push(...modRM(reg & 7, rm!));
  for (const [role, size] of Object.entries({ b: 1, d: 4, q: 8 })) {
    if (roles.includes(role)) code.push(...littleEndian(operand<number | bigint>(role)!, size));
  }
  return roles === "j" ? [...code, 0, 0, 0, 0] : code;
}

/** Memory always takes a SIB byte and a 32-bit offset: one shape, free of special registers and EVEX's scaling. */
function modRM(reg: number, rm: Register | MemoryOperand): number[] {
  if (rm.kind !== "memory") return [0xc0 | (reg << 3) | (rm.number & 7)];
  const NO_INDEX = 4;
  const sib = (Math.log2(rm.scale ?? 1) << 6) | (((rm.index?.number ?? NO_INDEX) & 7) << 3) | (rm.base.number & 7);
  return [0x84 | (reg << 3), sib, ...littleEndian(rm.offset, 4)];
}
