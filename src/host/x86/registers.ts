// Gives each temporary of a function a register, or else a slot in its frame.
import type { IrFunction, Temporary } from "./ir";
import type { JumpLabel, Register } from "./operands";

/** The instructions from the one that first sets a temporary, up to the one that last reads it. */
interface Interval {
  readonly temporary: Temporary;
  readonly start: number;
  end: number;
  uses: number;
}

/** A number is a slot. A temporary that is never read has no home. */
export type Homes = Map<Temporary, Register | number>;

/** Calls destroy the `volatile` registers, and preserve the others. */
export function allocate(fn: IrFunction, volatile: readonly Register[], preserved: readonly Register[]): Homes {
  const homes: Homes = new Map();
  const newMap = (): Uint8Array => new Uint8Array(fn.code.length + 1);
  const calls = newMap();
  for (const [i, { kind }] of fn.code.entries()) if (kind === "call") calls[i + 1] = 1;
  const taken = new Map<Register | number, Uint8Array>();
  const density = ({ start, end, uses }: Interval): number => uses / (end - start);
  const wanted = intervalsOf(fn).filter(({ uses }) => uses > 0);
  for (const { temporary, start, end } of wanted.sort((a, b) => density(b) - density(a))) {
    const isClear = (map: Uint8Array, from: number): boolean => !map.subarray(from, end).includes(1);
    const isFree = (home: Register | number): boolean => isClear(taken.getOrInsertComputed(home, newMap), start);
    let home: Register | number | undefined = isClear(calls, start + 1) ? volatile.find(isFree) : undefined;
    home ??= preserved.find(isFree);
    for (let slot = 0; home === undefined; slot++) if (isFree(slot)) home = slot;
    taken.get(home)!.fill(1, start, end);
    homes.set(temporary, home);
  }
  return homes;
}

/** Instructions count from 1, as the parameters are set before them. */
function intervalsOf({ parameters, code }: IrFunction): Interval[] {
  const intervals = new Map<Temporary, Interval>();
  const labels = new Map<JumpLabel, number>();
  const meet = (temporary: Temporary, at: number): Interval =>
    intervals.getOrInsert(temporary, { temporary, start: at, end: at, uses: 0 });
  for (const parameter of parameters) meet(parameter, 0);
  for (const [i, instruction] of code.entries()) {
    const at = i + 1;
    for (const value of instruction.args) {
      if (typeof value === "number") continue;
      const interval = meet(value, at);
      interval.end = at;
      interval.uses++;
    }
    if (instruction.to) meet(instruction.to, at).end = at + 1;
    if (instruction.kind === "label") labels.set(instruction.label, at);
    const top = instruction.kind === "jump" ? labels.get(instruction.label) : undefined;
    // What comes into a loop lasts through all its turns.
    if (top) for (const each of intervals.values()) if (each.start < top && each.end > top) each.end = at;
  }
  return [...intervals.values()];
}
