// Keeps ArrayBuffers' memory in place while another thread uses it.
//
// Bun pins a buffer while its thread pool reads into it: a transfer then gets a copy, and the buffer stays as it is. So
// buffers are held by a read from a pipe, which gets nothing, and ends when the pipe is closed. A read takes one of the
// pool's few threads, so one serves all buffers.
import { readv } from "node:fs";
import { LIBC, libc } from "../../ffi/libc";

const TRANSFERS = ["transfer", "transferToFixedLength"] as const;

/** A read that has not ended this long after it was told to is queued behind the script's own work. */
const PATIENCE_MS = 100;

/** No pin stops a resizable buffer from shrinking, or WebAssembly's memory from moving as it grows. */
export function canHold(buffer: ArrayBufferLike): boolean {
  // One from another realm is neither.
  if (!(buffer instanceof ArrayBuffer)) return buffer instanceof SharedArrayBuffer;
  if (buffer.resizable || !Object.isExtensible(buffer)) return false;
  try {
    ArrayBuffer.prototype.transfer.call(buffer, -1);
  } catch (error) {
    // WebAssembly's is refused before the length is looked at.
    if (error instanceof RangeError) return true;
  }
  return false;
}

export class HeldBuffers {
  readonly #onTransfer: (buffer: ArrayBuffer) => void;
  /** Each with the names of the methods that it was given. */
  readonly #held = new Map<ArrayBuffer, string[]>();
  /** The reads that have been told to end, and have yet to. */
  readonly #ending = new Set<Promise<void>>();
  #unpin: (() => void) | undefined;
  /** The reads that nobody waits for any more. No other is started until they have ended. */
  readonly #overdue = new Set<Promise<void>>();

  /** `onTransfer` is told before a held buffer's own method tries to detach it. */
  constructor(onTransfer: (buffer: ArrayBuffer) => void) {
    this.#onTransfer = onTransfer;
  }

  /** Holds just these from now on. If it returns false, it holds none. */
  hold(all: readonly ArrayBufferLike[]): boolean {
    const buffers = new Set(all.filter((buffer) => buffer instanceof ArrayBuffer));
    if (buffers.size === this.#held.size && buffers.isSubsetOf(this.#held)) return true;
    this.#unpin?.();
    this.#unpin = undefined;
    const isHeld = buffers.size === 0 || this.#pin(buffers);
    for (const [buffer, names] of this.#held) {
      if (isHeld && buffers.has(buffer)) continue;
      for (const name of names) Reflect.deleteProperty(buffer, name);
      this.#held.delete(buffer);
    }
    if (isHeld) for (const buffer of buffers) this.#held.getOrInsertComputed(buffer, () => this.#watch(buffer));
    return isHeld;
  }

  /** Resolves once the buffers that are no longer held can be transferred again. */
  released(): Promise<unknown> {
    return Promise.all(this.#ending);
  }

  /** An earlier read's pins last until the event loop has seen it end, so no buffer is loose in between. */
  #pin(buffers: ReadonlySet<ArrayBuffer>): boolean {
    const ends = new Int32Array(2);
    if (this.#overdue.size > 0 || libc.raw.pipe2(ends, LIBC.O_CLOEXEC) !== 0) return false;
    const [probe, { promise, resolve }] = [new ArrayBuffer(1), Promise.withResolvers<void>()];
    const views = [probe, ...buffers].map((buffer) => new Uint8Array(buffer, 0, 1));
    const end = (error: NodeJS.ErrnoException | null): void => {
      // A read that a signal has cut short is made again, before any other code can run.
      if (error?.code === "EINTR") {
        readv(ends[0]!, views, end);
        return;
      }
      libc.raw.close(ends[0]!);
      this.#ending.delete(promise);
      this.#overdue.delete(promise);
      resolve();
    };
    const giveUp = (): void => {
      if (this.#ending.delete(promise)) this.#overdue.add(promise);
      resolve();
    };
    readv(ends[0]!, views, end);
    const unpin = (): void => {
      this.#ending.add(promise);
      libc.raw.close(ends[1]!);
      setTimeout(() => this.#ending.has(promise) && setImmediate(giveUp), PATIENCE_MS).unref();
    };
    // Bun does not promise to pin.
    probe.transfer();
    if (probe.detached) unpin();
    else this.#unpin = unpin;
    return !probe.detached;
  }

  #watch(buffer: ArrayBuffer): string[] {
    const names = TRANSFERS.filter((name) => !Object.hasOwn(buffer, name));
    for (const name of names) {
      const value = (length?: number): ArrayBuffer => {
        this.#onTransfer(buffer);
        return ArrayBuffer.prototype[name].call(buffer, length);
      };
      Object.defineProperty(buffer, name, { value, configurable: true });
    }
    return names;
  }
}
