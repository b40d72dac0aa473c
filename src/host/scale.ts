import { stableAddressOf } from "../../ffi/struct";
import type { ElementType } from "../core/element";
import { operatorId } from "../core/operator";
import { clip, KiB } from "../core/size";
import { hostKernels } from "./kernels";

const BLOCK_BYTES = 8 * KiB;
const PROD = operatorId("prod");

/** For each type, a block that is filled with the latest factor. */
const factors = new Map<ElementType, Float32Array | Float64Array>();
const newBlock = (type: ElementType): Float32Array => new type.Array(new ArrayBuffer(BLOCK_BYTES)) as Float32Array;
const table = new Float64Array(3);

/** Writes float32 or float64 elements times `factor`, with the vector kernels. `to` may be `from`. */
export function scaleInto(type: ElementType, to: number, from: number, bytes: number, factor: number): void {
  const block = factors.getOrInsertComputed(type, newBlock);
  if (block[0] !== factor) block.fill(factor);
  const multiply = hostKernels().reducer(type, PROD);
  table[1] = stableAddressOf(block);
  for (let done = 0; done < bytes; done += BLOCK_BYTES) {
    table[0] = from + done;
    table[2] = to + done;
    multiply(table, 2, 1, clip(done, BLOCK_BYTES, bytes));
  }
}
