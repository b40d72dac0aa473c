import type { Sized } from "../../core/bind";
import type { RankBuffers } from "../../transport/transport";

/** An entry is an element's position and then its float32 value. */
export const ENTRY_BYTES = 8;

/** Room for all ranks' entries, in rank order. */
export interface Records {
  readonly array: Sized;
  readonly address: number;
}

/**
 * One gradient's velocity and residual, in one kind of memory. The largest elements are those of the largest magnitude,
 * with NaN above all and the earlier of two equals first. What is not finite is cleared even if it is not sent, or one
 * overflow would spoil the next 1 / density calls.
 */
export interface Compressor {
  readonly length: number;
  /** The GPU arrays that a call uses, besides the gradient. */
  readonly arrays: readonly Sized[];
  reserve(entries: number): Records;
  /** Takes in the gradient and zeroes it. Moves the `count` largest elements to the entries from `first` on, in any order. */
  pick(gradient: RankBuffers, momentum: number, records: Records, first: number, count: number): void;
  /** Adds each rank's `count` entries to the gradient, in rank order. */
  add(gradient: RankBuffers, records: Records, ranks: number, count: number, averages: boolean): void;
  close(): void;
}
