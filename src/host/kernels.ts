import type { ElementType, TypedArray } from "../core/element";
import { BuncclError, show, usageError } from "../core/error";
import { portableKernels } from "./portable";
import { vectorKernels } from "./vector/kernels";
import { vectorBytes } from "./x86/cpu";
import { x86Target } from "./x86/target";

/**
 * Reduces two or more inputs, in order, and writes the result to every output. An output may be one of the
 * inputs. Every implementation gives the same bits.
 *
 * `table` has the inputs' addresses and then the outputs'. They stay doubles, which JavaScript stores ten times
 * faster than 64-bit integers.
 */
export type Reducer = (table: Float64Array, inputs: number, outputs: number, bytes: number) => void;

/**
 * For a reduction in stages. `prepare` makes terms of a type's accumulator, and `finish` makes elements of their sum.
 * `bytes` counts the elements.
 */
export interface Converter {
  readonly prepare: Convert;
  readonly finish: Convert;
  /** What to pass to both. */
  readonly terms: number;
  readonly factor: Float32Array | Float64Array;
}

export type Convert = (to: number, terms: number, from: number, bytes: number, factor: Converter["factor"]) => void;

/** The loops that move and reduce host memory, for one instruction set. */
export interface HostKernels {
  readonly name: InstructionSet;
  /** `op` is from `operatorId`. One that `claims` takes its inputs' lines so that this core can write them next. */
  reducer(type: ElementType, op: number, claims?: boolean): Reducer;
  /** The sum is divided by `terms`. Floats are scaled so that so many cannot overflow. */
  converter(type: ElementType, terms: number): Converter;
  /** Copies between buffers that another core is about to read, or has just written. */
  copy(to: number, from: number, bytes: number): void;
  /** Copies past the caches, for data too large to stay in them. `to` must start a cache line. */
  stream(to: number, from: number, bytes: number): void;
  /** Moves `through` to `to`, and refills it from `from`. */
  relay(to: number, through: number, from: number, bytes: number): void;
  /** A hint that this core will soon read these bytes. */
  fetch(address: number, bytes: number): void;
  /** A hint that it will soon write them. */
  claim(address: number, bytes: number): void;
  /**
   * Stores a word after all earlier reads and writes and before later writes, and claims the two lines from word `next`
   * on. A later read may overtake it.
   */
  publish(words: Int32Array, index: number, value: number, next: number): void;
  /** Waits up to `spins` polls for a word to hold `value`. If it returns 1, later reads see what was published. */
  poll(words: Int32Array, index: number, value: number, spins: number): number;
  /** Gives up the CPU at least once, and then until a word has reached `value`, for some tens of microseconds at most. */
  yieldFor(words: Int32Array, index: number, value: number): void;
  /** Reads a word, after all earlier reads and before all later ones. */
  load(words: Int32Array, index: number): number;
  /** Wakes all who sleep on the word at this address. */
  wake(address: number): void;
  /** The address of an array that is not empty. It holds only after `settle`. */
  addressOf(array: TypedArray): number;
}

const VECTOR_BYTES = { portable: 0, neon: 16, avx2: 32, avx512: 64 } as const;

export type InstructionSet = keyof typeof VECTOR_BYTES;

/** The instruction sets that this CPU can run, slowest first. */
export function instructionSets(): InstructionSet[] {
  // Linux's arm64 ABI passes floats in NEON's registers, so no CPU that runs Bun is without it.
  if (process.arch === "arm64") return ["portable", "neon"];
  const widest = vectorBytes();
  return (["portable", "avx2", "avx512"] as const).filter((name) => VECTOR_BYTES[name] <= widest);
}

export function kernelsFor(name: InstructionSet): HostKernels {
  if (name === "portable") return portableKernels();
  if (name === "neon")
    return vectorKernels(name, (require("./arm/target") as typeof import("./arm/target")).ARM_TARGET);
  return vectorKernels(name, x86Target(VECTOR_BYTES[name]));
}

let chosen: HostKernels | undefined;

/** The fastest kernels for this CPU, or those that `BUNCCL_SIMD` names. */
export function hostKernels(): HostKernels {
  chosen ??= kernelsFor(chooseInstructionSet(process.env.BUNCCL_SIMD));
  return chosen;
}

/** Whether structs' methods can be compiled. The compiler emits x86-64, and its plain loads and stores count on that architecture's ordering. */
export const hasMachineCode = (): boolean => process.arch === "x64" && hostKernels().name !== "portable";

function chooseInstructionSet(wanted: string | undefined): InstructionSet {
  if (wanted === "portable") return wanted;
  const supported = instructionSets();
  if (!wanted) return supported.at(-1)!;
  if (!Object.hasOwn(VECTOR_BYTES, wanted)) {
    throw usageError(`BUNCCL_SIMD must be one of: ${Object.keys(VECTOR_BYTES).join(", ")}, but got ${show(wanted)}.`);
  }
  if (supported.includes(wanted as InstructionSet)) return wanted as InstructionSet;
  throw new BuncclError("unavailable", `BUNCCL_SIMD is ${wanted}, but this CPU runs only: ${supported.join(", ")}.`);
}
