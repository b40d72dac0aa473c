// Memory from the kernel, outside the JavaScript heap.
import { type Pointer, toArrayBuffer } from "bun:ffi";
import { freemem } from "node:os";
import { LIBC, libc, libcFailure } from "../../ffi/libc";
import { BuncclError, nativeError } from "../core/error";
import { formatBytes, MiB, roundUp } from "../core/size";
import { listMapping, unlistMapping } from "./leftovers";

const { PROT_NONE, PROT_READ, PROT_WRITE, PROT_EXEC, MAP_SHARED, MAP_PRIVATE, MAP_FIXED, MAP_ANONYMOUS } = LIBC;

export const HUGE_PAGE = 2 * MiB;

export function wholePages(bytes: number): number {
  return roundUp(Math.max(1, bytes), libc.raw.getpagesize());
}

function map(at: number, bytes: number, protection: number, flags: number, fd = -1, offset = 0): number {
  // MAP_FAILED is past the safe integers, so it arrives as a BigInt.
  const address: unknown = libc.raw.mmap(at, bytes, protection, flags, fd, offset);
  if (typeof address === "number") return address;
  throw nativeError("unavailable", libcFailure("mmap"), `Mapping ${formatBytes(bytes)} needs more free memory.`);
}

export function mapPrivate(bytes: number): number {
  return map(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
}

/** The same, for pages that are to be freed if `spawn` terminates this thread. */
export function mapListed(bytes: number): number {
  const address = mapPrivate(bytes);
  listMapping(address, bytes);
  return address;
}

/** Maps part of a file, over reserved addresses if `at` is not 0. */
export function mapShared(at: number, bytes: number, fd: number, offset: number): number {
  return map(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at === 0 ? 0 : MAP_FIXED), fd, offset);
}

/** Reserves addresses that start on a huge page's boundary. */
export function reserve(bytes: number): number {
  const loose = map(0, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
  const start = roundUp(loose + 1, HUGE_PAGE);
  unmap(loose, start - loose);
  unmap(start + bytes, loose + HUGE_PAGE - start);
  return start;
}

/** Swaps a mapping for untouched private pages, so that a library that still writes there does no harm. */
export function forsake(address: number, bytes: number): void {
  map(address, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | LIBC.MAP_NORESERVE);
}

export function unmap(address: number, bytes: number): void {
  if (bytes <= 0) return;
  unlistMapping(address);
  libc.raw.munmap(address, bytes);
}

/** Gives private pages back at once. The addresses stay valid, so a library that still writes there does no harm. */
export function discard(address: number, bytes: number): void {
  libc.raw.madvise(address, bytes, LIBC.MADV_DONTNEED);
}

/**
 * Swaps whole pages of a shared file for private ones with the same contents, and drops the file's. Other processes can
 * then write there to no effect. It goes in pieces, so that it needs no more memory.
 */
export function makePrivate(address: number, bytes: number): void {
  const kept = mapPrivate(HUGE_PAGE);
  for (let at = address; at < address + bytes; at += HUGE_PAGE) {
    const piece = Math.min(HUGE_PAGE, address + bytes - at);
    libc.raw.memcpy(kept, at, piece);
    libc.raw.madvise(at, piece, LIBC.MADV_REMOVE);
    map(at, piece, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
    libc.raw.memcpy(at, kept, piece);
  }
  unmap(kept, HUGE_PAGE);
}

/** Copies machine code to pages that can run but not be written. They last as long as this thread. */
export function mapExecutable(code: Uint8Array): number {
  const address = mapPrivate(code.length);
  unmapWithWorker(address, code.length);
  libc.raw.memcpy(address, code, code.length);
  if (libc.raw.mprotect(address, code.length, PROT_READ | PROT_EXEC) === 0) return address;
  throw nativeError("unavailable", libcFailure("mprotect"), "Set BUNCCL_SIMD=portable to run without machine code.");
}

/** A view that does not own its memory. It must not be used once that is unmapped. */
export function viewOf(address: number, bytes: number): ArrayBuffer {
  return toArrayBuffer(address as Pointer, 0, bytes);
}

/** Hands a mapping to the collector, which calls `release` on all `mappedBytes` once this view of its start is unreachable. */
export function collectedViewOf(
  address: number,
  bytes: number,
  mappedBytes: number,
  release = libc.addressOf("munmap"),
): ArrayBuffer {
  const withDeallocator = toArrayBuffer as (...args: number[]) => ArrayBuffer;
  return withDeallocator(address, 0, bytes, mappedBytes, release);
}

const keptByWorker: ArrayBuffer[] = [];

/** In a Worker, unmaps the pages when its heap is torn down, however it ends. No JavaScript can use them after that. */
export function unmapWithWorker(address: number, bytes: number): void {
  if (!Bun.isMainThread) keptByWorker.push(collectedViewOf(address, bytes, bytes));
}

/** Past this point the kernel would not refuse the memory, but kill some process to find it. */
export function checkMemoryIsFree(bytes: number, purpose: string): void {
  const free = Math.min(freemem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
  if (bytes <= free) return;
  throw new BuncclError(
    "unavailable",
    `Out of host memory: ${purpose} needs ${formatBytes(bytes)}, and ${formatBytes(free)} is free.`,
  );
}
