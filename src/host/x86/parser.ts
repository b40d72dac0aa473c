// Reads the part of TypeScript that compiler.ts takes. The text is our own, as Biome lays it out.

export type Expression =
  | { readonly kind: "number"; readonly value: number }
  | { readonly kind: "name"; readonly name: string }
  | { readonly kind: "member"; readonly object: Expression; readonly name: string }
  | { readonly kind: "element"; readonly array: Expression; readonly index: Expression }
  | { readonly kind: "call"; readonly callee: Expression; readonly args: readonly Expression[] }
  | { readonly kind: "not"; readonly operand: Expression }
  | { readonly kind: "binary"; readonly operator: string; readonly left: Expression; readonly right: Expression }
  | { readonly kind: "choice"; readonly test: Expression; readonly yes: Expression; readonly no: Expression };

export type Statement =
  | { readonly kind: "declare"; readonly name: string; readonly value: Expression; readonly isVariable: boolean }
  | { readonly kind: "assign"; readonly target: Expression; readonly value: Expression }
  | { readonly kind: "evaluate" | "return"; readonly value: Expression }
  | { readonly kind: "if"; readonly test: Expression; readonly yes: Block; readonly no: Block }
  | { readonly kind: "loop"; readonly test: Expression; readonly body: Block; readonly update: Block }
  | { readonly kind: "block"; readonly body: Block }
  | { readonly kind: "continue" | "throw" };

export type Block = readonly Statement[];

export interface ParsedFunction {
  readonly parameters: readonly string[];
  readonly defaults: readonly (Expression | undefined)[];
  readonly body: Block;
  /** Of its text. */
  readonly length: number;
}

const TOKEN =
  /(?:\s+|\/\/.*|\/\*[\s\S]*?\*\/)*(#?\w+|"[^"]*"|`[^`]*`|[=!]==|&&|\|\||[<>+-]=|<<|>>|\+\+|--|\*\*|=>|\S)/y;

/** From the loosest to the tightest. */
const LEVELS = ["||", "&&", "|", "&", "=== !==", "< <= > >=", "<< >>", "+ -", "* / %", "**"];
const PRECEDENCE = new Map(LEVELS.flatMap((level, i) => level.split(" ").map((operator) => [operator, i + 1])));

export const number = (value: number): Expression => ({ kind: "number", value });
export const binary = (operator: string, left: Expression, right: Expression): Expression => ({
  kind: "binary",
  operator,
  left,
  right,
});

/** It starts at some place in a file, and reads no further than it is asked to. */
export class Parser {
  readonly #text: string;
  /** Where the last token ended, and where the current one does. */
  #start = 0;
  #end: number;
  #token = "";

  constructor(text: string, start: number) {
    this.#text = text;
    this.#end = start;
    this.#next();
  }

  /** A function or method, from its opening parenthesis on. Types are passed over. */
  function(): ParsedFunction {
    const start = this.#end;
    this.#expect("(");
    const parameters: string[] = [];
    const defaults: (Expression | undefined)[] = [];
    while (!this.#take(")")) {
      parameters.push(this.#next());
      defaults.push(this.#take("=") ? this.expression() : undefined);
      while (!this.#take(",") && this.#token !== ")") this.#next();
    }
    while (this.#token !== "{" && this.#token !== "=>") this.#next();
    const body: Block = this.#take("=>") ? [{ kind: "return", value: this.expression() }] : this.#braced();
    return { parameters, defaults, body, length: this.#start - start };
  }

  expression(): Expression {
    const test = this.#binary(1);
    if (!this.#take("?")) return test;
    const yes = this.expression();
    this.#expect(":");
    return { kind: "choice", test, yes, no: this.expression() };
  }

  #braced(): Block {
    this.#expect("{");
    const body: Statement[] = [];
    while (!this.#take("}")) body.push(...this.#statement());
    return body;
  }

  #statement(): Block {
    if (this.#token === "{") return [{ kind: "block", body: this.#braced() }];
    if (this.#take("if"))
      return [
        { kind: "if", test: this.#primary(), yes: this.#statement(), no: this.#take("else") ? this.#statement() : [] },
      ];
    if (this.#take("while")) return [{ kind: "loop", test: this.#primary(), body: this.#statement(), update: [] }];
    if (this.#take("for")) {
      this.#expect("(");
      const start = this.#statement();
      const test = this.expression();
      this.#expect(";");
      const update = this.#simple();
      this.#expect(")");
      return [{ kind: "block", body: [...start, { kind: "loop", test, body: this.#statement(), update }] }];
    }
    const statements = this.#simple();
    this.#expect(";");
    return statements;
  }

  #simple(): Block {
    if (this.#take("continue")) return [{ kind: "continue" }];
    if (this.#take("return")) return [{ kind: "return", value: this.#token === ";" ? number(0) : this.expression() }];
    if (this.#take("throw")) {
      while (this.#token !== ";") this.#next();
      return [{ kind: "throw" }];
    }
    if (this.#token === "const" || this.#token === "let") return this.#declaration(this.#next() === "let");
    const target = this.expression();
    if (this.#token === ";") return [{ kind: "evaluate", value: target }];
    const operator = this.#next();
    if (operator === "=") return [{ kind: "assign", target, value: this.expression() }];
    if (!/^[+-][+=-]$/.test(operator)) throw this.#unexpected(operator);
    return [
      {
        kind: "assign",
        target,
        value: binary(operator[0]!, target, operator[1] === "=" ? this.expression() : number(1)),
      },
    ];
  }

  #declaration(isVariable: boolean): Block {
    const names = this.#take("{") ? this.#list("}", () => this.#next()) : this.#next();
    this.#expect("=");
    const value = this.expression();
    if (typeof names === "string") return [{ kind: "declare", name: names, value, isVariable }];
    return names.map((name) => ({ kind: "declare", name, value: { kind: "member", object: value, name }, isVariable }));
  }

  #binary(least: number): Expression {
    let left = this.#unary();
    for (let level = PRECEDENCE.get(this.#token); level && level >= least; level = PRECEDENCE.get(this.#token))
      left = binary(this.#next(), left, this.#binary(level + 1));
    return left;
  }

  #unary(): Expression {
    if (this.#take("!")) return { kind: "not", operand: this.#unary() };
    if (this.#take("-")) return binary("-", number(0), this.#unary());
    for (let result = this.#primary(); ; ) {
      if (this.#take(".")) result = { kind: "member", object: result, name: this.#next() };
      else if (this.#take("("))
        result = { kind: "call", callee: result, args: this.#list(")", () => this.expression()) };
      else if (this.#take("["))
        result = { kind: "element", array: result, index: this.#list("]", () => this.expression())[0]! };
      else if (!this.#take("!")) return result;
    }
  }

  #primary(): Expression {
    if (this.#take("(")) return this.#list(")", () => this.expression())[0]!;
    const token = this.#next();
    if (token === "true" || token === "false") return number(Number(token === "true"));
    if (/^\d/.test(token)) return number(Number(token.replaceAll("_", "")));
    if (/^\w/.test(token)) return { kind: "name", name: token };
    throw this.#unexpected(token);
  }

  #list<T>(end: string, item: () => T): T[] {
    const items: T[] = [];
    while (!this.#take(end)) {
      items.push(item());
      if (this.#token !== end) this.#expect(",");
    }
    return items;
  }

  #next(): string {
    const token = this.#token;
    TOKEN.lastIndex = this.#start = this.#end;
    this.#token = TOKEN.exec(this.#text)?.[1] ?? "";
    if (!token && !this.#token) throw this.#unexpected("the end");
    if (this.#token) this.#end = TOKEN.lastIndex;
    return token;
  }

  #take(token: string): boolean {
    return this.#token === token && this.#next() !== "";
  }

  #expect(token: string): void {
    if (!this.#take(token)) throw this.#unexpected(this.#token);
  }

  #unexpected(token: string): SyntaxError {
    const line = this.#text.slice(this.#text.lastIndexOf("\n", this.#end - 1) + 1).split("\n", 1)[0]!;
    return new SyntaxError(`Cannot compile ${token} in: ${line.trim()}`);
  }
}
