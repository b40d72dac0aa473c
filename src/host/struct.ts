// Objects whose methods can also run as machine code, on the same state. See x86/compiler.ts.
import { addressOfBound } from "../../ffi/bind";
import { stableAddressOf } from "../../ffi/struct";

/** An `int` wraps at 32 bits, and a `number` is a safe integer. A `reference` holds a native function or another struct. */
interface Kinds {
  int: number;
  number: number;
  boolean: boolean;
  reference: unknown;
}

export type FieldKind = keyof Kinds;

/** The fields that change, by name. Each takes a slot of 8 bytes, in this order. */
export type Variables = Readonly<Record<string, FieldKind>>;

const SLOTS = 32;

/** Its variables live in `ints` and `floats`. Its other public fields never change, so `link` copies them in after those. */
export class Struct {
  static readonly variables: Variables = {};
  readonly #memory = new ArrayBuffer(8 * SLOTS);
  #address = 0;
  #fields: string[] | undefined;
  readonly ints = new Int32Array(this.#memory);
  readonly floats = new Float64Array(this.#memory);
  readonly references: unknown[] = [];

  /** Every field's name, at its slot. */
  get fields(): string[] {
    this.#fields ??= [
      ...Object.keys((this.constructor as typeof Struct).variables),
      ...Object.keys(this).filter((name) => !["ints", "floats", "references"].includes(name)),
    ];
    return this.#fields;
  }

  /** The fields of all the structs that it leads to. How a program is built can change their order. */
  layout(seen = new Set<Struct>()): string {
    if (seen.has(this)) return "";
    seen.add(this);
    const inner = this.fields.map((name) => Reflect.get(this, name)).filter((value) => value instanceof Struct);
    return `${this.fields};${inner.map((each) => each.layout(seen)).join("")}`;
  }

  /** Makes it whole for machine code, with all that it refers to, and returns its address. */
  link(): number {
    if (this.#address !== 0) return this.#address;
    this.#address = stableAddressOf(this.ints);
    const { variables } = this.constructor as typeof Struct;
    const slots = new DataView(this.#memory);
    for (const [slot, name] of this.fields.entries()) {
      const value: unknown = Reflect.get(this, name);
      if (!variables[name]) slots.setBigInt64(8 * slot, BigInt(nativeValueOf(value)), true);
      else if (variables[name] === "reference") this.floats[slot] = nativeValueOf(value);
    }
    return this.#address;
  }

  protected refer(slot: number, value: unknown): void {
    this.references[slot] = value;
    if (this.#address !== 0) this.floats[slot] = nativeValueOf(value);
  }
}

function nativeValueOf(value: unknown): number {
  if (value instanceof Struct) return value.link();
  if (ArrayBuffer.isView(value)) return stableAddressOf(value as NodeJS.TypedArray);
  if (typeof value === "function") return addressOfBound(value);
  return typeof value === "number" || typeof value === "boolean" ? Number(value) : 0;
}

/** The getter's and the setter's body. They are text, so that the JIT learns about each field by itself. */
const ACCESSORS: Record<FieldKind, (slot: number) => [string, string]> = {
  int: (slot) => [`this.ints[${2 * slot}]`, `this.ints[${2 * slot}] = value`],
  number: (slot) => [`this.floats[${slot}]`, `this.floats[${slot}] = value`],
  boolean: (slot) => [`this.ints[${2 * slot}] !== 0`, `this.ints[${2 * slot}] = value ? 1 : 0`],
  reference: (slot) => [
    `this.references[${slot}]`,
    `if (this.references[${slot}] !== value) this.refer(${slot}, value)`,
  ],
};

/** A base class with these variables, which start as 0 or false. A subclass declares the type of each reference. */
export function struct<const V extends Variables>(
  variables: V,
): new () => Struct & { -readonly [N in keyof V]: Kinds[V[N]] } {
  const accessors = Object.entries(variables).map(([name, kind], slot) => {
    const [get, set] = ACCESSORS[kind](slot);
    return `get ${name}() { return ${get}; } set ${name}(value) { ${set}; }`;
  });
  const base = new Function("Struct", `return class extends Struct { ${accessors.join("\n")} }`)(Struct);
  return Object.assign(base, { variables });
}
