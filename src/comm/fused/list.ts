import type { Memory } from "../../core/bind";
import { type Call, REDUCES } from "../../core/call";
import { type DType, ELEMENT_TYPES, type ElementType, elementType } from "../../core/element";
import { usageError } from "../../core/error";
import { checkTakesType, isDefined } from "../../core/operator";
import { roundUp } from "../../core/size";
import type { AnyBuffer } from "../types";
import type { Layout } from "./layout";
import type { Shape } from "./tree";

/** Each array starts at a multiple of this in its bucket, so that a GPU copies whole vectors. */
export const ARRAY_ALIGNMENT = 16;

/** Arrays that go in one collective, by their positions in the list. One that is alone is not copied. */
export interface Bucket {
  readonly type: ElementType;
  readonly positions: number[];
  /** It is 1 for a defined operator, which must never be given what lies between two arrays. */
  readonly alignment: number;
  bytes: number;
}

/** The leaves of a fused call. Their addresses are taken once, as a caller may close one that a call still uses. */
export class ArrayList implements Layout {
  readonly name: string;
  readonly arrays: readonly AnyBuffer[];
  readonly paths: readonly string[];
  readonly types: Uint8Array;
  readonly addresses: Float64Array;
  readonly bytes: Float64Array;
  readonly #shapeHash: number;

  /** `dtype` marks the leaves that could hold it. `name` is what messages call the tree. */
  constructor(memory: Memory<AnyBuffer>, shape: Shape, arrays: AnyBuffer[], dtype: DType | undefined, name: string) {
    const marked = dtype === undefined ? undefined : elementType(dtype);
    this.name = name;
    this.arrays = arrays;
    this.paths = shape.paths;
    this.types = new Uint8Array(arrays.length);
    this.addresses = new Float64Array(arrays.length);
    this.bytes = new Float64Array(arrays.length);
    this.#shapeHash = shape.hash;
    this.#forEach((array, i) => {
      const own = memory.typeOf(array, "It", undefined);
      this.types[i] = (marked?.Array === own.Array && ArrayBuffer.isView(array) ? marked : own).id;
      this.addresses[i] = memory.addressOf(array);
      this.bytes[i] = array.byteLength;
    });
    if (marked && arrays.length > 0 && !this.types.includes(marked.id))
      throw usageError(`dtype is "${dtype}", but no leaf of ${name} can hold that.`);
  }

  /** Fills in the call, which throws unless its operator suits every leaf. */
  describeIn(call: Call, collective: number, op: number, root: number): void {
    if (op !== 0) this.#forEach((_, i) => checkTakesType(op, ELEMENT_TYPES[this.types[i]!]!));
    call.set(collective, ELEMENT_TYPES[this.types[0] ?? 0], 0, op, root);
    call.setList(this.bytes, Bun.hash.crc32(this.types, this.#shapeHash));
  }

  /** It depends on the layout alone, so all ranks get the same. Only a reduction keeps the types apart. */
  buckets(call: Call, aloneBytes: number, bucketBytes: number): Bucket[] {
    const [buckets, opened] = [[] as Bucket[], Array<Bucket | undefined>(ELEMENT_TYPES.length)];
    const common = call.has(REDUCES) ? undefined : elementType("uint8");
    const alignment = isDefined(call.op) ? 1 : ARRAY_ALIGNMENT;
    for (let i = 0; i < this.bytes.length; i++) {
      const [bytes, type] = [this.bytes[i]!, common ?? ELEMENT_TYPES[this.types[i]!]!];
      const open = opened[type.id];
      if (bytes === 0) continue;
      if (bytes <= aloneBytes && open && roundUp(open.bytes, alignment) + bytes <= bucketBytes) {
        open.bytes = roundUp(open.bytes, alignment) + bytes;
        open.positions.push(i);
      } else {
        buckets.push({ type, positions: [i], alignment, bytes });
        if (bytes <= aloneBytes) opened[type.id] = buckets.at(-1);
      }
    }
    return buckets;
  }

  /** An error gets the path of the leaf that it is about. */
  #forEach(action: (array: AnyBuffer, i: number) => void): void {
    let i = 0;
    try {
      for (; i < this.arrays.length; i++) action(this.arrays[i]!, i);
    } catch (error) {
      (error as Error).message = `${this.name}${this.paths[i]}: ${(error as Error).message}`;
      throw error;
    }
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
    const [a, b] = lists.flatMap(({ name, paths, addresses, bytes }) =>
      paths.filter((_, j) => addresses[j]! <= at && at < addresses[j]! + bytes[j]!).map((path) => name + path),
    );
    throw usageError(`${a} and ${b} overlap. Pass each piece of memory once.`);
  }
}
