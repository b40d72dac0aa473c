import { show, usageError } from "./error";

/** The typed array that holds each element type on the host. bfloat16 and the 8-bit floats are held as their bits. */
export interface ArrayOf {
  int8: Int8Array;
  uint8: Uint8Array;
  int16: Int16Array;
  uint16: Uint16Array;
  int32: Int32Array;
  uint32: Uint32Array;
  int64: BigInt64Array;
  uint64: BigUint64Array;
  float16: Float16Array;
  bfloat16: Uint16Array;
  float32: Float32Array;
  float64: Float64Array;
  float8e4m3: Uint8Array;
  float8e5m2: Uint8Array;
}

/** The name of an element type. `ArrayOf` says which typed array holds each. */
export type DType = keyof ArrayOf;
/** A host buffer. A Uint8ClampedArray or a Buffer counts as uint8, so its sums wrap. */
export type TypedArray = ArrayOf[DType] | Uint8ClampedArray;

export interface ElementType<D extends DType = DType> {
  readonly name: D;
  /** The position in `ELEMENT_TYPES`. */
  readonly id: number;
  readonly bytes: number;
  readonly kind: "signed" | "unsigned" | "float";
  readonly Array: new (buffer: ArrayBufferLike, byteOffset?: number, length?: number) => ArrayOf[D];
  /** What its partial results are held in, so that a result is rounded once. Only a narrow float has another type. */
  readonly accumulator: ElementType;
  /** Only for a float that its `Array` holds as bits. */
  readonly bits: { from(value: number): number; toNumber(bits: number): number } | undefined;
  /** Whether its `Array` means this type when no `dtype` is given. */
  readonly isDefaultForArray: boolean;
}

type SizedArray = ElementType["Array"] & { BYTES_PER_ELEMENT: number };
type Row = [DType, ElementType["kind"], SizedArray, accumulator?: DType, bits?: ElementType["bits"]];

/** The first type that an array holds is its default. Ranks exchange positions, so a new type goes last. */
const ROWS: readonly Row[] = [
  ["int8", "signed", Int8Array],
  ["uint8", "unsigned", Uint8Array],
  ["int16", "signed", Int16Array],
  ["uint16", "unsigned", Uint16Array],
  ["int32", "signed", Int32Array],
  ["uint32", "unsigned", Uint32Array],
  ["int64", "signed", BigInt64Array],
  ["uint64", "unsigned", BigUint64Array],
  ["float16", "float", Float16Array, "float32"],
  ["bfloat16", "float", Uint16Array, "float32", { from: toBfloat16, toNumber: fromBfloat16 }],
  ["float32", "float", Float32Array],
  ["float64", "float", Float64Array],
  ["float8e4m3", "float", Uint8Array, "float32", { from: toFloat8e4m3, toNumber: fromFloat8e4m3 }],
  ["float8e5m2", "float", Uint8Array, "float32", { from: toFloat8e5m2, toNumber: fromFloat8e5m2 }],
];

export const ELEMENT_TYPES: readonly ElementType[] = ROWS.map(([name, kind, array, , bits], id) => {
  const isDefaultForArray = ROWS.findIndex((row) => row[2] === array) === id;
  const type = { name, id, bytes: array.BYTES_PER_ELEMENT, kind, Array: array, bits, isDefaultForArray };
  return type as typeof type & ElementType;
}).map((type, id, all) => Object.assign(type, { accumulator: all.find(({ name }) => name === ROWS[id]![3]) ?? type }));

const byName = new Map<unknown, ElementType>(ELEMENT_TYPES.map((type) => [type.name, type]));
const byConstructor = new Map<unknown, ElementType>(
  ELEMENT_TYPES.filter((type) => type.isDefaultForArray).map((type) => [type.Array, type]),
)
  .set(Uint8ClampedArray, elementType("uint8"))
  .set(Buffer, elementType("uint8"));

export function elementType<D extends DType>(name: D): ElementType<D> {
  const type = byName.get(name);
  if (type) return type as ElementType<D>;
  throw usageError(`Unknown element type ${show(name)}. Use one of: ${[...byName.keys()].join(", ")}.`);
}

/** The element type of a host buffer. `dtype` must agree with the array, and marks one that holds a float's bits. */
export function elementTypeOf(array: TypedArray, dtype?: DType): ElementType {
  if (dtype === undefined && ArrayBuffer.isView(array) && array.constructor === recent.Array && array.length > 0)
    return recent;
  return lookUp(array, dtype);
}

/** Programs keep to one type for long stretches, and a comparison is quicker than a look-up. */
let recent: ElementType = elementType("float32");

function lookUp(array: TypedArray, dtype: DType | undefined): ElementType {
  const own = ArrayBuffer.isView(array) ? (byConstructor.get(array.constructor) ?? ofSubclass(array)) : undefined;
  if (!own) {
    const advice = array === undefined ? "Is an argument missing?" : "sendValue and broadcastValue carry other values.";
    throw usageError(`Expected a typed array such as Float32Array, but got ${show(array)}. ${advice}`);
  }
  recent = own;
  if (array.length === 0) checkInBounds(array);
  if (dtype === undefined) return own;
  const type = elementType(dtype);
  if (type.Array === own.Array) return type;
  throw usageError(`${type.name} data belongs in a ${type.Array.name}, but the array is a ${own.Array.name}.`);
}

/** A view that has lost its memory has length 0, and only its methods tell it from an empty one. */
function checkInBounds(array: TypedArray): void {
  try {
    array.at(0);
  } catch {
    throw usageError(
      `This ${array[Symbol.toStringTag]} has no memory: its buffer was detached or shrunk, as by transfer(), resize() or ` +
        "the growth of a WebAssembly.Memory. Make a new view.",
    );
  }
}

function ofSubclass(array: TypedArray): ElementType | undefined {
  return ELEMENT_TYPES.find((type) => type.Array.name === array[Symbol.toStringTag]);
}

/** Rounds to the nearest bfloat16, ties to even, and returns its bits. */
export function toBfloat16(value: number): number {
  if (Number.isNaN(value)) return 0x7fc0;
  single[0] = value;
  const bits = singleBits[0]!;
  // Rounding to float32 may have made a tie of a value that was to one side of it.
  const side = Math.abs(value) - Math.abs(single[0]!);
  const breaksUp = side > 0 ? 1 : side < 0 ? 0 : (bits >>> 16) & 1;
  return (bits + 0x7fff + breaksUp) >>> 16;
}

/** The number that these bfloat16 bits stand for. */
export function fromBfloat16(bits: number): number {
  singleBits[0] = bits << 16;
  return single[0]!;
}

/** The bits of an 8-bit float's fraction, the exponent of its least normal number, and its largest number. */
export interface Float8Format {
  readonly fractionBits: number;
  readonly leastExponent: number;
  readonly largest: number;
}

export const FLOAT8_FORMATS: Partial<Record<DType, Float8Format>> = {
  float8e4m3: { fractionBits: 3, leastExponent: -6, largest: 448 },
  float8e5m2: { fractionBits: 2, leastExponent: -14, largest: 57_344 },
};

/** Rounds to the nearest float8e4m3, ties to even, and returns its bits. Anything beyond ±448 becomes that, as in NCCL. */
export function toFloat8e4m3(value: number): number {
  return toFloat8(value, FLOAT8_FORMATS.float8e4m3!);
}

/** The same for float8e5m2. Anything beyond ±57,344 becomes that, even an infinity. */
export function toFloat8e5m2(value: number): number {
  return toFloat8(value, FLOAT8_FORMATS.float8e5m2!);
}

/** The number that these float8e4m3 bits stand for. That type has no infinities. */
export function fromFloat8e4m3(bits: number): number {
  return (bits & 0x7f) === 0x7f ? Number.NaN : fromFloat8(bits, FLOAT8_FORMATS.float8e4m3!);
}

/** The number that these float8e5m2 bits stand for. */
export function fromFloat8e5m2(bits: number): number {
  const value = fromFloat8(bits, FLOAT8_FORMATS.float8e5m2!);
  return (bits & 0x7c) !== 0x7c ? value : bits & 3 ? Number.NaN : value * Number.POSITIVE_INFINITY;
}

function toFloat8(value: number, { fractionBits, leastExponent, largest }: Float8Format): number {
  if (Number.isNaN(value)) return 0x7f;
  const size = Math.min(Math.abs(value), largest);
  single[0] = size;
  const exponent = Math.max(leastExponent, (singleBits[0]! >>> 23) - 127);
  // A double that large has no fraction, so the sum is rounded to a whole number, ties to even.
  const units = size / powerOfTwo(exponent - fractionBits) + 2 ** 52 - 2 ** 52;
  return (value < 0 || Object.is(value, -0) ? 0x80 : 0) | (((exponent - leastExponent) << fractionBits) + units);
}

function fromFloat8(bits: number, { fractionBits, leastExponent }: Float8Format): number {
  const above = Math.max(0, ((bits & 0x7f) >> fractionBits) - 1);
  const size = ((bits & 0x7f) - (above << fractionBits)) * powerOfTwo(above + leastExponent - fractionBits);
  return bits & 0x80 ? -size : size;
}

function powerOfTwo(exponent: number): number {
  return fromBfloat16((127 + exponent) << 7);
}

const single = new Float32Array(1);
const singleBits = new Uint32Array(single.buffer);

export function bytesOf(array: TypedArray): Buffer {
  return Buffer.from(array.buffer, array.byteOffset, array.byteLength);
}
