// The instructions for one function of compiler.ts. It allocates no registers: these routines wait for cache lines, not sums.
import { Struct } from "../struct";
import type { Asm } from "./assembler";
import type { Mnemonic } from "./instructions";
import {
  at,
  type JumpLabel,
  label,
  type MemoryOperand,
  r8,
  r9,
  rax,
  rbx,
  rcx,
  rdi,
  rdx,
  rsi,
  rsp,
  sized,
  vector,
} from "./operands";
import { type Block, binary, type Expression, number, type Statement } from "./parser";
import type { Definition, Sources } from "./sources";

const ARGUMENTS = [rdi, rsi, rdx, rcx, r8, r9];
/** `this` is in rbx, and every other value has a slot in the frame. With the return address, frames keep the stack aligned. */
const FRAME_BYTES = 248;
const [eax, xmm0] = [sized(rax, 4), vector(0, 16)];

const ARITHMETIC: Record<string, Mnemonic> = {
  "+": "add",
  "-": "sub",
  "&": "and",
  "|": "or",
  "<<": "shl",
  ">>": "sar",
};
/** The jumps for when a comparison fails, and when it holds. */
const JUMPS: Record<string, readonly [Mnemonic, Mnemonic]> = {
  "===": ["jne", "je"],
  "!==": ["je", "jne"],
  "<": ["jge", "jl"],
  "<=": ["jg", "jle"],
  ">": ["jle", "jg"],
  ">=": ["jl", "jge"],
};

/** A value in memory. A `word` has 64 bits. */
interface Place {
  readonly at: MemoryOperand;
  readonly as: "word" | "int" | "float";
}

/** What the functions of one routine share. */
interface Unit {
  readonly asm: Asm;
  readonly sources: Sources;
  readonly labelOf: (definition: Definition) => JumpLabel;
  readonly thrown: JumpLabel;
}

export class FunctionCompiler {
  readonly #unit: Unit;
  readonly #asm: Asm;
  readonly #definition: Definition;
  readonly #end = label();
  /** Each local's slot, and an example of the struct or array that it holds. */
  #locals = new Map<string, { readonly slot: MemoryOperand; readonly example?: unknown }>();
  #slots = 1;
  /** Where `continue` goes. */
  #next: JumpLabel | undefined;

  constructor(unit: Unit, definition: Definition) {
    this.#unit = unit;
    this.#asm = unit.asm;
    this.#definition = definition;
  }

  emit(): void {
    const asm = this.#asm;
    const { owner, parameters, body } = this.#definition;
    asm("sub", rsp, FRAME_BYTES);
    asm("mov", at(rsp), rbx);
    if (owner) asm("mov", rbx, rdi);
    for (const [i, name] of parameters.entries()) {
      this.#locals.set(name, { slot: this.#newSlot() });
      asm("mov", this.#locals.get(name)!.slot, ARGUMENTS[owner ? i + 1 : i]!);
    }
    this.#block(body);
    asm(this.#end);
    asm("mov", rbx, at(rsp));
    asm("add", rsp, FRAME_BYTES);
    asm("ret");
  }

  #block(body: Block): void {
    const [locals, slots] = [this.#locals, this.#slots];
    this.#locals = new Map(locals);
    for (const statement of body) this.#statement(statement);
    [this.#locals, this.#slots] = [locals, slots];
  }

  #statement(statement: Statement): void {
    const [asm, slots] = [this.#asm, this.#slots];
    switch (statement.kind) {
      case "declare":
        this.#evaluate(statement.value);
        this.#locals.set(statement.name, { slot: this.#save(), example: this.#exampleOf(statement.value) });
        return;
      case "assign":
        this.#assign(statement.target, statement.value);
        break;
      case "evaluate":
      case "return":
        this.#evaluate(statement.value);
        if (statement.kind === "return") asm("jmp", this.#end);
        break;
      case "if":
        this.#either(
          statement.test,
          () => this.#block(statement.yes),
          statement.no[0] && (() => this.#block(statement.no)),
        );
        break;
      case "loop": {
        const [top, end, outer] = [label(), label(), this.#next];
        asm(top);
        this.#branch(statement.test, false, end);
        this.#next = label();
        this.#block(statement.body);
        asm(this.#next);
        this.#next = outer;
        this.#block(statement.update);
        asm("jmp", top);
        asm(end);
        break;
      }
      case "block":
        this.#block(statement.body);
        break;
      default:
        asm("jmp", statement.kind === "throw" ? this.#unit.thrown : this.#next!);
    }
    this.#slots = slots;
  }

  #assign(target: Expression, value: Expression): void {
    const asm = this.#asm;
    this.#evaluate(value);
    const saved =
      target.kind === "element" || (target.kind === "member" && target.object.kind !== "name")
        ? this.#save()
        : undefined;
    const place = this.#placeOf(target);
    if (!place) throw this.#cannot("assign to this");
    if (saved) asm("mov", rax, saved);
    if (place.as === "float") {
      asm("vxorps", xmm0, xmm0, xmm0);
      asm("vcvtsi2sd", xmm0, xmm0, rax);
      asm("vmovsd", place.at, xmm0);
    } else {
      asm("mov", place.at, place.as === "int" ? eax : rax);
    }
  }

  #either(test: Expression, yes: () => void, no: (() => void) | undefined): void {
    const [otherwise, end] = [label(), label()];
    this.#branch(test, false, otherwise);
    yes();
    if (no) this.#asm("jmp", end);
    this.#asm(otherwise);
    no?.();
    this.#asm(end);
  }

  /** Jumps if the test's truth is `when`. */
  #branch(test: Expression, when: boolean, to: JumpLabel): void {
    const operator = test.kind === "binary" ? test.operator : "";
    if (test.kind === "not") {
      this.#branch(test.operand, !when, to);
    } else if (test.kind === "binary" && (operator === "&&" || operator === "||")) {
      const [settles, past] = [operator === "||", label()];
      this.#branch(test.left, settles, settles === when ? to : past);
      this.#branch(test.right, when, to);
      this.#asm(past);
    } else if (test.kind === "binary" && JUMPS[operator]) {
      this.#asm("cmp", rax, this.#operands(test.left, test.right));
      this.#asm(JUMPS[operator][Number(when)]!, to);
    } else {
      this.#branch(binary("!==", test, number(0)), when, to);
    }
  }

  /** Leaves the value in rax. */
  #evaluate(expression: Expression): void {
    const [asm, slots] = [this.#asm, this.#slots];
    const constant = this.#constantOf(expression);
    const place = constant === undefined ? this.#placeOf(expression) : undefined;
    if (constant !== undefined) asm("mov", rax, constant === (constant | 0) ? constant : BigInt(constant));
    else if (place) asm(({ word: "mov", int: "movsxd", float: "vcvttsd2si" } as const)[place.as], rax, place.at);
    else if (expression.kind === "name" && expression.name === "this") asm("mov", rax, rbx);
    else if (expression.kind === "member") this.#call(expression, []);
    else if (expression.kind === "call") this.#call(expression.callee, expression.args);
    else if (expression.kind === "choice")
      this.#either(
        expression.test,
        () => this.#evaluate(expression.yes),
        () => this.#evaluate(expression.no),
      );
    else if (expression.kind === "binary" && !JUMPS[expression.operator] && !["&&", "||"].includes(expression.operator))
      this.#calculate(expression.operator, expression.left, expression.right);
    else if (expression.kind === "binary" || expression.kind === "not")
      this.#evaluate({ kind: "choice", test: expression, yes: number(1), no: number(0) });
    else throw this.#cannot(`find ${JSON.stringify(expression)}`);
    this.#slots = slots;
  }

  #calculate(operator: string, left: Expression, right: Expression): void {
    const asm = this.#asm;
    const operand = this.#operands(left, right);
    if (ARITHMETIC[operator]) {
      asm(ARITHMETIC[operator], rax, operand);
      if (operator === "|" || operator === "<<") asm("movsxd", rax, eax);
      return;
    }
    if (operand !== rcx) asm("mov", rcx, operand);
    if (operator === "*") {
      asm("imul", rax, rcx);
      return;
    }
    if (operator === "**") throw this.#cannot("raise to a power");
    asm("cqo");
    asm("idiv", rcx);
    if (operator === "%") asm("mov", rax, rdx);
  }

  /** Leaves the left one in rax, and returns the right one. */
  #operands(left: Expression, right: Expression): number | MemoryOperand | typeof rcx {
    this.#evaluate(left);
    const simple = this.#operandOf(right);
    if (simple !== undefined) return simple;
    const saved = this.#save();
    this.#evaluate(right);
    this.#asm("mov", rcx, rax);
    this.#asm("mov", rax, saved);
    this.#slots--;
    return rcx;
  }

  /** A small constant or a local, which takes no code to get. */
  #operandOf(expression: Expression): number | MemoryOperand | undefined {
    const constant = this.#constantOf(expression);
    if (constant !== undefined) return constant === (constant | 0) ? constant : undefined;
    return expression.kind === "name" ? this.#locals.get(expression.name)?.slot : undefined;
  }

  #call(callee: Expression, args: readonly Expression[]): void {
    const asm = this.#asm;
    const member = callee.kind === "member" ? callee : undefined;
    if (member?.object.kind === "name" && member.object.name === "Math") {
      this.#math(member.name, args[0]!, args[1]!);
      return;
    }
    const owner = member && this.#exampleOf(member.object);
    const isNative = owner instanceof Struct && owner.fields.includes(member!.name);
    let target: Definition | undefined;
    if (callee.kind === "name") target = this.#unit.sources.function(this.#definition.text, callee.name);
    else if (!(owner instanceof Struct)) throw this.#cannot(`use ${member?.name} of something that is no struct`);
    else if (!isNative) target = this.#unit.sources.method(owner, member!.name);
    const omitted = (target?.defaults.slice(args.length) ?? []).map((value) => {
      if (!value) throw this.#cannot(`leave out an argument of ${target!.name}`);
      return asSeenBy(value, member?.object);
    });

    const values = [...(target?.owner ? [member!.object] : []), ...args, ...omitted, ...(target ? [] : [callee])].map(
      (value) => {
        const simple = value.kind === "name" && value.name === "this" ? rbx : this.#operandOf(value);
        if (simple === undefined) this.#evaluate(value);
        return simple ?? this.#save();
      },
    );
    const to = target ? this.#unit.labelOf(target) : values.pop()!;
    for (const [i, value] of values.entries()) asm("mov", ARGUMENTS[i]!, value);
    asm("call", to);
  }

  #math(name: string, a: Expression, b: Expression): void {
    if (name === "min" || name === "max") {
      const operand = this.#operands(a, b);
      if (operand !== rcx) this.#asm("mov", rcx, operand);
      this.#asm("cmp", rax, rcx);
      this.#asm(name === "min" ? "cmovg" : "cmovl", rax, rcx);
    } else if ((name === "floor" || name === "ceil") && a.kind === "binary" && a.operator === "/") {
      // Both are of sizes, which are not negative.
      this.#calculate("/", name === "floor" ? a.left : binary("-", binary("+", a.left, a.right), number(1)), a.right);
    } else {
      throw this.#cannot(`use Math.${name} so`);
    }
  }

  /** It uses rax only for an element, or a field of a struct that has no name. */
  #placeOf(expression: Expression): Place | undefined {
    if (expression.kind === "name") {
      const local = this.#locals.get(expression.name);
      return local && { at: local.slot, as: "word" };
    }
    if (expression.kind === "element") {
      const array = this.#exampleOf(expression.array);
      if (!(array instanceof Int32Array || array instanceof Float64Array)) throw this.#cannot("index this");
      const index = this.#operands(expression.array, expression.index);
      if (index !== rcx) this.#asm("mov", rcx, index);
      this.#asm("mov", rdx, rax);
      return array instanceof Int32Array
        ? { at: at(rdx, 0, rcx, 4), as: "int" }
        : { at: at(rdx, 0, rcx, 8), as: "float" };
    }
    if (expression.kind !== "member") return undefined;
    const { object, name } = expression;
    const owner = this.#exampleOf(object);
    const slot = owner instanceof Struct ? owner.fields.indexOf(name) : -1;
    if (slot < 0) return undefined;
    const kind = this.#unit.sources.kindOf(owner as Struct, name);
    const isThis = object.kind === "name" && object.name === "this";
    if (object.kind !== "name") this.#evaluate(object);
    if (!isThis) this.#asm("mov", rdx, this.#operandOf(object) ?? rax);
    return {
      at: at(isThis ? rbx : rdx, 8 * slot),
      as: !kind ? "word" : kind === "int" || kind === "boolean" ? "int" : "float",
    };
  }

  /** Types come from the struct that is being compiled: a field holds the same class in all of them. */
  #exampleOf(expression: Expression): unknown {
    if (expression.kind === "name")
      return expression.name === "this" ? this.#definition.owner : this.#locals.get(expression.name)?.example;
    const owner = expression.kind === "member" && this.#exampleOf(expression.object);
    return owner instanceof Struct && expression.kind === "member" && owner.fields.includes(expression.name)
      ? Reflect.get(owner, expression.name)
      : undefined;
  }

  #constantOf(expression: Expression): number | undefined {
    return this.#unit.sources.fold(this.#definition.text, expression);
  }

  /** Puts rax in a new slot. */
  #save(): MemoryOperand {
    const slot = this.#newSlot();
    this.#asm("mov", slot, rax);
    return slot;
  }

  #newSlot(): MemoryOperand {
    if (8 * this.#slots === FRAME_BYTES) throw this.#cannot("hold so many values");
    return at(rsp, 8 * this.#slots++);
  }

  #cannot(what: string): TypeError {
    return new TypeError(`In ${this.#definition.name}, the compiler cannot ${what}.`);
  }
}

/** A default argument, with the object that the method is called on in place of its `this`. */
function asSeenBy(value: Expression, owner: Expression | undefined): Expression {
  if (value.kind === "member") return { ...value, object: asSeenBy(value.object, owner) };
  return value.kind === "name" && value.name === "this" ? owner! : value;
}
