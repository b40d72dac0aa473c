// Turns one function of compiler.ts into the instructions of ir.ts. Short functions that it calls become part of it.
import { Struct } from "../struct";
import type { Instruction, IrFunction, Place, Temporary, Value } from "./ir";
import { type JumpLabel, label } from "./operands";
import { type Block, binary, type Expression, number, type Statement } from "./parser";
import { type Definition, FOLDS, type Sources } from "./sources";

/** In characters of text. */
const INLINED_LENGTH = 420;

const OPPOSITES: Record<string, string> = { "===": "!==", "!==": "===", "<": ">=", ">=": "<", ">": "<=", "<=": ">" };

/** What the functions of one routine share. */
export interface Unit {
  readonly sources: Sources;
  readonly labelOf: (definition: Definition) => JumpLabel;
  readonly thrown: JumpLabel;
}

/** Where the text that is being read stands. */
interface Scope {
  readonly definition: Definition;
  /** Each name's value, and an example of the struct or array that it holds. `this` is one of them. */
  readonly names: Map<string, { readonly value: Value; readonly example?: unknown }>;
  /** Emits a `return`. */
  readonly leave: (value: Expression, scope: Scope) => void;
  /** Where `continue` goes. */
  readonly next?: JumpLabel;
}

type Located = { readonly place: Place; readonly args: Value[] };

const temporary = (isVariable = false): Temporary => ({ isVariable });
const isLogical = (operator: string): boolean => operator === "&&" || operator === "||";

export function lower(unit: Unit, definition: Definition): IrFunction {
  const parameters = [...(definition.owner ? ["this"] : []), ...definition.parameters].map(() => temporary());
  return { parameters, code: new Lowering(unit).function(definition, parameters) };
}

class Lowering {
  readonly #unit: Unit;
  readonly #code: Instruction[] = [];

  constructor(unit: Unit) {
    this.#unit = unit;
  }

  function(definition: Definition, values: readonly Value[]): Instruction[] {
    const leave: Scope["leave"] = (value, scope) =>
      this.#code.push({ kind: "return", args: [this.#evaluate(value, scope)] });
    this.#block(definition.body, enter(definition, values, leave));
    this.#code.push({ kind: "return", args: [] });
    return this.#code;
  }

  #block(body: Block, outer: Scope): void {
    const scope = { ...outer, names: new Map(outer.names) };
    for (const statement of body) this.#statement(statement, scope);
  }

  #statement(statement: Statement, scope: Scope): void {
    switch (statement.kind) {
      case "declare": {
        let value = this.#evaluate(statement.value, scope);
        if (statement.isVariable || (typeof value !== "number" && value.isVariable))
          value = this.#move(temporary(statement.isVariable), value);
        scope.names.set(statement.name, { value, example: exampleOf(statement.value, scope) });
        break;
      }
      case "assign":
        this.#assign(statement.target, this.#evaluate(statement.value, scope), scope);
        break;
      case "evaluate":
        this.#evaluate(statement.value, scope);
        break;
      case "return":
        scope.leave(statement.value, scope);
        break;
      case "if":
        this.#either(statement.test, scope, (holds) => this.#block(holds ? statement.yes : statement.no, scope));
        break;
      case "loop": {
        const [top, next, end] = [label(), label(), label()];
        this.#place(top);
        this.#branch(statement.test, false, end, scope);
        this.#block(statement.body, { ...scope, next });
        this.#place(next);
        this.#block(statement.update, scope);
        this.#jump(top);
        this.#place(end);
        break;
      }
      case "block":
        this.#block(statement.body, scope);
        break;
      default:
        this.#jump(statement.kind === "throw" ? this.#unit.thrown : scope.next!);
    }
  }

  #assign(target: Expression, value: Value, scope: Scope): void {
    const local = target.kind === "name" ? scope.names.get(target.name)?.value : undefined;
    const located = this.#locate(target, scope);
    if (typeof local === "object" && local.isVariable) this.#move(local, value);
    else if (located) this.#code.push({ kind: "store", place: located.place, args: [value, ...located.args] });
    else throw cannot("assign to this", scope);
  }

  #either(test: Expression, scope: Scope, side: (holds: boolean) => void): void {
    const [otherwise, end] = [label(), label()];
    this.#branch(test, false, otherwise, scope);
    side(true);
    this.#jump(end);
    this.#place(otherwise);
    side(false);
    this.#place(end);
  }

  /** Jumps if the test's truth is `when`. */
  #branch(test: Expression, when: boolean, to: JumpLabel, scope: Scope): void {
    if (test.kind === "not") {
      this.#branch(test.operand, !when, to, scope);
    } else if (test.kind === "choice") {
      this.#either(test.test, scope, (holds) => this.#branch(holds ? test.yes : test.no, when, to, scope));
    } else if (test.kind === "binary" && isLogical(test.operator)) {
      const [settles, past] = [test.operator === "||", label()];
      this.#branch(test.left, settles, settles === when ? to : past, scope);
      this.#branch(test.right, when, to, scope);
      this.#place(past);
    } else if (test.kind === "binary" && OPPOSITES[test.operator]) {
      const operator = when ? test.operator : OPPOSITES[test.operator]!;
      const args = [this.#evaluate(test.left, scope), this.#evaluate(test.right, scope)];
      this.#code.push({ kind: "branch", operator, label: to, args });
    } else {
      const value = this.#evaluate(test, scope, (result, inner) => this.#branch(result, when, to, inner));
      if (typeof value === "object")
        this.#code.push({ kind: "branch", operator: when ? "!==" : "===", label: to, args: [value, 0] });
      else if (!Number.isNaN(value) && (value !== 0) === when) this.#jump(to);
    }
  }

  /** A function that is inlined gives what it returns to `take`, if there is one. The value is then NaN. */
  #evaluate(expression: Expression, scope: Scope, take?: Scope["leave"]): Value {
    const constant = this.#unit.sources.fold(scope.definition.text, expression);
    if (constant !== undefined) return constant;
    const located = this.#locate(expression, scope);
    if (located) return this.#emit({ kind: "load", ...located, to: temporary() });
    if (expression.kind === "name" && scope.names.has(expression.name)) return scope.names.get(expression.name)!.value;
    if (expression.kind === "member") return this.#call(expression, [], scope, take);
    if (expression.kind === "call") return this.#call(expression.callee, expression.args, scope, take);
    if (expression.kind === "choice") {
      const to = temporary();
      this.#either(expression.test, scope, (holds) =>
        this.#move(to, this.#evaluate(holds ? expression.yes : expression.no, scope)),
      );
      return to;
    }
    if (expression.kind === "binary" && !OPPOSITES[expression.operator] && !isLogical(expression.operator))
      return this.#calculate(expression.operator, expression.left, expression.right, scope);
    if (expression.kind === "binary" || expression.kind === "not")
      return this.#evaluate({ kind: "choice", test: expression, yes: number(1), no: number(0) }, scope);
    throw cannot(`find ${JSON.stringify(expression)}`, scope);
  }

  #calculate(operator: string, left: Expression, right: Expression, scope: Scope): Value {
    const [a, b] = [this.#evaluate(left, scope), this.#evaluate(right, scope)];
    const folded = typeof a === "number" && typeof b === "number" ? FOLDS[operator]?.(a, b) : undefined;
    if (Number.isSafeInteger(folded)) return folded!;
    if (operator === "**") throw cannot("raise to a power", scope);
    const swaps = typeof a === "number" && "+*&|".includes(operator);
    return this.#emit({ kind: "calculate", operator, args: swaps ? [b, a] : [a, b], to: temporary() });
  }

  #call(callee: Expression, args: readonly Expression[], scope: Scope, take?: Scope["leave"]): Value {
    const { sources, labelOf } = this.#unit;
    const member = callee.kind === "member" ? callee : undefined;
    if (member?.object.kind === "name" && member.object.name === "Math")
      return this.#math(member.name, args[0]!, args[1]!, scope);
    const owner = member && exampleOf(member.object, scope);
    const evaluate = (all: readonly Expression[]): Value[] => all.map((each) => this.#evaluate(each, scope));
    if (owner instanceof Struct && owner.fields.includes(member!.name))
      return this.#emit({ kind: "call", args: evaluate([...args, callee]), to: temporary() });
    if (callee.kind !== "name" && !(owner instanceof Struct))
      throw cannot(`use ${member?.name} of something that is no struct`, scope);

    const target =
      callee.kind === "name"
        ? sources.function(scope.definition.text, callee.name)
        : sources.method(owner as Struct, member!.name);
    const values = evaluate(member ? [member.object, ...args] : args);
    for (const value of target.defaults.slice(args.length)) {
      if (!value) throw cannot(`leave out an argument of ${target.name}`, scope);
      values.push(this.#evaluate(value, enter(target, values, scope.leave)));
    }
    if (target.length <= INLINED_LENGTH) return this.#inline(target, values, take);
    return this.#emit({ kind: "call", label: labelOf(target), args: values, to: temporary() });
  }

  #inline(target: Definition, values: readonly Value[], take?: Scope["leave"]): Value {
    const end = label();
    const last = target.body.at(-1);
    let result: Value = take ? Number.NaN : temporary();
    let returns = 0;
    const leave: Scope["leave"] = (value, scope) => {
      // The only way out needs no copy of its value.
      if (take) take(value, scope);
      else if (returns++ === 0 && last?.kind === "return" && last.value === value)
        result = this.#evaluate(value, scope);
      else this.#move(result as Temporary, this.#evaluate(value, scope));
      this.#jump(end);
    };
    this.#block(target.body, enter(target, values, leave));
    this.#place(end);
    return result;
  }

  #math(name: string, a: Expression, b: Expression, scope: Scope): Value {
    if (name === "min" || name === "max") return this.#calculate(name, a, b, scope);
    if ((name !== "floor" && name !== "ceil") || a.kind !== "binary" || a.operator !== "/")
      throw cannot(`use Math.${name} so`, scope);
    // Both are of sizes, which are not negative.
    const dividend = name === "floor" ? a.left : binary("-", binary("+", a.left, a.right), number(1));
    return this.#calculate("/", dividend, a.right, scope);
  }

  /** For an element, or a struct's field. */
  #locate(expression: Expression, scope: Scope): Located | undefined {
    if (expression.kind === "element") {
      const array = exampleOf(expression.array, scope);
      if (!(array instanceof Int32Array || array instanceof Float64Array)) throw cannot("index this", scope);
      const [base, index] = [this.#evaluate(expression.array, scope), this.#evaluate(expression.index, scope)];
      const as = array instanceof Int32Array ? "int" : "float";
      if (typeof index === "number") return { place: { as, offset: index * array.BYTES_PER_ELEMENT }, args: [base] };
      return { place: { as, offset: 0 }, args: [base, index] };
    }
    if (expression.kind !== "member") return undefined;
    const owner = exampleOf(expression.object, scope);
    const slot = owner instanceof Struct ? owner.fields.indexOf(expression.name) : -1;
    if (slot < 0) return undefined;
    const kind = this.#unit.sources.kindOf(owner as Struct, expression.name);
    const as = !kind ? "word" : kind === "int" || kind === "boolean" ? "int" : "float";
    return { place: { as, offset: 8 * slot }, args: [this.#evaluate(expression.object, scope)] };
  }

  #emit(instruction: Instruction): Temporary {
    this.#code.push(instruction);
    return instruction.to!;
  }

  #move(to: Temporary, value: Value): Temporary {
    return this.#emit({ kind: "move", to, args: [value] });
  }

  #jump(to: JumpLabel): void {
    const last = this.#code.at(-1)?.kind;
    if (last !== "jump" && last !== "return") this.#code.push({ kind: "jump", label: to, args: [] });
  }

  #place(at: JumpLabel): void {
    this.#code.push({ kind: "label", label: at, args: [] });
  }
}

function enter(definition: Definition, values: readonly Value[], leave: Scope["leave"]): Scope {
  const { owner, parameters } = definition;
  const names = [...(owner ? ["this"] : []), ...parameters].map(
    (name, i) => [name, { value: values[i]!, example: name === "this" ? owner : undefined }] as const,
  );
  return { definition, names: new Map(names), leave };
}

/** Types come from the struct that is being compiled: a field holds the same class in all of them. */
function exampleOf(expression: Expression, scope: Scope): unknown {
  if (expression.kind === "name") return scope.names.get(expression.name)?.example;
  if (expression.kind !== "member") return undefined;
  const owner = exampleOf(expression.object, scope);
  return owner instanceof Struct && owner.fields.includes(expression.name)
    ? Reflect.get(owner, expression.name)
    : undefined;
}

function cannot(what: string, { definition }: Scope): TypeError {
  return new TypeError(`In ${definition.name}, the compiler cannot ${what}.`);
}
