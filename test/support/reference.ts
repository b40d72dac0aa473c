// Test data, and a plain statement of what each operator means. It shares no arithmetic with the product.
import assert from "node:assert/strict";

export const ARRAYS = {
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float16: Float16Array,
  bfloat16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  float8e4m3: Uint8Array,
  float8e5m2: Uint8Array,
};
export const DTYPES = Object.keys(ARRAYS);
/** Those that take every type. */
export const OPS = ["sum", "prod", "min", "max", "avg"];
export const BITWISE = ["and", "or", "xor"];
export const BUILT_IN = [...OPS, ...BITWISE];
/** "defined" stands for an operator from `defineOperator`, whose result depends on the order, and on each step's wrapping. */
export const ALL_OPS = [...BUILT_IN, "defined"];
export const DEFINITIONS = {
  integer: { name: "flip", host: (a, b) => (a < b ? ~a : a ^ b), gpu: "a < b ? ~a : a ^ b", identity: 7 },
  float: { name: "gap", host: (a, b) => (a < b ? b - a : b), gpu: "a < b ? b - a : b", identity: 7 },
};
/** Those of `ops` that take the type. */
export const opsFor = (dtype, ops = BUILT_IN) => ops.filter((op) => !(dtype.includes("float") && BITWISE.includes(op)));
export const POISON = 0xa5;

/** Data repeats after this prime, which keeps the reference quick on long arrays. */
const PERIOD = 251;
const SPECIALS = [0, -0, Number.NaN, Infinity, -Infinity, 1e8, -1e8, 65504, 6e-8, 1e-40, 5e-324];

export const bytesOf = (array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength);

/** A seeded source of numbers from 0 up to 1. */
export function randomSource(seed) {
  let state = Bun.hash.xxHash32(Uint32Array.of(seed)) | 1;
  return () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) / 2 ** 32;
  };
}

/** A seeded choice from a list. */
export function randomPicker(seed) {
  const random = randomSource(seed);
  return (list) => list[Math.floor(random() * list.length)];
}

const bfloat16Value = (bits) => new Float32Array(Uint16Array.of(0, bits).buffer)[0];

function bfloat16Bits(value) {
  if (Number.isNaN(value)) return 0x7fc0;
  const [low, high] = new Uint16Array(Float32Array.of(value).buffer);
  return high + (low > 0x8000 || (low === 0x8000 && high % 2 === 1) ? 1 : 0);
}

/** An 8-bit float, from a list of its values. What is too large saturates, as with CUDA's `__NV_SATFINITE`. */
function float8(fractionBits, bias, finite) {
  const sizes = Array.from({ length: 128 }, (_, bits) => {
    const [exponent, fraction] = [bits >> fractionBits, (bits % 2 ** fractionBits) / 2 ** fractionBits];
    if (bits >= finite) return bits === 0x7c ? Infinity : Number.NaN;
    return exponent === 0 ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (exponent - bias);
  });
  return {
    value: (bits) => (bits < 128 ? sizes[bits] : -sizes[bits - 128]),
    bits(value) {
      if (Number.isNaN(value)) return 0x7f;
      const isPast = (bits, middle) => Math.abs(value) > middle || (Math.abs(value) === middle && bits % 2 === 1);
      let bits = 0;
      while (bits + 1 < finite && isPast(bits, (sizes[bits] + sizes[bits + 1]) / 2)) bits++;
      return bits + (value < 0 || 1 / value < 0 ? 128 : 0);
    },
  };
}

/** The floats that their arrays hold as bits. */
export const AS_BITS = {
  bfloat16: { value: bfloat16Value, bits: bfloat16Bits },
  float8e4m3: float8(3, 7, 0x7f),
  float8e5m2: float8(2, 15, 0x7c),
};

function repeated(period, length) {
  const array = new period.constructor(length);
  if (length > 0) bytesOf(array).fill(bytesOf(period));
  return array;
}

/**
 * One rank's input. Integers take any bits. Floats mix fractions, special values and any bits; with `exact`, they
 * are small whole numbers that give the same result in any order.
 */
export function inputOf(dtype, length, rank, { seed = 0, exact = false } = {}) {
  const random = randomSource(1000 * seed + rank);
  const period = new ARRAYS[dtype](Math.min(PERIOD, length));
  const bytes = bytesOf(period);
  for (let i = 0; i < bytes.length; i++) bytes[i] = random() * 256;
  for (let i = 0; dtype.includes("float") && i < period.length; i++) {
    const kind = random();
    if (!exact && kind < 0.05) continue;
    let value = exact ? Math.floor(random() * 4 + 1) * (kind < 0.5 ? 1 : -1) : random() * 8 - 4;
    if (!exact && kind < 0.15) value = SPECIALS[Math.floor(random() * SPECIALS.length)];
    period[i] = AS_BITS[dtype]?.bits(value) ?? value;
  }
  return repeated(period, length);
}

function reduceFloats(dtype, op, values) {
  const round = dtype === "float64" ? (x) => x : Math.fround;
  const step = {
    sum: (a, b) => a + b,
    avg: (a, b) => a + b,
    prod: (a, b) => a * b,
    min: Math.min,
    max: Math.max,
    defined: DEFINITIONS.float.host,
  }[op];
  const terms = values.map(AS_BITS[dtype]?.value ?? Number);
  const totalOf = (unit) => terms.map((term) => round(term / unit)).reduce((a, b) => round(step(a, b)));
  // An average whose sum overflows is added up in larger units.
  const unit = op === "avg" && !Number.isFinite(totalOf(1)) ? 65536 : 1;
  const result = op === "avg" ? round(totalOf(unit) / (values.length / unit)) : totalOf(1);
  if (AS_BITS[dtype]) return AS_BITS[dtype].bits(result);
  return Number.isNaN(result) ? Number.NaN : result;
}

const INTEGER_STEPS = {
  sum: (a, b) => a + b,
  avg: (a, b) => a + b,
  prod: (a, b) => a * b,
  min: (a, b) => (a - b < 0n ? a : b),
  max: (a, b) => (a - b > 0n ? a : b),
  and: (a, b) => a & b,
  or: (a, b) => a | b,
  xor: (a, b) => a ^ b,
  defined: DEFINITIONS.integer.host,
};

function reduceIntegers(dtype, op, values) {
  const bits = 8 * ARRAYS[dtype].BYTES_PER_ELEMENT;
  const wrap = dtype.startsWith("u") ? BigInt.asUintN : BigInt.asIntN;
  const wrapped = values.map(BigInt).reduce((a, b) => wrap(bits, INTEGER_STEPS[op](a, b)));
  const result = op === "avg" ? wrapped / BigInt(values.length) : wrapped;
  return bits === 64 ? result : Number(result);
}

/** The result for arrays from `inputOf`, in rank order. */
export function reduced(dtype, op, inputs) {
  if (inputs.length === 1) return inputs[0].slice();
  const reduce = dtype.includes("float") ? reduceFloats : reduceIntegers;
  const valueAt = (_, i) =>
    reduce(
      dtype,
      op,
      inputs.map((input) => input[i]),
    );
  return repeated(ARRAYS[dtype].from({ length: Math.min(PERIOD, inputs[0].length) }, valueAt), inputs[0].length);
}

/** What rank 0 gets from an exclusive scan. */
export function identitiesOf(dtype, op, length) {
  const bits = BigInt(8 * ARRAYS[dtype].BYTES_PER_ELEMENT);
  const [least, most] = dtype.startsWith("u") ? [0n, 2n ** bits - 1n] : [-(2n ** (bits - 1n)), 2n ** (bits - 1n) - 1n];
  const [min, max] = dtype.includes("float") ? [Infinity, -Infinity] : [most, least];
  const value = { sum: 0, prod: 1, min, max, and: -1, or: 0, xor: 0, defined: 7 }[op];
  const stored = dtype.includes("int64") ? BigInt(value) : Number(value);
  return new ARRAYS[dtype](length).fill(AS_BITS[dtype]?.bits(stored) ?? stored);
}

export function inputsOf(dtype, length, size, options) {
  return Array.from({ length: size }, (_, rank) => inputOf(dtype, length, rank, options));
}

/** The sum of the int32 inputs of `size` ranks. */
export const int32Sum = (length, size, seed = 0) => reduced("int32", "sum", inputsOf("int32", length, size, { seed }));

/** The array has elements, and each is `value`. */
export function assertAll(array, value, what = "the result") {
  assert(array.length > 0, `${what} is empty`);
  const i = array.findIndex((each) => each !== value);
  if (i >= 0) assert.fail(`${what}: element ${i} of ${array.length} is ${array[i]}, and should be ${value}`);
}

export function assertSameBits(actual, expected, what = "the result") {
  assert.equal(actual.byteLength, expected.byteLength, `${what}: length`);
  const [a, b] = [bytesOf(actual), bytesOf(expected)];
  if (a.equals(b)) return;
  const i = Math.floor(a.findIndex((byte, at) => byte !== b[at]) / actual.BYTES_PER_ELEMENT);
  assert.fail(`${what}: element ${i} of ${actual.length} is ${actual[i]}, and should be ${expected[i]}`);
}

/** How many poisoned elements lie on each side of a guarded view. */
export const GUARD = 64;

/** Poisons `whole`, and returns a view of `length` elements that starts `skew` past its first guard. */
export function guardedView(whole, length, skew) {
  bytesOf(whole).fill(POISON);
  return whole.subarray(GUARD + skew, GUARD + skew + length);
}

export function assertGuardsIntact(whole, length, skew) {
  const outside = [whole.subarray(0, GUARD + skew), whole.subarray(GUARD + skew + length)];
  assert(
    outside.every((part) => bytesOf(part).every((byte) => byte === POISON)),
    "a guard byte changed",
  );
}

/** Keeps the thread from the event loop until something has come true. */
export function spinUntil(holds) {
  for (const end = performance.now() + 60_000; !holds(); Bun.sleepSync(1))
    assert(performance.now() < end, `never ${holds}`);
}

export function threadNames() {
  const { readdirSync, readFileSync } = process.getBuiltinModule("node:fs");
  return readdirSync("/proc/self/task").flatMap((id) => {
    try {
      return readFileSync(`/proc/self/task/${id}/comm`, "utf8").trim();
    } catch {
      return [];
    }
  });
}

/** Runs `action`, which must throw a BuncclError with this code and message. Returns the error. */
export function assertFails(action, code, message) {
  try {
    action();
  } catch (error) {
    return assertError(error, code, message);
  }
  assert.fail(`Nothing was thrown, and ${code} ${message} should have been`);
}

export async function assertRejects(promise, code, message) {
  return assertError(
    await promise.then(
      () => new Error("Nothing was thrown"),
      (error) => error,
    ),
    code,
    message,
  );
}

function assertError(error, code, message) {
  if (error.name !== "BuncclError") throw error;
  assert.match(error.message, message);
  assert.equal(error.code, code, error.message);
  return error;
}
