import { KiB, MiB, roundDown } from "../../core/size";
import { struct } from "../../host/struct";
import { LINE } from "./common";

const SLICE = 32 * KiB;

/** How many slices for each rank a rank has. A peer may still be reading the two before the current one. */
export const BUFFERS = 3;

/** The staging for long messages. It is small, so that a few rounds of it stay in a core's cache. */
export class Slices extends struct({
  /** The rounds of all earlier all-reduces, so that slots go on trading directions from one call to the next. */
  earlier: "int",
}) {
  /** The size of a full slice. */
  readonly bytes: number;
  private readonly starts: Float64Array;
  private readonly size: number;
  private readonly stride: number;

  /** What each of `size` ranks needs. */
  static partBytes(size: number): number {
    return BUFFERS * size * strideOf(size);
  }

  /** `starts` has the address of each rank's part. */
  constructor(starts: Float64Array) {
    super();
    this.size = starts.length;
    this.bytes = sliceBytes(starts.length);
    this.starts = starts;
    this.stride = strideOf(starts.length);
  }

  /** A slice in `rank`'s part. */
  at(rank: number, buffer: number, peer: number): number {
    return this.starts[rank]! + (buffer * this.size + peer) * this.stride;
  }
}

function sliceBytes(size: number): number {
  return Math.min(size === 2 ? 2 * SLICE : SLICE, roundDown(MiB / 2 / size, LINE));
}

/** The gap keeps the slices that a reduction reads side by side out of each other's cache sets. */
function strideOf(size: number): number {
  return sliceBytes(size) + 4 * LINE;
}
