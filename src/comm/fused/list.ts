import type { Memory } from "../../core/bind";
import { type DType, type ElementType, elementType } from "../../core/element";
import { usageError } from "../../core/error";
import { roundUp } from "../../core/size";
import type { AnyBuffer } from "../types";

/** Each array starts at a multiple of this in its bucket, so that a GPU copies whole vectors. */
export const ARRAY_ALIGNMENT = 16;

/** Arrays that go in one all-reduce, by their positions in the list. One that is alone is not copied. */
export interface Bucket {
  readonly positions: number[];
  bytes: number;
}

/** The arrays of a fused all-reduce. Their addresses are taken once, as a caller may close one that a call still uses. */
export class ArrayList {
  readonly arrays: readonly AnyBuffer[];
  readonly type: ElementType;
  readonly addresses: Float64Array;
  readonly bytes: Float64Array;

  /** `name` is what messages call the list. */
  constructor(memory: Memory<AnyBuffer>, arrays: readonly AnyBuffer[], dtype: DType | undefined, name: string) {
    const role = `An array in ${name}`;
    this.arrays = [...arrays];
    this.type = arrays.length > 0 ? memory.typeOf(arrays[0]!, role, dtype) : elementType(dtype ?? "float32");
    this.addresses = new Float64Array(arrays.length);
    this.bytes = new Float64Array(arrays.length);
    for (let i = 0; i < arrays.length; i++) {
      const type = memory.typeOf(arrays[i]!, role, dtype);
      if (type !== this.type)
        throw usageError(
          `Array ${i} of ${name} holds ${type.name}, and array 0 ${this.type.name}. Make a call for each type.`,
        );
      this.addresses[i] = memory.addressOf(arrays[i]!);
      this.bytes[i] = arrays[i]!.byteLength;
    }
  }

  /** It depends on the lengths alone, so all ranks get the same. */
  buckets(aloneBytes: number, bucketBytes: number): Bucket[] {
    const buckets: Bucket[] = [];
    let open: Bucket | undefined;
    for (let i = 0; i < this.bytes.length; i++) {
      const bytes = this.bytes[i]!;
      if (bytes === 0) continue;
      if (bytes > aloneBytes) {
        buckets.push({ positions: [i], bytes });
      } else if (open && roundUp(open.bytes, ARRAY_ALIGNMENT) + bytes <= bucketBytes) {
        open.bytes = roundUp(open.bytes, ARRAY_ALIGNMENT) + bytes;
        open.positions.push(i);
      } else {
        open = { positions: [i], bytes };
        buckets.push(open);
      }
    }
    return buckets;
  }
}

/** An array that came twice would be reduced twice, or once, as its buckets happened to fall. */
export function checkListsApart(lists: readonly ArrayList[]): void {
  const total = lists.reduce((sum, { arrays }) => sum + arrays.length, 0);
  const [starts, ends] = [new Float64Array(total), new Float64Array(total)];
  let count = 0;
  for (const { addresses, bytes } of lists) {
    for (let i = 0; i < bytes.length; i++) {
      if (bytes[i] === 0) continue;
      starts[count] = addresses[i]!;
      ends[count++] = addresses[i]! + bytes[i]!;
    }
  }
  starts.subarray(0, count).sort();
  ends.subarray(0, count).sort();
  for (let i = 1; i < count; i++) {
    if (starts[i]! >= ends[i - 1]!) continue;
    const at = starts[i]!;
    const [a, b] = lists.flatMap(({ addresses, bytes }) =>
      [...bytes.keys()].filter((j) => addresses[j]! <= at && at < addresses[j]! + bytes[j]!),
    );
    throw usageError(`Arrays ${a} and ${b} of the list overlap. Pass each piece of memory once.`);
  }
}
