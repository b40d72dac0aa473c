// C's memory as seen from JavaScript: struct layouts, out-parameters, strings and addresses.
import { CString, type Pointer, ptr } from "bun:ffi";

/** A C struct's layout, in bytes. `size` covers only the fields that were declared, rounded up to 8. */
export interface Struct<Field extends string = string> {
  readonly name: string;
  readonly size: number;
  readonly sizes: Readonly<Record<Field, 2 | 4 | 8>>;
  readonly offsets: Readonly<Record<Field, number>>;
  /** A struct with these integer fields, and zero elsewhere. */
  pack(values: Partial<Record<Field, number>>): Uint8Array;
}

/** Lays out the leading fields of a C struct, given in order with their sizes. */
export function struct<Field extends string>(name: string, sizes: Record<Field, 2 | 4 | 8>): Struct<Field> {
  const offsets = {} as Record<Field, number>;
  let end = 0;
  for (const field in sizes) {
    offsets[field] = Math.ceil(end / sizes[field]) * sizes[field];
    end = offsets[field] + sizes[field];
  }
  const size = Math.ceil(end / 8) * 8;
  const pack = (values: Partial<Record<Field, number>>): Uint8Array => {
    const view = new DataView(new ArrayBuffer(size));
    for (const field in values) {
      if (sizes[field] === 2) view.setInt16(offsets[field], values[field] ?? 0, true);
      else if (sizes[field] === 4) view.setInt32(offsets[field], values[field] ?? 0, true);
      else view.setBigInt64(offsets[field], BigInt(values[field] ?? 0), true);
    }
    return new Uint8Array(view.buffer);
  };
  return { name, size, sizes, offsets, pack };
}

/** Runs a call that has a pointer or `size_t` out-parameter, and returns what it stored. */
export function readAddress(call: (out: BigUint64Array) => unknown): number {
  const out = new BigUint64Array(1);
  call(out);
  return Number(out[0]);
}

/** Runs a call that has an `int` out-parameter, and returns what it stored. */
export function readInt(call: (out: Int32Array) => unknown): number {
  const out = new Int32Array(1);
  call(out);
  return out[0]!;
}

export function readString(address: number | null): string {
  return address ? new CString(address as Pointer).toString() : "";
}

/** The text up to the first NUL in a buffer that C filled. */
export function textOf(buffer: Uint8Array): string {
  return new TextDecoder().decode(buffer).split("\0", 1)[0]!;
}

/** Stores a 64-bit address or size at `words[index]` and the word after, without making a BigInt. */
export function store64(words: Uint32Array, index: number, value: number): void {
  const high = Math.floor(value * 2 ** -32);
  // A number beyond the signed 32 bits would be cut to size by a slow call.
  words[index] = (value - high * 2 ** 32 - 2 ** 31) ^ 0x80000000;
  words[index + 1] = high;
}

/**
 * Fixes an array's address, and returns whether it has any elements. A small array moves once, when its `buffer` is
 * first read. The JIT does that too, at any moment, to an array that compiled code takes for a constant.
 */
export function settle(array: NodeJS.TypedArray): boolean {
  return array.buffer.byteLength > 0 && array.length > 0;
}

/** An address that holds for as long as the caller keeps the array. */
export function stableAddressOf(array: NodeJS.TypedArray): number {
  return settle(array) ? ptr(array) : 0;
}

/** A `char*[]`. The strings sit behind the pointers, so the one array keeps everything alive. */
export function stringArray(strings: readonly string[]): Uint8Array {
  const tableBytes = 8 * strings.length;
  const block = Buffer.alloc(strings.reduce((bytes, text) => bytes + Buffer.byteLength(text) + 1, tableBytes + 1));
  const base = stableAddressOf(block);
  let at = tableBytes;
  strings.forEach((text, i) => {
    block.writeBigUInt64LE(BigInt(base + at), 8 * i);
    at += block.write(text, at) + 1;
  });
  return block;
}
