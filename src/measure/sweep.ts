import { type DType, elementType } from "../core/element";
import { show, usageError } from "../core/error";
import type { Op } from "../core/operator";
import { KiB } from "../core/size";
import { TestData } from "./data";

/** The collectives that can be measured, under nccl-tests' names. `busFactor` turns algbw into busbw. */
export const PATTERNS = {
  all_reduce: { reduces: true, rooted: false, busFactor: (ranks: number) => (2 * (ranks - 1)) / ranks },
  broadcast: { reduces: false, rooted: true, busFactor: () => 1 },
} as const;

export type Pattern = keyof typeof PATTERNS;

/** One collective with its arguments. */
export interface Case {
  readonly pattern: Pattern;
  readonly dtype: DType;
  readonly count: number;
  readonly op: Op;
  readonly root: number;
}

/** A case's buffers on every rank, ready to run. */
export interface Trial extends Disposable {
  /** Gives each rank its input, and poisons the outputs. */
  reset(data: TestData): void;
  /** The microseconds per call of `iterations` calls in a row, finished, on the slowest rank. */
  time(iterations: number): number;
  /** How many elements of the result are wrong, over all ranks. */
  countWrong(data: TestData): number;
}

/** What is measured: ranks and their transport. In a job of several processes, each has one and they run in step. */
export interface Subject {
  readonly size: number;
  prepare(testCase: Case, inPlace: boolean): Trial;
}

export interface Timing {
  readonly microseconds: number;
  /** In GB/s. */
  readonly algorithmBandwidth: number;
  readonly busBandwidth: number;
  /** Undefined if the results were not checked. */
  readonly wrong: number | undefined;
}

export interface Row extends Case {
  readonly bytes: number;
  readonly outOfPlace: Timing;
  readonly inPlace: Timing;
}

export interface Effort {
  readonly iterations: number;
  readonly warmups: number;
  /** How many times the result is verified, in runs that are not timed. */
  readonly checks: number;
}

/** Times and verifies one case, out of place and in place. */
export function measure(subject: Subject, testCase: Case, { iterations, warmups, checks }: Effort): Row {
  const bytes = testCase.count * elementType(testCase.dtype).bytes;
  const data = TestData.of(testCase, subject.size);
  const timing = (inPlace: boolean): Timing => {
    using trial = subject.prepare(testCase, inPlace);
    trial.reset(data);
    if (warmups > 0) trial.time(warmups);
    const microseconds = trial.time(iterations);
    let wrong: number | undefined;
    for (let pass = 0; pass < checks; pass++) {
      trial.reset(data);
      trial.time(1);
      wrong = (wrong ?? 0) + trial.countWrong(data);
    }
    const algorithmBandwidth = bytes / microseconds / 1e3;
    const busBandwidth = algorithmBandwidth * PATTERNS[testCase.pattern].busFactor(subject.size);
    return { microseconds, algorithmBandwidth, busBandwidth, wrong };
  };
  return { ...testCase, bytes, outOfPlace: timing(false), inPlace: timing(true) };
}

/** Makes enough calls of each kind that the JIT has compiled them, and kernels are loaded, before any is timed. */
export function warmUp(subject: Subject, testCase: Case, calls: number): void {
  for (const bytes of [8, KiB, 64 * KiB]) {
    for (const inPlace of [false, true]) {
      using trial = subject.prepare({ ...testCase, count: bytes / elementType(testCase.dtype).bytes }, inPlace);
      trial.time(calls);
    }
  }
}

/** Reads a size as nccl-tests does: `8`, `1.5M`, `128KB`, `1GiB`, in powers of 1,024. */
export function parseSize(text: string): number {
  const match = /^\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])(?:i?b)?|b)?\s*$/i.exec(text);
  const bytes = match
    ? Math.floor(Number(match[1]) * KiB ** " KMG".indexOf(match[2]?.toUpperCase() ?? " "))
    : Number.NaN;
  if (Number.isSafeInteger(bytes)) return bytes;
  throw usageError(`${show(text)} is not a size. Write it like 8, 64K, 1.5M or 2G.`);
}

/** The sizes from `min` to `max`. A `factor` above 1 wins over `step`. */
export function* sizesBetween(min: number, max: number, step: number, factor: number): Generator<number> {
  for (let bytes = min; bytes <= max; bytes = factor > 1 ? bytes * factor : bytes + step) yield bytes;
}
