// Holds a run against what the program means, which is worked out from its goal and not from its schedule.
import { stableAddressOf } from "../../../ffi/struct";
import { bytesOf, type ElementType, type TypedArray } from "../../core/element";
import { BuncclError, showRanks } from "../../core/error";
import { type OpName, operatorId } from "../../core/operator";
import { newArray } from "../../core/size";
import { DeviceArray } from "../../cuda/internal";
import { hostKernels } from "../../host/kernels";
import type { Expression, Value } from "../../plan/schedule/symbolic";
import { expectedMemory } from "../../plan/schedule/verify";
import type { ProgramRunner } from "./runner";
import { ProgramTrial } from "./trial";

/** Data repeats after a prime number of elements. So does every result, which makes the reference quick at any size. */
const PERIOD = 1021;
/** The host handles this many elements of a buffer at a time. */
const PART = 4096 * PERIOD;

/** Gives one period of a symbolic value, from its start on, for data that differs by rank and buffer. */
function referenceFor(type: ElementType, multiplies: boolean): (value: Value) => TypedArray {
  const { name, kind, bytes, bits } = type;
  /** Two periods of each, so that one can be read from any start. */
  const known = new Map<Expression, TypedArray>();

  /** Integers take any bits. Floats are small whole numbers above 0, whose sums and products do not depend on the order. */
  function initial(rank: number, buffer: string): TypedArray {
    const period = newArray(name, PERIOD);
    const raw = bytesOf(period);
    let state = Bun.hash.crc32(`${rank} ${buffer}`) | 1;
    for (let i = 0; i < raw.length; i++) {
      state = Math.imul(state ^ (state >>> 15), 0x2c1b3c6d) + 0x297a2d39;
      raw[i] = (state >>> 24) | Number(multiplies && kind !== "float" && i % bytes === 0);
    }
    for (let i = 0; kind === "float" && i < PERIOD; i++) {
      const value = 1 + (multiplies ? Number(raw[i * bytes]! < 32) : raw[i * bytes]! % 16);
      period[i] = bits?.from(value) ?? value;
    }
    return period;
  }

  function combined(op: OpName, operands: readonly Value[]): TypedArray {
    const arrays = [...operands.map(periodOf), newArray(name, PERIOD)];
    const reduce = hostKernels().reducer(type, operatorId(op));
    reduce(Float64Array.from(arrays, stableAddressOf), operands.length, 1, PERIOD * bytes);
    return arrays.at(-1)!;
  }

  function periodOf({ of, at }: Value): TypedArray {
    const twice = known.getOrInsertComputed(of, () => {
      const array = newArray(name, 2 * PERIOD);
      bytesOf(array).fill(bytesOf("op" in of ? combined(of.op as OpName, of.operands) : initial(of.rank, of.buffer)));
      return array;
    });
    return twice.subarray(at % PERIOD, (at % PERIOD) + PERIOD);
  }

  return periodOf;
}

export function validateProgram(runner: ProgramRunner): number {
  using trial = new ProgramTrial(runner, () => "validate()");
  const { rank, graph } = runner.rankSchedule;
  const { buffers } = graph.schedule;
  const { type, moves } = runner.buffers;
  const multiplies = moves.some(({ op }) => op === "prod");
  const periodOf = referenceFor(type, multiplies);
  // A float that is reduced again after a fence is no longer small and whole, so the order of its sum shows.
  const reductions = new Set(moves.filter(({ from }) => from.length > 1).map(({ epoch }) => epoch)).size;
  const exactBits = { float8e5m2: 2, float8e4m3: 3, float16: 10, bfloat16: 7, float32: 18, float64: 47 };
  const roundoff = 2 ** -exactBits[type.name as "float32"];
  const slack = type.kind === "float" && reductions > 1 ? reductions * roundoff : 0;

  for (const [i, array] of trial.arrays.entries()) {
    for (let start = 0; start < array.length; start += PART) {
      const part = array.subarray(start, start + PART);
      const host = part instanceof DeviceArray ? newArray(type.name, part.length) : part;
      bytesOf(host).fill(bytesOf(periodOf({ of: { rank, buffer: buffers[i]!.name }, at: 0 })));
      if (part instanceof DeviceArray) part.write(host as never);
    }
  }
  trial.run();

  const expected = expectedMemory(graph.schedule);
  let wrong = 0;
  for (const [i, array] of trial.arrays.entries()) {
    let offset = 0;
    for (const run of expected.read({ rank, buffer: buffers[i]!.name, offset }, array.length)) {
      for (let start = 0; start < run.length; start += PART) {
        const part = array.subarray(offset + start, offset + Math.min(run.length, start + PART));
        wrong += countWrong(part instanceof DeviceArray ? part.read() : part, periodOf(run), type, slack);
      }
      offset += run.length;
    }
  }
  const all = trial.allGatherResults(() => wrong);
  const ranks = [...all.keys()].filter((each) => all[each]! > 0);
  if (ranks.length === 0) return all.length * buffers.reduce((sum, { length }) => sum + length, 0);
  throw new BuncclError(
    "mismatch",
    `The program left ${all.reduce((a, b) => a + b)} wrong elements on ${showRanks(ranks)}. Its schedule was proved right, ` +
      "so suspect a link or a transport: try another for each level in turn.",
    { ranks },
  );
}

function countWrong(actual: TypedArray, period: TypedArray, { bits }: ElementType, slack: number): number {
  const numberOf = (stored: number | bigint): number => bits?.toNumber(Number(stored)) ?? Number(stored);
  let wrong = 0;
  for (let start = 0; start < actual.length; start += PERIOD) {
    const part = actual.subarray(start, start + PERIOD);
    if (bytesOf(part).equals(bytesOf(period.subarray(0, part.length)))) continue;
    for (let i = 0; i < part.length; i++) {
      const [got, wanted] = [part[i]!, period[i]!];
      if (got !== wanted && !(Math.abs(numberOf(got) - numberOf(wanted)) < slack * numberOf(wanted))) wrong++;
    }
  }
  return wrong;
}
