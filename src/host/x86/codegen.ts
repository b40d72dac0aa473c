// The x86-64 code for one function of ir.ts.
import type { Asm } from "./assembler";
import type { Mnemonic } from "./instructions";
import type { Instruction, IrFunction, Place, Temporary, Value } from "./ir";
import type { JumpLabel, MemoryOperand, Register } from "./operands";
import {
  at,
  label,
  r8,
  r9,
  r10,
  r11,
  r12,
  r13,
  r14,
  r15,
  rax,
  rbp,
  rbx,
  rcx,
  rdi,
  rdx,
  rsi,
  rsp,
  sized,
  vector,
} from "./operands";
import { allocate, type Homes } from "./registers";

/** No temporary has the first four, or rax, so any instruction's code may use them. */
const ARGUMENTS = [rdi, rsi, rdx, rcx, r8, r9];
const VOLATILE = [r10, r11, r8, r9];
const PRESERVED = [rbx, r12, r13, r14, r15];
/** The bottom of a frame is for a call's seventh and eighth argument, and for its fifth and sixth on their way. */
const OUTGOING = [6, 7, 4, 5];
const xmm0 = vector(0, 16);

const ARITHMETIC: Record<string, Mnemonic> = {
  "+": "add",
  "-": "sub",
  "*": "imul",
  "&": "and",
  "|": "or",
  "<<": "shl",
  ">>": "sar",
};
const JUMPS: Record<string, Mnemonic> = { "===": "je", "!==": "jne", "<": "jl", "<=": "jle", ">": "jg", ">=": "jge" };
const LOADS = { word: "mov", int: "movsxd", float: "vcvttsd2si" } as const;

type Operand = Register | MemoryOperand | number;

const isRegister = (operand: Operand): operand is Register => typeof operand === "object" && operand.kind !== "memory";
const isPowerOfTwo = (value: Value): value is number => typeof value === "number" && Number.isInteger(Math.log2(value));

export class FunctionEmitter {
  readonly #asm: Asm;
  readonly #function: IrFunction;
  readonly #homes: Homes;
  readonly #end = label();

  constructor(asm: Asm, fn: IrFunction) {
    this.#asm = asm;
    this.#function = fn;
    this.#homes = allocate(fn, VOLATILE, PRESERVED);
  }

  /** The routine's outermost function is given the label at which it returns 0, whatever function jumps there. */
  emit(thrown?: JumpLabel): void {
    const [asm, { parameters, code }] = [this.#asm, this.#function];
    const homes = new Set(this.#homes.values());
    const saved = thrown ? [rbp, ...PRESERVED] : PRESERVED.filter((register) => homes.has(register));
    const slots = OUTGOING.length + [...homes].filter((home) => typeof home === "number").length;
    // With the return address, frames keep the stack aligned.
    const frameBytes = 8 * ((slots + saved.length) | 1);
    asm("sub", rsp, frameBytes);
    for (const [i, register] of saved.entries()) asm("mov", at(rsp, 8 * (slots + i)), register);
    if (thrown) asm("mov", rbp, rsp);
    if (parameters[5]) asm("mov", rax, r9);
    for (const i of [4, 5, 0, 1, 2, 3]) if (parameters[i]) this.#set(parameters[i], i === 5 ? rax : ARGUMENTS[i]!);
    for (const [i, instruction] of code.entries()) if (!this.#fallsThrough(i)) this.#instruction(instruction);
    if (thrown) {
      asm(thrown);
      asm("mov", rsp, rbp);
      asm("mov", rax, 0);
    }
    asm(this.#end);
    for (const [i, register] of saved.entries()) asm("mov", register, at(rsp, 8 * (slots + i)));
    asm("add", rsp, frameBytes);
    asm("ret");
  }

  /** Whether it is a jump to where it would go anyway. */
  #fallsThrough(i: number): boolean {
    const { code } = this.#function;
    const jump = code[i]!;
    if (jump.kind !== "jump") return false;
    for (let next = code[++i]; next?.kind === "label"; next = code[++i]) if (next.label === jump.label) return true;
    return false;
  }

  #instruction(instruction: Instruction): void {
    const asm = this.#asm;
    const [to, a, b] = [instruction.to!, instruction.args[0]!, instruction.args[1]!];
    switch (instruction.kind) {
      case "move":
        this.#set(to, this.#inRegister(a, this.#registerFor(to)));
        break;
      case "calculate":
        this.#set(to, this.#calculate(instruction.operator, this.#registerFor(to), a, b));
        break;
      case "load":
        if (!this.#homes.has(to)) break;
        asm(LOADS[instruction.place.as], this.#registerFor(to), this.#address(instruction.place, a, b));
        this.#set(to, this.#registerFor(to));
        break;
      case "store":
        this.#store(
          instruction.place,
          this.#inRegister(a, rax),
          this.#address(instruction.place, b, instruction.args[2]),
        );
        break;
      case "label":
        asm(instruction.label);
        break;
      case "jump":
        asm("jmp", instruction.label);
        break;
      case "branch":
        asm("cmp", this.#inRegister(a, rax), this.#operandOf(b, rcx));
        asm(JUMPS[instruction.operator]!, instruction.label);
        break;
      case "call":
        this.#call(instruction.args, instruction.label);
        this.#set(to, rax);
        break;
      default:
        if (a !== undefined) this.#load(rax, a);
        asm("jmp", this.#end);
    }
  }

  /** Returns the register that has the result, which is `wanted` if that is no more work. */
  #calculate(operator: string, wanted: Register, a: Value, b: Value): Register {
    const asm = this.#asm;
    const right = this.#operandOf(b, rcx);
    const left = this.#operandOf(a, rax);
    if (operator === "|" && b === 0) {
      asm("movsxd", wanted, sized(this.#inRegister(a, rax), 4));
      return wanted;
    }
    if (operator === "+" && isRegister(left) && (typeof right === "number" || isRegister(right))) {
      asm("lea", wanted, typeof right === "number" ? at(left, right) : at(left, 0, right));
      return wanted;
    }
    const shifts = (operator === "*" || operator === "/") && isPowerOfTwo(b);
    const divides = !shifts && (operator === "/" || operator === "%");
    const result = divides || right === wanted ? rax : wanted;
    this.#load(result, a);
    if (shifts) {
      asm(operator === "*" ? "shl" : "sar", result, Math.log2(b));
    } else if (divides) {
      asm("cqo");
      asm("idiv", this.#inRegister(b, rcx));
      if (operator === "%") return rdx;
    } else if (operator === "min" || operator === "max") {
      const other = this.#inRegister(b, rcx);
      asm("cmp", result, other);
      asm(operator === "min" ? "cmovg" : "cmovl", result, other);
    } else {
      asm(ARITHMETIC[operator]!, result, operator === "*" ? this.#inRegister(b, rcx) : right);
      if (operator === "|" || operator === "<<") asm("movsxd", result, sized(result, 4));
    }
    return result;
  }

  #store({ as }: Place, value: Register, to: MemoryOperand): void {
    if (as === "float") {
      this.#asm("vxorps", xmm0, xmm0, xmm0);
      this.#asm("vcvtsi2sd", xmm0, xmm0, value);
      this.#asm("vmovsd", to, xmm0);
    } else {
      this.#asm("mov", to, as === "int" ? sized(value, 4) : value);
    }
  }

  #call(all: readonly Value[], target: JumpLabel | undefined): void {
    const args = target ? all : all.slice(0, -1);
    const outgoing = (i: number): MemoryOperand => at(rsp, 8 * OUTGOING.indexOf(i));
    for (const [i, value] of args.entries()) {
      if (i < 4) this.#load(ARGUMENTS[i]!, value);
      else this.#asm("mov", outgoing(i), this.#inRegister(value, rax));
    }
    if (!target) this.#load(rax, all.at(-1)!);
    for (const i of [4, 5]) if (i < args.length) this.#asm("mov", ARGUMENTS[i]!, outgoing(i));
    this.#asm("call", target ?? rax);
  }

  #address({ as, offset }: Place, base: Value, index: Value | undefined): MemoryOperand {
    const register = this.#inRegister(base, rdx);
    return index === undefined
      ? at(register, offset)
      : at(register, offset, this.#inRegister(index, rcx), as === "int" ? 4 : 8);
  }

  /** A constant that is too large for an instruction goes in `spare`. */
  #operandOf(value: Value, spare: Register): Operand {
    if (typeof value !== "number") {
      const home = this.#homes.get(value)!;
      return typeof home === "number" ? at(rsp, 8 * (OUTGOING.length + home)) : home;
    }
    if (value === (value | 0)) return value;
    this.#asm("mov", spare, BigInt(value));
    return spare;
  }

  /** Its own, or else `spare`. */
  #inRegister(value: Value, spare: Register): Register {
    const operand = this.#operandOf(value, spare);
    if (isRegister(operand)) return operand;
    this.#asm("mov", spare, operand);
    return spare;
  }

  #load(register: Register, value: Value): void {
    const holder = this.#inRegister(value, register);
    if (holder !== register) this.#asm("mov", register, holder);
  }

  /** Where to work out a temporary's value. */
  #registerFor(temporary: Temporary): Register {
    const home = this.#homes.get(temporary);
    return typeof home === "object" ? home : rax;
  }

  #set(temporary: Temporary, from: Register): void {
    const home = this.#homes.has(temporary) ? this.#operandOf(temporary, rax) : from;
    if (home !== from) this.#asm("mov", home, from);
  }
}
