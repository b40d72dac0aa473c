import { stableAddressOf } from "../../../ffi/struct";
import { headroomBits } from "../../core/operator";
import { newArray } from "../../core/size";
import { divideAll } from "../../host/portable";
import type { RankBuffers } from "../../transport/transport";
import type { Compressor, Records } from "./compressor";

/** Without its sign, a float's bits are in the order of its magnitude. */
const MAGNITUDE = 0x7fffffff;
const INFINITY = 0x7f800000;
/** The threshold is found a digit at a time, from the top. These are the bits below each digit. */
const SHIFTS = [20, 10, 0];
const counts = new Uint32Array(2 ** 11);

interface HostRecords extends Records {
  readonly array: Uint32Array;
  readonly values: Float32Array;
}

export class HostCompressor implements Compressor {
  readonly length: number;
  readonly arrays = [];
  readonly #velocity: Float32Array;
  readonly #residual: Float32Array;
  readonly #bits: Int32Array;
  #records: HostRecords | undefined;

  constructor(length: number) {
    this.length = length;
    this.#velocity = newArray("float32", length);
    this.#residual = newArray("float32", length);
    this.#bits = new Int32Array(this.#residual.buffer);
  }

  reserve(entries: number): Records {
    if (this.#records && this.#records.array.length >= 2 * entries) return this.#records;
    const array = newArray("uint32", 2 * entries);
    this.#records = { array, values: new Float32Array(array.buffer), address: stableAddressOf(array) };
    return this.#records;
  }

  pick({ input }: RankBuffers, momentum: number, { array, values }: HostRecords, first: number, count: number): void {
    const [x, velocity, residual, bits] = [input as Float32Array, this.#velocity, this.#residual, this.#bits];
    for (let i = 0; i < bits.length; i++) {
      velocity[i] = Math.fround(momentum * velocity[i]!) + x[i]!;
      residual[i]! += velocity[i]!;
      // NaNs count as equals, whatever their payloads.
      if ((bits[i]! & MAGNITUDE) > INFINITY) bits[i] = 0x7fc00000;
    }
    x.fill(0);

    let [threshold, equals] = thresholdOf(bits, count);
    for (let i = 0, at = 2 * first; i < bits.length; i++) {
      const magnitude = bits[i]! & MAGNITUDE;
      if (magnitude > threshold || (magnitude === threshold && equals-- > 0)) {
        array[at++] = i;
        values[at++] = residual[i]!;
      } else if (magnitude < INFINITY) {
        continue;
      }
      velocity[i] = residual[i] = 0;
    }
  }

  add({ output }: RankBuffers, { array, values }: HostRecords, ranks: number, count: number, averages: boolean): void {
    const x = output as Float32Array;
    const scale = averages ? 2 ** -headroomBits(ranks) : 1;
    for (let at = 0; at < 2 * ranks * count; at += 2) {
      const sum = x[array[at]!]! + Math.fround(values[at + 1]! * scale);
      x[array[at]!] = Number.isNaN(sum) ? Number.NaN : sum;
    }
    if (averages) divideAll(x, ranks * scale);
  }

  close(): void {}
}

/** The magnitude of the `count`th largest element, and how many of the largest have just that. */
function thresholdOf(bits: Int32Array, count: number): [threshold: number, equals: number] {
  let [prefix, wanted, above] = [0, count, 31];
  for (const shift of SHIFTS) {
    const mask = (1 << (above - shift)) - 1;
    counts.fill(0);
    for (let i = 0; i < bits.length; i++) {
      const magnitude = bits[i]! & MAGNITUDE;
      if (magnitude >> above === prefix) counts[(magnitude >> shift) & mask]!++;
    }
    let digit = mask;
    while (counts[digit]! < wanted) wanted -= counts[digit--]!;
    prefix = (prefix << (above - shift)) | digit;
    above = shift;
  }
  return [prefix, wanted];
}
