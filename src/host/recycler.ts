// Memory for long arrays that a script is handed, and soon drops. Fresh pages cost several times as much as filling them,
// so those of a collected array serve a later one.
import type { Library } from "bun:ffi";
import { LIBC, libc } from "../../ffi/libc";
import { MiB } from "../core/size";
import { compileC } from "./compile-c";
import { collectedViewOf, mapPrivate } from "./memory";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./recycler.c" with { type: "text" };

const [LEAST_BYTES, KEPT_BYTES] = [MiB, 256 * MiB];
/** After so long with no request, all goes back to the kernel. */
const IDLE_MS = 1000;
/** A collection is asked for at most once in this many bytes, for each millisecond that the last one took, and four at least. */
const BYTES_PER_MS = 32 * MiB;

/** A heap that takes longer to collect frees more arrays at once than are kept. It is left alone for a thousand times as long. */
const SLOW_COLLECTION_MS = 25;

const SYMBOLS = {
  deallocator: { returns: "ptr" },
  reset: { args: ["i64"] },
  take: { args: ["i64"], returns: "ptr" },
} as const;

let compiled: Library<typeof SYMBOLS> | undefined;
let idle: NodeJS.Timeout | undefined;
let leftAloneUntil = 0;
let untilCollection = 4 * BYTES_PER_MS;

/** Room that is about to be filled, with a buffer of its own. */
export function roomFor(bytes: number): Uint8Array {
  // Only memory that is cleared comes in the largest size of an array.
  if (bytes >= 2 ** 32) return new Uint8Array(bytes);
  // A Worker's array may be transferred, and outlive the code that would take it back.
  if (bytes < LEAST_BYTES || bytes > KEPT_BYTES / 2 || !Bun.isMainThread) return Bun.allocUnsafe(bytes);
  compiled ??= compileC(source, SYMBOLS, [
    ["KEPT_BYTES", KEPT_BYTES],
    ...["munmap", "pthread_mutex_lock", "pthread_mutex_unlock"].map((name) => [name, libc.addressOf(name)] as const),
  ]);
  const { deallocator, reset, take } = compiled.symbols;
  idle = idle?.refresh() ?? setTimeout(() => reset(0), IDLE_MS).unref();
  const mapped = 2 ** Math.ceil(Math.log2(bytes));
  untilCollection -= bytes;
  const kept = take(mapped);
  if (kept === null && performance.now() < leftAloneUntil) return Bun.allocUnsafe(bytes);
  const address = kept ?? (collect() ? take(mapped) : null) ?? mapHuge(mapped);
  return new Uint8Array(collectedViewOf(Number(address), bytes, mapped, Number(deallocator())));
}

/** Where the kernel has huge pages to give, they take a small part of the faults. */
function mapHuge(bytes: number): number {
  const address = mapPrivate(bytes);
  libc.raw.madvise(address, bytes, LIBC.MADV_HUGEPAGE);
  return address;
}

/** An array that was in use during a quick collection stays until a full one, and a flow of them keeps needing fresh pages. */
function collect(): boolean {
  if (untilCollection > 0) return false;
  const start = performance.now();
  Bun.gc(true);
  const taken = performance.now() - start;
  untilCollection = Math.max(4, taken) * BYTES_PER_MS;
  if (taken > SLOW_COLLECTION_MS) leftAloneUntil = start + 1000 * taken;
  return true;
}
