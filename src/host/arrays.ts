import { stableAddressOf } from "../../ffi/struct";
import type { Memory } from "../core/bind";
import { type DType, type ElementType, elementTypeOf, type TypedArray } from "../core/element";
import { hostKernels } from "./kernels";

/** Typed arrays, as the arguments of a call. */
export class HostArrays implements Memory<TypedArray> {
  readonly inputRole = "x";
  readonly outputRole = "out";
  readonly #quickAddressOf = hostKernels().addressOf;
  readonly #outlasting: boolean;

  /** With `outlasting`, addresses hold while the caller's own code runs. That costs a small array a move. */
  constructor(outlasting: boolean) {
    this.#outlasting = outlasting;
  }

  typeOf(array: TypedArray, _role: string, dtype: DType | undefined): ElementType {
    return elementTypeOf(array, dtype);
  }

  addressOf(array: TypedArray): number {
    if (this.#outlasting) return stableAddressOf(array);
    return array.length === 0 ? 0 : this.#quickAddressOf(array);
  }
}
