// Messages as frames. One whose sender gave up halfway is dropped when the next begins.
import { usageError } from "../../core/error";
import { progress } from "../../core/operation";
import { MiB } from "../../core/size";
import { streamInto } from "../../host/arrays";
import { roomFor } from "../../host/recycler";
import type { Inlet, Outlet } from "../../transport/messages/lane";
import { DATA, OPENING, PLAIN, pack, type Tagged, unpack } from "./codec";
import { PlainReader, writePlain, written } from "./plain";

/** How much of a long message moves before other work gets a turn. */
const TURN_FRAMES = 32;
/** An array this long is written past the caches, which it would only pass through. */
const STREAMED_BYTES = 8 * MiB;
const NONE: never[] = [];

/** One message on its way out. */
export class FrameWriter {
  /** The first frame. Until `hold`, the next message overwrites it. */
  #first = written;
  readonly #firstBytes: number;
  readonly #parts: Uint8Array[] = NONE;
  readonly #sizes: readonly number[] = NONE;
  /** It is -1 until the first frame is out. */
  #part = -1;
  #offset = 0;
  #frameBytes = 0;

  /** Throws `usage` unless the value can be sent. */
  constructor(tag: Tagged[0], value: unknown) {
    this.#firstBytes = writePlain(tag, value);
    if (this.#firstBytes > 0) return;
    this.#parts = pack([tag, value]);
    this.#sizes = this.#parts.map(({ length }) => length);
    this.#first = Buffer.from(Float64Array.of(this.#sizes[0]!).buffer);
    this.#firstBytes = this.#first.length;
  }

  /** For a message that has to wait. */
  hold(): void {
    if (this.#part < 0) this.#first = Buffer.from(this.#first.subarray(0, this.#firstBytes));
  }

  /** Returns true once the message has been sent. */
  advance(outlet: Outlet): boolean {
    const sizes = this.#sizes;
    if (this.#part < 0) {
      this.#frameBytes = outlet.begin(sizes === NONE ? 0 : sizes.reduce((a, b) => a + b));
      if (!outlet.put(sizes === NONE ? PLAIN : OPENING, this.#first, this.#firstBytes)) return false;
      this.#part = 0;
      progress.count++;
    }
    while (this.#part < sizes.length) {
      const [part, size] = [this.#parts[this.#part]!, sizes[this.#part]!];
      if (part.length < size) throw usageError("An array's buffer was detached or shrunk while it was being sent.");
      const end = Math.min(size, this.#offset + this.#frameBytes);
      if (!outlet.put(DATA, part.subarray(this.#offset, end), end - this.#offset)) return false;
      this.#offset = end < size ? end : 0;
      if (end === size) this.#part++;
      progress.count++;
    }
    return this.isSent(outlet);
  }

  isSent(outlet: Outlet): boolean {
    return this.#part === this.#sizes.length && outlet.isSent();
  }

  /** Copies the arrays that are still to go, so that the script may change them. */
  keep(): void {
    for (let i = Math.max(1, this.#part); i < this.#parts.length; i++) {
      const copy = roomFor(this.#sizes[i]!);
      const start = i === this.#part ? this.#offset : 0;
      copy.set(this.#parts[i]!.subarray(start), start);
      this.#parts[i] = copy;
    }
  }
}

/** The messages from one rank. */
export class FrameReader {
  readonly inlet: Inlet;
  /** Of the message that was read last. */
  bytes = 0;
  readonly #plain = new PlainReader();
  /** The clone, and then the arrays of `#tagged`. */
  #parts: Uint8Array[] = [];
  #tagged: Tagged | undefined;
  #part = 0;
  #offset = 0;

  constructor(inlet: Inlet) {
    this.inlet = inlet;
  }

  /** Of a message that has come in part, once that is known. */
  get tag(): Tagged[0] | undefined {
    return this.#tagged?.[0];
  }

  /** The next message, once it is whole. A frame that there is no memory for stays where it is. */
  read(): Tagged | undefined {
    const { inlet } = this;
    for (let frames = 0, kind = inlet.next(); kind !== 0 && frames < TURN_FRAMES; frames++, kind = inlet.next()) {
      const tagged = kind === DATA ? this.#fill() : this.#begin(kind);
      inlet.release();
      progress.count++;
      if (tagged) return tagged;
    }
    return undefined;
  }

  #begin(kind: number): Tagged | undefined {
    const { bytes, start, end } = this.inlet;
    if (kind === OPENING) this.#expect([Bun.allocUnsafe(bytes.readDoubleLE(start))]);
    else if (this.#parts.length > 0) this.#expect([]);
    this.bytes = end - start;
    return kind === PLAIN ? (this.#plain.read(bytes, start) as Tagged) : undefined;
  }

  #fill(): Tagged | undefined {
    const { bytes, start, end } = this.inlet;
    const part = this.#parts[this.#part]!;
    const filled = this.#offset + end - start;
    if (part.length < STREAMED_BYTES) bytes.copy(part, this.#offset, start, end);
    else streamInto(part, this.#offset, bytes.subarray(start, end));
    if (filled < part.length) {
      this.#offset = filled;
    } else if (this.#tagged) {
      this.#part++;
      this.#offset = 0;
    } else {
      const { tagged, arrays } = unpack(part);
      this.#expect(arrays, tagged);
    }
    this.bytes += end - start;
    const tagged = this.#part === this.#parts.length ? this.#tagged : undefined;
    if (tagged) this.#expect([]);
    return tagged;
  }

  #expect(parts: Uint8Array[], tagged?: Tagged): void {
    this.#parts = parts;
    this.#tagged = tagged;
    this.#part = this.#offset = 0;
  }
}
