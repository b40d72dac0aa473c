// From a schedule's units to a call's elements.

import { usageError } from "../../core/error";
import { GRANULE_BYTES } from "../../core/size";
import type { Phase, Schedule } from "./format";

/** What turns a schedule's units into bytes. Each range is cut into `chunks` pieces. */
export interface CallSize {
  /** Elements in a block: a whole message, or one rank's part of an all-gather or a reduce-scatter. */
  readonly count: number;
  readonly elementBytes: number;
  readonly chunks: number;
}

/** Says which elements each chunk of each range holds. All ranks get the same answers. A piece may be empty. */
export class Pieces {
  readonly #units: number;
  readonly #count: number;
  readonly #chunks: number;
  readonly #granule: number;
  readonly #elementBytes: number;

  /** It throws `usage` unless the sizes are whole numbers, of which only `count` may be 0. */
  constructor({ units }: Schedule, { count, elementBytes, chunks }: CallSize) {
    if (![count + 1, elementBytes, chunks].every((value) => Number.isSafeInteger(value) && value > 0)) {
      throw usageError("count must be a whole number from 0, and elementBytes and chunks whole numbers from 1.");
    }
    this.#units = units;
    this.#count = count;
    this.#chunks = chunks;
    this.#elementBytes = elementBytes;
    this.#granule = Math.ceil(GRANULE_BYTES / elementBytes);
  }

  /** The element at which a unit starts. */
  elementAt(unit: number): number {
    const granules = Math.ceil(((unit % this.#units) * Math.ceil(this.#count / this.#granule)) / this.#units);
    return Math.floor(unit / this.#units) * this.#count + Math.min(this.#count, granules * this.#granule);
  }

  /** The element at which a chunk of a range starts, which is where the chunk before it ends. */
  start(offset: number, length: number, chunk: number): number {
    const first = this.elementAt(offset);
    const elements = this.elementAt(offset + length) - first;
    const granules = Math.ceil((Math.ceil(elements / this.#granule) * chunk) / this.#chunks);
    return first + Math.min(elements, granules * this.#granule);
  }

  /** The bytes in a chunk of a range. No chunk is larger than the first. */
  bytes(offset: number, length: number, chunk: number): number {
    return (this.start(offset, length, chunk + 1) - this.start(offset, length, chunk)) * this.#elementBytes;
  }

  /** The bytes of scratch that each rank needs for a phase. */
  scratch({ slots }: Phase): Map<number, number> {
    const bytes = new Map<number, number>();
    for (const { rank, offset, length, depth } of slots) {
      bytes.set(rank, (bytes.get(rank) ?? 0) + Math.min(depth, this.#chunks) * this.bytes(offset, length, 0));
    }
    return bytes;
  }
}

/** The most scratch that any rank needs at one time, in bytes. */
export function scratchBytes(schedule: Schedule, size: CallSize): number {
  const pieces = new Pieces(schedule, size);
  return schedule.phases.reduce(
    (most, phase) =>
      pieces
        .scratch(phase)
        .values()
        .reduce((a, b) => Math.max(a, b), most),
    0,
  );
}
