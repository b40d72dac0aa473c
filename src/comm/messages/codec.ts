// How a value and its tag become bytes. Small plain data goes as plain.ts writes it.
// Anything else is a structured clone without its typed arrays, followed by their bytes, which so are copied no more than `send` does.
import { deserialize } from "node:v8";
import { cloneToBytes, isContainer } from "../../core/clone";
import { roomFor } from "../../host/recycler";

/** What a message is about. A number never matches a string. */
export type Tag = number | string;
/** A note of bunccl's own has the tag `null`, which no script can receive. */
export type Tagged = [tag: Tag | null, value: unknown];

/** A whole plain message; the size of a message's clone; and the next bytes of that and of its arrays. */
export const [PLAIN, OPENING, DATA] = [1, 2, 3];

type Binary = ArrayBufferView | ArrayBuffer;
/** Where an array goes, and which it is. */
type Place = [container: object, key: unknown, index: number];
type Clone = [tagged: Tagged, shapes: [kind: string, bytes: number][], places: Place[]];

function isBinary(value: unknown): value is Binary {
  if (value instanceof ArrayBuffer) return !value.detached && !value.resizable;
  return ArrayBuffer.isView(value) && !(value.buffer as ArrayBuffer).detached;
}

/** The built-in class, whatever a subclass calls itself. A Buffer stays one, as in `broadcastValue`. */
function kindOf(array: Binary): string {
  if (array instanceof ArrayBuffer) return "ArrayBuffer";
  if (Buffer.isBuffer(array)) return "Buffer";
  return Reflect.get(Uint8Array.prototype, Symbol.toStringTag, array) ?? "DataView";
}

/** The clone, and then views of the value's own arrays. None is empty. */
export function pack(tagged: Tagged): Uint8Array[] {
  const arrays = new Map<Binary, number>();
  const clone = cloneToBytes(tagged[1], (): Clone => {
    if (!holdsBinary(tagged)) return [tagged, [], []];
    const places: Place[] = [];
    const hollow = copyWithout(tagged, (array, to, key) =>
      places.push([to, key, arrays.getOrInsert(array, arrays.size)]),
    );
    return [hollow, Array.from(arrays.keys(), (array) => [kindOf(array), array.byteLength]), places];
  });
  const views = Array.from(arrays.keys(), (array) =>
    array instanceof ArrayBuffer
      ? new Uint8Array(array)
      : new Uint8Array(array.buffer, array.byteOffset, array.byteLength),
  );
  return [clone, ...views.filter(({ length }) => length > 0)];
}

/** The value is whole once its `arrays` have been filled. */
export function unpack(clone: Uint8Array): { tagged: Tagged; arrays: Uint8Array[] } {
  const [tagged, shapes, places]: Clone = deserialize(clone);
  const arrays = shapes.map(([, bytes]) => roomFor(bytes));
  const made = shapes.map(([kind], i) => {
    const { buffer } = arrays[i]!;
    if (kind === "Buffer") return Buffer.from(buffer);
    return kind === "ArrayBuffer" ? buffer : Reflect.construct(Reflect.get(globalThis, kind), [buffer]);
  });
  for (const [container, key, index] of places) {
    if (container instanceof Map) container.set(key, made[index]);
    else Reflect.set(container, key as string, made[index]);
  }
  return { tagged, arrays: arrays.filter(({ length }) => length > 0) };
}

function holdsBinary(root: object): boolean {
  const containers = new Set([root]);
  for (const container of containers) {
    for (const child of container instanceof Map ? container.values() : Object.values(container)) {
      if (isBinary(child)) return true;
      if (isContainer(child)) containers.add(child);
    }
  }
  return false;
}

/** Copies the containers, and leaves a gap for each array that one has as a value. */
function copyWithout<T extends object>(root: T, found: (array: Binary, to: object, key: unknown) => void): T {
  const copies = new Map<object, object>();
  const copyOf = (value: unknown): unknown =>
    isContainer(value) ? copies.getOrInsertComputed(value, emptyLike) : value;
  const valueAt = (to: object, key: unknown, value: unknown): unknown =>
    isBinary(value) ? void found(value, to, key) : copyOf(value);
  const copy = copyOf(root) as T;
  for (const [from, to] of copies) {
    if (from instanceof Set) for (const member of from) (to as Set<unknown>).add(copyOf(member));
    else if (from instanceof Map)
      for (const [key, value] of from) (to as Map<unknown, unknown>).set(copyOf(key), valueAt(to, copyOf(key), value));
    else for (const [key, value] of Object.entries(from)) Reflect.set(to, key, valueAt(to, key, value));
  }
  return copy;
}

function emptyLike(container: object): object {
  if (container instanceof Map) return new Map();
  if (container instanceof Set) return new Set();
  return Array.isArray(container) ? new Array(container.length) : Object.create(null);
}
