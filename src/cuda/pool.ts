// cudaMalloc and cudaFree take tens of microseconds, and programs ask for the same sizes again and again.
import { libcudart } from "../../ffi/cudart";
import { MiB } from "../core/size";
import { freePostponed, freeSafely } from "./release";

const MOST_BYTES = 64 * MiB;
const MOST_BLOCKS = 32;

/** The pools of this thread's open devices. */
const pools = new Set<Pool>();

export function freeBlock(address: number): void {
  freeSafely("cudaFree", () => libcudart.raw.cudaFree(address));
}

/**
 * The memory of a device's closed arrays, for its next ones. Each block is a whole allocation of CUDA's, of the exact
 * size, so that exporting it shows no other array, and memcheck sees its end.
 */
export class Pool implements Disposable {
  readonly #ordinal: number;
  /** Oldest first. */
  readonly #blocks: { readonly address: number; readonly bytes: number }[] = [];
  #bytes = 0;

  static bytesOn(ordinal: number): number {
    return pools.values().reduce((sum, pool) => sum + (pool.#ordinal === ordinal ? pool.#bytes : 0), 0);
  }

  static emptyAll(): void {
    for (const pool of pools) pool.#shrinkTo(0);
  }

  constructor(ordinal: number) {
    this.#ordinal = ordinal;
    pools.add(this);
  }

  /** A block's address. Only work on the device's own stream may come first on it. */
  take(bytes: number): number | undefined {
    const index = this.#blocks.findLastIndex((block) => block.bytes === bytes);
    return index < 0 ? undefined : this.#remove(index);
  }

  /** Takes over a block that no stream but the device's own can still be using. */
  put(address: number, bytes: number): void {
    if (bytes === 0 || bytes > MOST_BYTES / 2) {
      freeBlock(address);
      return;
    }
    this.#blocks.push({ address, bytes });
    this.#bytes += bytes;
    this.#shrinkTo(MOST_BYTES);
    freePostponed();
  }

  [Symbol.dispose](): void {
    pools.delete(this);
    this.#shrinkTo(0);
  }

  #shrinkTo(bytes: number): void {
    while (this.#bytes > bytes || this.#blocks.length > MOST_BLOCKS) freeBlock(this.#remove(0));
  }

  #remove(index: number): number {
    const { address, bytes } = this.#blocks.splice(index, 1)[0]!;
    this.#bytes -= bytes;
    return address;
  }
}
