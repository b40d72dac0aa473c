// The host kernels in plain TypeScript, for CPUs that the assembler does not cover.
import { ptr } from "bun:ffi";
import { libc } from "../../ffi/libc";
import type { ElementType, TypedArray } from "../core/element";
import { headroomBits, isDefined, OPERATORS, type OpName, OVERFLOW_SCALE, reductionKey } from "../core/operator";
import { KiB } from "../core/size";
import type { Combiner } from "./defined";
import type { Converter, HostKernels, Reducer } from "./kernels";
import { wakeAll, yieldCpu } from "./wait";

/** A view of foreign memory costs an allocation, so data is copied through fixed blocks that stay in cache. */
const BLOCK_BYTES = 8 * KiB;

/** Lets one loop serve numbers and BigInts, whose operators are the same. */
type Values = Record<number, number>;

const defined = (): typeof import("./defined") => require("./defined");

export function portableKernels(): HostKernels {
  const { memcpy } = libc.raw;
  const reducers = new Map<number, Reducer>();
  return {
    name: "portable",
    reducer(type, op) {
      const key = reductionKey(type, op);
      if (!reducers.has(key)) reducers.set(key, makeReducer(type, op));
      return reducers.get(key)!;
    },
    converter: makeConverter,
    copy: memcpy,
    stream: memcpy,
    relay(to, through, from, bytes) {
      memcpy(to, through, bytes);
      memcpy(through, from, bytes);
    },
    fetch() {},
    claim() {},
    // An atomic store only releases, and an atomic load only acquires. These two do both, so they order each other fully.
    publish: Atomics.exchange,
    poll(words, index, value, spins) {
      for (let i = 0; i <= spins; i++) if (Atomics.load(words, index) === value) return 1;
      return 0;
    },
    yieldFor: yieldCpu,
    load: (words, index) => Atomics.or(words, index, 0),
    wake: wakeAll,
    addressOf: ptr,
  };
}

export function makeReducer(type: ElementType, id: number): Reducer {
  const op = OPERATORS[id];
  const { memcpy } = libc.raw;
  const block = new type.Array(new ArrayBuffer(BLOCK_BYTES));
  const values = block as unknown as Values;
  // Storing to the accumulator is what wraps an integer, or rounds a float.
  const sums = new type.accumulator.Array(new ArrayBuffer(block.length * type.accumulator.bytes)) as Values;
  const widened = type.bits ? (new Float32Array(block.length) as Values) : values;
  const combine = isDefined(id) ? defined().definedCombiner(type, id) : combinerFor(type, op!);
  const load = (address: number, count: number): void => {
    memcpy(block, address, count * type.bytes);
    if (type.bits) for (let i = 0; i < count; i++) widened[i] = type.bits.toNumber(values[i]!);
  };
  const redo = op === "avg" && type.kind === "float" ? redoerFor(type, sums, widened, load) : undefined;

  return (table, inputs, outputs, bytes) => {
    for (let done = 0; done < bytes; done += BLOCK_BYTES) {
      const blockBytes = Math.min(BLOCK_BYTES, bytes - done);
      const count = blockBytes / type.bytes;
      for (let entry = 0; entry < inputs; entry++) {
        load(table[entry]! + done, count);
        if (entry === 0) for (let i = 0; i < count; i++) sums[i] = widened[i]!;
        else combine(sums, widened, count);
      }
      if (op === "avg") divide(sums, count, type.kind !== "float" && type.bytes === 8 ? BigInt(inputs) : inputs);
      redo?.(table, inputs, done, count);
      if (type.bits) for (let i = 0; i < count; i++) values[i] = type.bits.from(sums[i]!);
      else for (let i = 0; i < count; i++) values[i] = Number.isNaN(sums[i]) ? Number.NaN : sums[i]!;
      for (let entry = inputs; entry < inputs + outputs; entry++) {
        memcpy(table[entry]! + done, block, blockBytes);
      }
    }
  };
}

function makeConverter(type: ElementType, terms: number): Converter {
  const { memcpy } = libc.raw;
  const { accumulator, bits } = type;
  const length = BLOCK_BYTES / accumulator.bytes;
  const [elements, sums] = [type, accumulator].map(
    (each) => new each.Array(new ArrayBuffer(length * each.bytes)),
  ) as TypedArray[];
  const [values, wide] = [elements, sums] as unknown as [Values, Values];
  const scale = type.kind === "float" ? 2 ** -headroomBits(terms) : 1;
  const inBlocks =
    (convert: (count: number, to: number, from: number) => void, toBytes: number, fromBytes: number) =>
    (to: number, _terms: number, from: number, bytes: number): void => {
      for (let done = 0; done < bytes / type.bytes; done += length)
        convert(Math.min(length, bytes / type.bytes - done), to + done * toBytes, from + done * fromBytes);
    };
  const prepare = (count: number, to: number, from: number): void => {
    memcpy(elements!, from, count * type.bytes);
    for (let i = 0; i < count; i++)
      wide[i] = type.kind === "float" ? scale * (bits?.toNumber(values[i]!) ?? values[i]!) : values[i]!;
    memcpy(to, sums!, count * accumulator.bytes);
  };
  const finish = (count: number, to: number, from: number): void => {
    memcpy(sums!, from, count * accumulator.bytes);
    divideAll(sums!, terms * scale);
    for (let i = 0; i < count; i++)
      values[i] = bits ? bits.from(wide[i]!) : Number.isNaN(wide[i]) ? Number.NaN : wide[i]!;
    memcpy(to, elements!, count * type.bytes);
  };
  return {
    prepare: inBlocks(prepare, accumulator.bytes, type.bytes),
    finish: inBlocks(finish, type.bytes, accumulator.bytes),
    terms,
    factor: Float64Array.of(scale),
  };
}

/** Works out again, from scaled terms, the averages of a block that are not finite. `load` fills `terms`. */
function redoerFor(
  { bytes }: ElementType,
  averages: Values,
  terms: Values,
  load: (address: number, count: number) => void,
): (table: Float64Array, inputs: number, offset: number, count: number) => void {
  const sums = bytes === 8 ? new Float64Array(BLOCK_BYTES / 8) : new Float32Array(BLOCK_BYTES / bytes);
  const round = bytes === 8 ? Number : Math.fround;
  return (table, inputs, offset, count) => {
    let first = 0;
    while (first < count && Number.isFinite(averages[first])) first++;
    if (first === count) return;
    sums.fill(0);
    for (let entry = 0; entry < inputs; entry++) {
      load(table[entry]! + offset, count);
      for (let i = first; i < count; i++) sums[i]! += round(terms[i]! * OVERFLOW_SCALE);
    }
    for (let i = first; i < count; i++)
      if (!Number.isFinite(averages[i])) averages[i] = sums[i]! / (inputs * OVERFLOW_SCALE);
  };
}

/** Turns sums into averages. Storing an integer's quotient truncates it. */
export function divideAll(sums: TypedArray, divisor: number): void {
  if (divisor !== 1) divide(sums as Values, sums.length, typeof sums[0] === "bigint" ? BigInt(divisor) : divisor);
}

function divide(x: Values, count: number, divisor: number | bigint): void {
  for (let i = 0; i < count; i++) x[i] = x[i]! / (divisor as number);
}

function combinerFor(type: ElementType, op: OpName): Combiner {
  const isFloat = type.kind === "float";
  switch (op) {
    case "sum":
    case "avg":
      return (x, y, count) => {
        for (let i = 0; i < count; i++) x[i] = x[i]! + y[i]!;
      };
    case "prod":
      // The product of two 32-bit integers does not fit a number.
      return (x, y, count) => {
        if (!isFloat && type.bytes === 4) for (let i = 0; i < count; i++) x[i] = Math.imul(x[i]!, y[i]!);
        else for (let i = 0; i < count; i++) x[i] = x[i]! * y[i]!;
      };
    case "min":
      return (x, y, count) => {
        if (isFloat) for (let i = 0; i < count; i++) x[i] = Math.min(x[i]!, y[i]!);
        else for (let i = 0; i < count; i++) if (y[i]! < x[i]!) x[i] = y[i]!;
      };
    case "max":
      return (x, y, count) => {
        if (isFloat) for (let i = 0; i < count; i++) x[i] = Math.max(x[i]!, y[i]!);
        else for (let i = 0; i < count; i++) if (y[i]! > x[i]!) x[i] = y[i]!;
      };
    case "and":
      return (x, y, count) => {
        for (let i = 0; i < count; i++) x[i] = x[i]! & y[i]!;
      };
    case "or":
      return (x, y, count) => {
        for (let i = 0; i < count; i++) x[i] = x[i]! | y[i]!;
      };
    case "xor":
      return (x, y, count) => {
        for (let i = 0; i < count; i++) x[i] = x[i]! ^ y[i]!;
      };
  }
}
