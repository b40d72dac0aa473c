import type { JumpLabel } from "../vector/operands";
import { type Form, INSTRUCTIONS, type Mnemonic } from "./instructions";
import type { ArmOperand } from "./operands";

/** `asm("add", x0, x0, 8)` emits an instruction, destination first, and `asm(label)` places a label. */
export type Asm = (head: Mnemonic | JumpLabel, ...operands: ArmOperand[]) => void;

/** A function of the AAPCS64: arguments from x0 on, and the result in x0. It must preserve x18 and up, and v8 to v15. */
export type Routine = (asm: Asm) => void;

/** What an instruction's operands say. */
interface Facts {
  /** The registers' numbers, and the immediates. */
  d: number;
  n: number;
  m: number;
  i: number;
  j: number;
  /** The size of the first register or of its lanes, and the same for the last. */
  bytes: number;
  lastBytes: number;
  isFullVector: boolean;
  lane: number;
  shift: number;
  offset: number;
  /** How many instructions ahead the label is. */
  distance: number;
}

/** A label's distance as a field of that width, or NaN if it is too far. */
const signed = (value: number, bits: number): number =>
  Math.abs(value) < 2 ** (bits - 1) ? value & (2 ** bits - 1) : Number.NaN;

/** Each field's width and value. */
const FIELDS: Record<string, readonly [bits: number, value: (facts: Facts) => number]> = {
  Rd: [5, ({ d }) => d],
  Rn: [5, ({ n }) => n],
  Rm: [5, ({ m }) => m],
  sf: [1, ({ bytes }) => Number(bytes === 8)],
  sz: [1, ({ bytes }) => Math.log2(bytes) - 2],
  size: [2, ({ bytes }) => Math.log2(bytes) & 3],
  opc: [1, ({ bytes }) => Number(bytes === 16)],
  Q: [1, ({ isFullVector }) => Number(isFullVector)],
  S: [1, ({ shift, bytes }) => shift / Math.log2(bytes)],
  hw: [2, ({ shift }) => shift / 16],
  imm5: [5, ({ lane, bytes }) => (2 * lane + 1) * bytes],
  imm6: [6, ({ shift }) => shift],
  imm12: [12, ({ i }) => i],
  imm16: [16, ({ i }) => i],
  imm19: [19, ({ distance }) => signed(distance, 19)],
  imm26: [26, ({ distance }) => signed(distance, 26)],
  immr: [6, ({ i }) => i],
  imms: [6, ({ i, j }) => i + j - 1],
  // A prefetch names no register, and counts in 8 bytes.
  offset: [12, ({ offset, bytes }) => offset / (bytes || 8)],
  // The manual's immh:immb, which holds both the size of a lane and how far it is shifted.
  left: [7, ({ lastBytes, i }) => (i < 8 * lastBytes ? 8 * lastBytes + i : Number.NaN)],
  right: [7, ({ lastBytes, i }) => (i > 0 && i <= 8 * lastBytes ? 16 * lastBytes - i : Number.NaN)],
};

export function assemble(routine: Routine): Uint8Array {
  const written: [Mnemonic, ArmOperand[]][] = [];
  const labels = new Map<ArmOperand, number>();
  routine((head, ...operands) => {
    if (typeof head === "string") written.push([head, operands]);
    else labels.set(head, written.length);
  });
  const code = Uint32Array.from(written, ([mnemonic, operands], position) => {
    const forms: readonly Form[] = INSTRUCTIONS[mnemonic];
    for (const [syntax, encoding] of forms) {
      const roles = syntax.split(" ").filter(Boolean);
      if (roles.length !== operands.length || !operands.every((operand, i) => fits(roles[i]!, operand))) continue;
      const distanceTo = (label: ArmOperand): number => labels.get(label)! - position;
      return encode(mnemonic, encoding, factsOf(roles, operands, distanceTo));
    }
    throw new TypeError(`No form of ${mnemonic} takes these operands.`);
  });
  return new Uint8Array(code.buffer);
}

function fits(role: string, operand: ArmOperand): boolean {
  if (typeof operand === "number") return role[0] === "#";
  if (typeof operand === "string") return role === operand;
  switch (operand.kind) {
    case "label":
      return role === "label";
    case "shift":
      return role === "lsl";
    case "lanes":
      return role[0] === (operand.index === undefined ? "V" : "E");
    case "memory":
      if (operand.offset === 0 && role === (operand.index ? "[Xn,Xm]" : "[Xn]")) return true;
      return !operand.index && role === "[Xn,#]";
    default:
      return role[0] === (operand.kind === "general" ? "X" : "F");
  }
}

function factsOf(roles: string[], operands: ArmOperand[], distanceTo: (label: JumpLabel) => number): Facts {
  const numbers = { d: 0, n: 0, m: 0, i: 0, j: 0, lane: 0, shift: 0, offset: 0, distance: 0 };
  const facts: Facts = { ...numbers, bytes: 0, lastBytes: 0, isFullVector: false };
  for (const [position, operand] of operands.entries()) {
    const field = roles[position]![1] as "d" | "n" | "m" | "i" | "j";
    if (typeof operand === "string") continue;
    if (typeof operand === "number") {
      facts[field] = operand;
    } else if (operand.kind === "label") {
      facts.distance = distanceTo(operand);
    } else if (operand.kind === "shift") {
      facts.shift = operand.bits;
    } else if (operand.kind === "memory") {
      const { base, index, scale = 1, offset } = operand;
      Object.assign(facts, { n: base.number, m: index?.number, shift: Math.log2(scale), offset });
    } else {
      facts[field] = operand.number;
      facts.lastBytes = operand.kind === "lanes" ? operand.laneBytes : operand.bytes;
      facts.bytes ||= facts.lastBytes;
      if (operand.kind !== "lanes") continue;
      facts.isFullVector = operand.count * operand.laneBytes === 16;
      facts.lane = operand.index ?? 0;
    }
  }
  return facts;
}

function encode(mnemonic: Mnemonic, encoding: string, facts: Facts): number {
  return encoding.split(" ").reduce((word, part) => {
    const field = FIELDS[part];
    const [bits, value] = field ? [field[0], field[1](facts)] : [part.length, Number.parseInt(part, 2)];
    if (Number.isInteger(value) && value >= 0 && value < 2 ** bits) return word * 2 ** bits + value;
    throw new RangeError(`The field ${part} of ${mnemonic} cannot hold this operand.`);
  }, 0);
}
