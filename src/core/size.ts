import { type ArrayOf, type DType, type ElementType, elementType } from "./element";
import { BuncclError, show, usageError } from "./error";

export const KiB = 2 ** 10;
export const MiB = 2 ** 20;
export const GiB = 2 ** 30;

/** A schedule's cuts fall on multiples of this many bytes within a block, so that vector loads stay aligned. */
export const GRANULE_BYTES = 128;
/** The most places that one reduce of a schedule may combine. */
export const MAX_INPUTS = 32;

/** Bun cannot make a larger ArrayBuffer. */
const MAX_ARRAY_BYTES = 4 * GiB;

// Sizes pass 2^31, so nothing here may use bit operators.
export function roundUp(size: number, multiple: number): number {
  return Math.ceil(size / multiple) * multiple;
}

export function formatBytes(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / KiB ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The size in bytes of `length` elements, where `length` came from a caller. */
export function byteLengthOf(type: ElementType, length: number): number {
  if (Number.isSafeInteger(length) && length >= 0 && Number.isSafeInteger(length * type.bytes)) {
    return length * type.bytes;
  }
  throw usageError(`A length must be a whole number of elements, 0 or more, but got ${show(length)}.`);
}

/** Like `byteLengthOf`, for elements that must fit one typed array. */
export function hostByteLengthOf(type: ElementType, length: number): number {
  const bytes = byteLengthOf(type, length);
  if (bytes <= MAX_ARRAY_BYTES) return bytes;
  throw usageError(
    `${length} ${type.name} elements take ${formatBytes(bytes)}, but a typed array ends at 4 GiB. Work in parts.`,
  );
}

export function newArray<D extends DType>(dtype: D, length: number): ArrayOf[D] {
  const type = elementType(dtype);
  const bytes = hostByteLengthOf(type, length);
  try {
    return new type.Array(new ArrayBuffer(bytes));
  } catch (cause) {
    throw new BuncclError("unavailable", `Out of host memory for an array of ${formatBytes(bytes)}.`, { cause });
  }
}

/** How much of a piece of `size` that starts at `offset` lies within `bytes`. */
export function clip(offset: number, size: number, bytes: number): number {
  return Math.max(0, Math.min(size, bytes - offset));
}

export function roundDown(size: number, multiple: number): number {
  return Math.floor(size / multiple) * multiple;
}
