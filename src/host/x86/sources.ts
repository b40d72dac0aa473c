// Finds the compiler's methods, functions and constants in the text of their files.
import type { FieldKind, Struct } from "../struct";
import { type Expression, type ParsedFunction, Parser } from "./parser";

/** Each class with the text of its file, which has no other class, and more files that those import from. */
export interface Texts {
  readonly classes: ReadonlyMap<unknown, string>;
  readonly others: readonly string[];
}

export interface Definition extends ParsedFunction {
  readonly name: string;
  /** Its whole file. */
  readonly text: string;
  /** For a method, any instance of its class. */
  readonly owner?: Struct | undefined;
}

export const FOLDS: Record<string, (a: number, b: number) => number> = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
  "**": (a, b) => a ** b,
  "|": (a, b) => a | b,
  "<<": (a, b) => a << b,
};

export class Sources {
  readonly #classes: ReadonlyMap<unknown, string>;
  readonly #texts: readonly string[];
  /** By file and name. */
  readonly #found = new Map<string, Map<string, unknown>>();

  constructor({ classes, others }: Texts) {
    this.#classes = classes;
    this.#texts = [...classes.values(), ...others];
  }

  /** Or a getter. */
  method(owner: Struct, name: string): Definition {
    const text = this.#textOf(owner);
    return this.#once(text, `.${name}`, () => {
      const start = [`\n  ${name}(`, `\n  get ${name}(`].map((head) => text.indexOf(head)).find((i) => i >= 0);
      if (start === undefined) throw new TypeError(`The compiler finds no method ${name}.`);
      return { name, text, owner, ...new Parser(text, text.indexOf("(", start)).function() };
    });
  }

  function(from: string, name: string): Definition {
    const [text, match] = this.#search(from, name, `(?:function ${name}|const ${name} = )(?=\\()`);
    return this.#once(text, name, () => ({ name, text, ...new Parser(text, endOf(match)).function() }));
  }

  /** A variable's kind, or nothing for a field that never changes. */
  kindOf(owner: Struct, name: string): FieldKind | undefined {
    const kind = (owner.constructor as typeof Struct).variables[name];
    if (kind || this.#textOf(owner).includes(`readonly ${name}`)) return kind;
    throw new TypeError(`The compiler needs ${name} to be readonly, or a variable of its struct.`);
  }

  /** An expression's value, if it has only numbers and constants, whose names are in capitals. */
  fold(from: string, expression: Expression): number | undefined {
    if (expression.kind === "number") return expression.value;
    if (expression.kind === "name") {
      const { name } = expression;
      return name[0]! <= "Z" ? this.#once(from, name, () => this.#constant(from, name)) : undefined;
    }
    if (expression.kind !== "binary") return undefined;
    const left = this.fold(from, expression.left);
    const right = left === undefined ? undefined : this.fold(from, expression.right);
    return right === undefined ? undefined : FOLDS[expression.operator]?.(left!, right);
  }

  #constant(from: string, name: string): number {
    const [text, match] = this.#search(from, name, `const (?:${name} = |\\[((?:\\w+, )*)${name}\\b[^=]*= \\[)`);
    let start = endOf(match);
    for (const _ of match[1]?.match(/,/g) ?? []) start = text.indexOf(",", start) + 1;
    const value = this.fold(text, new Parser(text, start).expression());
    if (!Number.isSafeInteger(value)) throw new TypeError(`The compiler needs ${name} to be a whole number.`);
    return value!;
  }

  /** A declaration of the file's own, or else one that another exports. */
  #search(from: string, name: string, declaration: string): [string, RegExpExecArray] {
    const pattern = new RegExp(`\\n(?:export )?${declaration}`);
    for (const text of [from, ...this.#texts]) {
      const match = text.includes(name) && pattern.exec(text);
      if (match && (text === from || match[0].startsWith("\nexport"))) return [text, match];
    }
    throw new TypeError(`The compiler finds no declaration of ${name}.`);
  }

  #textOf(owner: Struct): string {
    const text = this.#classes.get(owner.constructor);
    if (text === undefined) throw new TypeError(`The compiler has no text for ${owner.constructor.name}.`);
    return text;
  }

  #once<T>(text: string, name: string, find: () => T): T {
    return this.#found.getOrInsert(text, new Map()).getOrInsertComputed(name, find) as T;
  }
}

const endOf = (match: RegExpExecArray): number => match.index + match[0].length;
