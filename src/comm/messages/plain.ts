// Small plain data as bytes. It reads back as a structured clone would, in a small part of the time, and half of JSON's.
import { FRAME_BYTES } from "../../transport/messages/layout";

// A value starts with one of these. Any lower byte is the length of a short string, whose characters follow.
const [INTEGER, FLOAT, TEXT, ARRAY, OBJECT, END, CONSTANT] = [32, 33, 34, 35, 36, 37, 38];
const CONSTANTS: readonly unknown[] = [false, true, null, undefined];
const [MOST_OBJECTS, LONGEST_ARRAY, MOST_BYTES] = [64, 256, FRAME_BYTES / 2];
/** In place of where a value ends, if it is not small and plain. Nothing is written from there on. */
const NOT_PLAIN = MOST_BYTES + 1;

/** Holds what was written last. A short value may start at the limit. */
export const written = Buffer.alloc(MOST_BYTES + 2 * INTEGER);
const float = new Float64Array(1);
const floatBytes = new Uint8Array(float.buffer);
/** The objects so far. One that comes twice needs a clone. */
const seen = Array<unknown>(MOST_OBJECTS).fill(undefined);
let objects = 0;
let isWriting = false;

/** Writes two values, and returns their size, or 0 unless they are small and plain. */
export function writePlain(first: unknown, second: unknown): number {
  // A getter may itself send something.
  if (isWriting) return 0;
  isWriting = true;
  let end = NOT_PLAIN;
  try {
    end = write(second, write(first, 0));
  } catch {
    // The clone meets the same error, and says where.
  }
  while (objects > 0) seen[--objects] = undefined;
  isWriting = false;
  return end < NOT_PLAIN ? end : 0;
}

function write(value: unknown, at: number): number {
  if (at >= NOT_PLAIN) return NOT_PLAIN;
  if (typeof value === "string") return writeString(value, at);
  if (typeof value === "number") return writeNumber(value, at);
  if (typeof value === "object" && value !== null) return writeContainer(value, at);
  const index = typeof value === "boolean" ? Number(value) : CONSTANTS.indexOf(value);
  written[at] = CONSTANT + index;
  return index < 0 ? NOT_PLAIN : at + 1;
}

function writeNumber(value: number, at: number): number {
  if (Object.is(value, (value << 16) >> 16)) return writeShort(INTEGER, value, at);
  written[at] = FLOAT;
  float[0] = value;
  for (let i = 0; i < 8; i++) written[at + 1 + i] = floatBytes[i]!;
  return at + 9;
}

function writeShort(kind: number, value: number, at: number): number {
  written[at] = kind;
  written[at + 1] = value;
  written[at + 2] = value >> 8;
  return at + 3;
}

function writeString(text: string, at: number): number {
  const { length } = text;
  if (length >= INTEGER) return writeText(text, at);
  let bits = 0;
  for (let i = 0; i < length; i++) bits |= written[at + 1 + i] = text.charCodeAt(i);
  written[at] = length;
  return bits < 256 ? at + 1 + length : writeText(text, at);
}

function writeText(text: string, at: number): number {
  if (at + 3 * text.length > MOST_BYTES || !text.isWellFormed()) return NOT_PLAIN;
  const bytes = written.write(text, at + 3);
  return writeShort(TEXT, bytes, at) + bytes;
}

function writeContainer(value: object, start: number): number {
  for (let i = 0; i < objects; i++) if (seen[i] === value) return NOT_PLAIN;
  if (objects === MOST_OBJECTS) return NOT_PLAIN;
  seen[objects++] = value;
  const end = Array.isArray(value) ? writeArray(value, start) : writeObject(value, start);
  if (end < NOT_PLAIN) written[end] = END;
  return end + 1;
}

/** Holes, and keys that are not indices, need a clone. */
function writeArray(array: readonly unknown[], start: number): number {
  const { length } = array;
  if (length > LONGEST_ARRAY || Object.keys(array).length !== length) return NOT_PLAIN;
  written[start] = ARRAY;
  let at = start + 1;
  for (let i = 0; i < length; i++) {
    const element = array[i];
    at = element === undefined ? NOT_PLAIN : write(element, at);
  }
  return at;
}

function writeObject(object: object, start: number): number {
  if (Object.getPrototypeOf(object) !== Object.prototype) return NOT_PLAIN;
  written[start] = OBJECT;
  let at = start + 1;
  for (const key in object) {
    if (at >= NOT_PLAIN || key === "__proto__" || !Object.hasOwn(object, key)) return NOT_PLAIN;
    at = write(object[key as never], writeString(key, at));
  }
  return at;
}

/** Short strings that have been read. One that is already a key of some object is quick to use as another's. */
const known = Array<string>(1024).fill("");

export class PlainReader {
  #bytes: Buffer = written;
  #at = 0;

  read(bytes: Buffer, start: number): [unknown, unknown] {
    this.#bytes = bytes;
    this.#at = start;
    return [this.#value(), this.#value()];
  }

  #value(): unknown {
    const bytes = this.#bytes;
    const at = this.#at + 1;
    const kind = bytes[at - 1]!;
    if (kind < INTEGER) return this.#string(at, kind);
    this.#at = at;
    if (kind >= CONSTANT) return CONSTANTS[kind - CONSTANT];
    if (kind >= ARRAY) return kind === ARRAY ? this.#array() : this.#object();
    if (kind === FLOAT) {
      for (let i = 0; i < 8; i++) floatBytes[i] = bytes[at + i]!;
      this.#at += 8;
      return float[0];
    }
    const short = ((bytes[at]! | (bytes[at + 1]! << 8)) << 16) >> 16;
    this.#at += kind === TEXT ? 2 + short : 2;
    return kind === TEXT ? bytes.toString("utf8", at + 2, this.#at) : short;
  }

  #array(): unknown[] {
    const array: unknown[] = [];
    while (this.#bytes[this.#at] !== END) array.push(this.#value());
    this.#at++;
    return array;
  }

  #object(): object {
    const object: Record<string, unknown> = {};
    while (this.#bytes[this.#at] !== END) {
      const key = this.#value() as string;
      const value = this.#value();
      try {
        object[key] = value;
      } catch {
        // A frozen Object.prototype has this key too.
        Object.defineProperty(object, key, { value, writable: true, enumerable: true, configurable: true });
      }
    }
    this.#at++;
    return object;
  }

  #string(start: number, length: number): string {
    const bytes = this.#bytes;
    this.#at = start + length;
    if (length === 0) return "";
    const slot = (97 * length + 31 * bytes[start]! + bytes[start + length - 1]!) & (known.length - 1);
    const text = known[slot]!;
    let differences = text.length ^ length;
    if (differences === 0) for (let i = 0; i < length; i++) differences |= text.charCodeAt(i) ^ bytes[start + i]!;
    if (differences !== 0) known[slot] = bytes.toString("latin1", start, start + length);
    return known[slot]!;
  }
}
