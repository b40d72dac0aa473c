import { settle } from "../../ffi/struct";
import type { Memory } from "../core/bind";
import { type DType, type ElementType, elementTypeOf, type TypedArray } from "../core/element";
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
