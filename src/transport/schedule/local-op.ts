// The copies and reduces of a schedule that stay within one rank, on the host.
import { libc } from "../../../ffi/libc";
import { stableAddressOf } from "../../../ffi/struct";
import type { TypedArray } from "../../core/element";
import { operatorId } from "../../core/operator";
import { clip, MAX_INPUTS } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { divideAll } from "../../host/portable";
import { scaleInto } from "../../host/scale";
import type { LocalOp } from "../../plan/schedule/local-op";

const [SUM, AVG] = [operatorId("sum"), operatorId("avg")];

const table = new Float64Array(MAX_INPUTS + 1);

export function performOnHost(localOp: LocalOp): void {
  const { type, inputs, places, isWide } = localOp;
  if (inputs === 1) libc.raw.memcpy(places[0]!, places[1]!, localOp.copiedBytes);
  else if (type.accumulator !== type && isWide.lastIndexOf(1, inputs) >= 0) reduceWide(localOp);
  else if (type.accumulator === type && localOp.scale !== 1) addScaled(localOp);
  else reduce(localOp);
}

/** The vector kernels divide an average by the number of their own inputs. */
function reduce({ type, op, count, inputs, divisor, places }: LocalOp): void {
  const dividesLater = op === AVG && divisor !== inputs;
  for (let i = 0; i < inputs; i++) table[i] = places[1 + i]!;
  table[inputs] = places[0]!;
  hostKernels().reducer(type, dividesLater ? SUM : op)(table, inputs, 1, count * type.bytes);
  if (dividesLater && divisor > 1)
    divideAll(new type.Array(viewOf(places[0]!, count * type.bytes)) as TypedArray, divisor);
}

/** Elements at a time, so that they stay in cache. */
const BLOCK = 1024;
/** A block of float32 for each place. */
let staging: Float32Array | undefined;

function stagingBlocks(): Float32Array {
  staging ??= new Float32Array((MAX_INPUTS + 1) * BLOCK);
  return staging;
}

/** One stage of an average of float32 or float64. */
function addScaled({ type, count, inputs, divisor, scale, places, isPartial }: LocalOp): void {
  const [address, bytes] = [stableAddressOf(stagingBlocks()), count * type.bytes];
  const add = hostKernels().reducer(type, SUM);
  for (let done = 0; done < bytes; done += 4 * BLOCK) {
    const length = clip(done, 4 * BLOCK, bytes);
    for (let place = 1; place <= inputs; place++) {
      const source = places[place]! + done;
      table[place - 1] = isPartial[place] ? source : address + 4 * place * BLOCK;
      if (!isPartial[place]) scaleInto(type, table[place - 1]!, source, length, scale);
    }
    table[inputs] = places[0]! + done;
    add(table, inputs, 1, length);
  }
  if (!isPartial[0]) divideAll(new type.Array(viewOf(places[0]!, bytes)) as TypedArray, divisor * scale);
}

/** The vector kernels take one type, so narrow floats are widened on their way in, and narrowed on their way out. */
function reduceWide({ type, op, count, inputs, divisor, scale, places, isWide }: LocalOp): void {
  const blocks = stagingBlocks();
  const address = stableAddressOf(blocks);
  const combine = hostKernels().reducer(type.accumulator, op === AVG ? SUM : op);
  const narrow = Array.from({ length: inputs + 1 }, (_, place) =>
    isWide[place] ? undefined : (new type.Array(viewOf(places[place]!, count * type.bytes)) as Uint16Array),
  );
  for (let done = 0; done < count; done += BLOCK) {
    const length = clip(done, BLOCK, count);
    for (const [place, values] of narrow.entries()) {
      table[place === 0 ? inputs : place - 1] = values ? address + 4 * place * BLOCK : places[place]! + 4 * done;
      for (let i = 0; values && place > 0 && i < length; i++)
        blocks[place * BLOCK + i] = scale * (type.bits?.toNumber(values[done + i]!) ?? values[done + i]!);
    }
    combine(table, inputs, 1, 4 * length);
    for (let i = 0; narrow[0] && i < length; i++) {
      const result = Math.fround(op === AVG ? blocks[i]! / (divisor * scale) : blocks[i]!);
      narrow[0][done + i] = type.bits?.from(result) ?? result;
    }
  }
}
