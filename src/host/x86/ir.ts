// What lies between a method's text and its machine code: a list of simple instructions on any number of temporaries.
import type { JumpLabel } from "./operands";

/** It holds a whole number of 64 bits. Only a variable changes while it is in use. */
export interface Temporary {
  readonly isVariable: boolean;
}

export type Value = Temporary | number;

/** `base + index * size + offset`. A `word` has 64 bits, an `int` 32, and a `float` is a whole number as a double. */
export interface Place {
  readonly as: "word" | "int" | "float";
  readonly offset: number;
}

/** Each reads `args`, and may set `to`. A place's base and index are the last arguments, and so is a native function. */
export type Instruction = { readonly to?: Temporary; readonly args: readonly Value[] } & (
  | { readonly kind: "move" | "return" }
  | { readonly kind: "calculate"; readonly operator: string }
  | { readonly kind: "load" | "store"; readonly place: Place }
  | { readonly kind: "label" | "jump"; readonly label: JumpLabel }
  | { readonly kind: "branch"; readonly operator: string; readonly label: JumpLabel }
  | { readonly kind: "call"; readonly label?: JumpLabel | undefined }
);

export interface IrFunction {
  readonly parameters: readonly Temporary[];
  readonly code: readonly Instruction[];
}
