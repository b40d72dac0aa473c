import { ELEMENT_TYPES, type ElementType } from "./element";
import { OPERATORS } from "./operator";

/** Everything that ranks must call together, with the arguments that they must agree on. */
const COLLECTIVES = [
  { name: "init", takes: [] },
  { name: "barrier", takes: [] },
  { name: "alloc", takes: ["data"] },
  { name: "allReduce", takes: ["data", "op"] },
  { name: "broadcast", takes: ["data", "root"] },
] as const;

export type Collective = (typeof COLLECTIVES)[number]["name"];

/** Each collective's number in a `Call`. */
export const COLLECTIVE = Object.freeze(Object.fromEntries(COLLECTIVES.map(({ name }, id) => [name, id]))) as Readonly<
  Record<Collective, number>
>;

/** What all ranks must agree on about one call. Owners reuse one, so that a call allocates nothing. */
export class Call {
  collective = 0;
  type: ElementType = ELEMENT_TYPES[0]!;
  count = 0;
  /** A position in `OPERATORS`. */
  op = 0;
  root = 0;

  set(collective: number, type: ElementType = ELEMENT_TYPES[0]!, count = 0, op = 0, root = 0): this {
    this.collective = collective;
    this.type = type;
    this.count = count;
    this.op = op;
    this.root = root;
    return this;
  }

  get bytes(): number {
    return this.count * this.type.bytes;
  }

  /** Everything but the count, in one word that ranks can compare. */
  get code(): number {
    return this.collective | (this.type.id << 5) | (this.op << 9) | (this.root << 12);
  }
}

/** Spells out a call from its `code` and count, such as `allReduce(100 × float32, op sum)`. */
export function describeCall(code: number, count: number): string {
  const { name, takes } = COLLECTIVES[code & 31]!;
  const parts = {
    data: `${count} × ${ELEMENT_TYPES[(code >>> 5) & 15]!.name}`,
    op: `op ${OPERATORS[(code >>> 9) & 7]}`,
    root: `root ${code >>> 12}`,
  };
  return `${name}(${takes.map((part) => parts[part]).join(", ")})`;
}
