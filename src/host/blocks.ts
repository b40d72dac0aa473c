// The host memory that a network's messages are given. They cannot be taken back, so they never get a caller's
// array. A block that an abandoned call has is not returned, and stays mapped for good.
import { KiB, MiB } from "../core/size";
import { mapListed, unmap } from "./memory";

const SMALLEST_BYTES = 4 * KiB;
/** Spare blocks keep their pages, and whatever a library has registered them with, up to this much. */
const MAX_SPARE_BYTES = 64 * MiB;

/**
 * How far into a page a block starts. A caller's array tends to start one, and the kernel puts a message just after its
 * header. On AMD's Zen 3, a copy is ten times slower if its target is 1 to 31 bytes further into a page than its source.
 */
const SKEW = 2 * KiB;

/** By the logarithm of their size. */
const spares: number[][] = Array.from({ length: 40 }, () => []);
let spareBytes = 0;

const orderOf = (bytes: number): number => 32 - Math.clz32(Math.max(bytes, SMALLEST_BYTES) - 1);

export function takeBlock(bytes: number): number {
  const order = orderOf(bytes);
  const spare = spares[order]!.pop();
  if (spare !== undefined) spareBytes -= 2 ** order;
  return spare ?? mapListed(SKEW + 2 ** order) + SKEW;
}

export function returnBlock(address: number, bytes: number): void {
  const order = orderOf(bytes);
  if (spareBytes >= MAX_SPARE_BYTES) {
    unmap(address - SKEW, SKEW + 2 ** order);
  } else {
    spareBytes += 2 ** order;
    spares[order]!.push(address);
  }
}
