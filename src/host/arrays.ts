import { settle } from "../../ffi/struct";
import type { Memory } from "../core/bind";
import { type DType, type ElementType, elementTypeOf, type TypedArray } from "../core/element";
import { KiB } from "../core/size";
import { hostKernels } from "./kernels";

/** Typed arrays, as the arguments of a call. */
export class HostArrays implements Memory<TypedArray> {
  readonly space = "host";
  readonly inputRole = "x";
  readonly outputRole = "out";
  readonly #quickAddressOf = hostKernels().addressOf;

  typeOf(array: TypedArray, _role: string, dtype: DType | undefined): ElementType {
    return elementTypeOf(array, dtype);
  }

  addressOf(array: TypedArray): number {
    return settle(array) ? this.#quickAddressOf(array) : 0;
  }
}

/** As `to.set(from, offset)`, but past the caches if that is a cache line's start. Long arrays never move, so need no `settle`. */
export function streamInto(to: Uint8Array, offset: number, from: Uint8Array): void {
  const { addressOf, stream } = hostKernels();
  const fits = from.length >= 4 * KiB && offset + from.length <= to.length;
  if (fits && (addressOf(to) + offset) % 64 === 0) stream(addressOf(to) + offset, addressOf(from), from.length);
  else to.set(from, offset);
}
