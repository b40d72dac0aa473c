// The copies and reduces of a schedule that stay within one rank, on the host or on its GPU.
import { libc } from "../../../ffi/libc";
import { stableAddressOf } from "../../../ffi/struct";
import {
  ELEMENT_TYPES,
  type ElementType,
  elementType,
  fromBfloat16,
  type TypedArray,
  toBfloat16,
} from "../../core/element";
import { OPERATORS, operatorId } from "../../core/operator";
import { clip } from "../../core/size";
import { LIMITS, loadBuiltin } from "../../cuda/builtin";
import type { Device } from "../../cuda/device";
import { LaunchShape, type Module, ParameterBlock } from "../../cuda/module";
import type { Stream } from "../../cuda/stream";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import { divideAll } from "../../host/portable";
import { scaleInto } from "../../host/scale";
import { MAX_INPUTS } from "../../plan/schedule/tasks";

const [SUM, AVG] = [operatorId("sum"), operatorId("avg")];

/** One chunk of one step, as `LocalOp` in schedule.cu. With a single input it is a copy. */
export class LocalOp {
  type: ElementType = ELEMENT_TYPES[0]!;
  op = 0;
  count = 0;
  inputs = 0;
  divisor = 1;
  headroom = 0;
  /** The output, and then the inputs. */
  readonly places = new Float64Array(1 + MAX_INPUTS);
  readonly isWide = new Uint8Array(1 + MAX_INPUTS);
  readonly isPartial = new Uint8Array(1 + MAX_INPUTS);

  /** What the terms are multiplied by, unless they are partial results. */
  get scale(): number {
    return this.op === AVG && this.type.kind === "float" ? 2 ** -this.headroom : 1;
  }

  /** The bytes that it copies, if it is a copy. In place there are none. */
  get copiedBytes(): number {
    return this.places[0] === this.places[1] ? 0 : this.count * this.type.bytes * (1 + this.isWide[0]!);
  }
}

const table = new Float64Array(MAX_INPUTS + 1);

export function performOnHost(localOp: LocalOp): void {
  const { type, inputs, places, isWide } = localOp;
  if (inputs === 1) libc.raw.memcpy(places[0]!, places[1]!, localOp.copiedBytes);
  else if (type.kind === "float" && type.bytes === 2 && isWide.lastIndexOf(1, inputs) >= 0) reduceWide(localOp);
  else if (type.bytes > 2 && localOp.scale !== 1) addScaled(localOp);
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

/** The vector kernels take one type, so 16-bit floats are widened on their way in, and narrowed on their way out. */
function reduceWide({ type, op, count, inputs, divisor, scale, places, isWide }: LocalOp): void {
  const blocks = stagingBlocks();
  const address = stableAddressOf(blocks);
  const combine = hostKernels().reducer(elementType("float32"), op === AVG ? SUM : op);
  const isBrain = type.name === "bfloat16";
  const narrow = Array.from({ length: inputs + 1 }, (_, place) =>
    isWide[place] ? undefined : (new type.Array(viewOf(places[place]!, 2 * count)) as Uint16Array),
  );
  for (let done = 0; done < count; done += BLOCK) {
    const length = clip(done, BLOCK, count);
    for (const [place, values] of narrow.entries()) {
      table[place === 0 ? inputs : place - 1] = values ? address + 4 * place * BLOCK : places[place]! + 4 * done;
      for (let i = 0; values && place > 0 && i < length; i++)
        blocks[place * BLOCK + i] = scale * (isBrain ? fromBfloat16(values[done + i]!) : values[done + i]!);
    }
    combine(table, inputs, 1, 4 * length);
    for (let i = 0; narrow[0] && i < length; i++) {
      const result = Math.fround(op === AVG ? blocks[i]! / (divisor * scale) : blocks[i]!);
      narrow[0][done + i] = isBrain ? toBfloat16(result) : result;
    }
  }
}

const [COUNT, INPUTS, WIDE, PARTIAL, DIVISOR, HEADROOM, PLACES] = [0, 1, 2, 3, 4, 5, 6];

/** Enqueues local operations on one device. */
export class GpuLocalOps {
  readonly #device: Device;
  readonly #modules = new Map<number, Module>();
  readonly #shape = new LaunchShape();
  readonly #parameters = new ParameterBlock([PLACES + 1 + MAX_INPUTS]);

  constructor(device: Device) {
    this.#device = device;
    this.#shape.blockX = LIMITS.THREADS;
  }

  /** Loading can wait for the GPU, so it comes before any work that waits for a peer. */
  load(type: ElementType, op: number): Module {
    return this.#modules.getOrInsertComputed(
      type.id * OPERATORS.length + op,
      () => loadBuiltin([this.#device], "schedule.cu", "combine", [type.name, OPERATORS[op]!])[0]!,
    );
  }

  enqueue(localOp: LocalOp, stream: Stream): void {
    const { type, count, inputs, places, isWide, isPartial } = localOp;
    if (inputs === 1) {
      stream.copy(places[0]!, places[1]!, localOp.copiedBytes);
      return;
    }
    const parameters = this.#parameters;
    let wide = 0;
    let partial = 0;
    for (let place = 0; place <= MAX_INPUTS; place++) {
      parameters.set(PLACES + place, place <= inputs ? places[place]! : 0);
      if (place > inputs) continue;
      wide += isWide[place]! * 2 ** place;
      partial += isPartial[place]! * 2 ** place;
    }
    parameters.set(COUNT, count);
    parameters.set(INPUTS, inputs);
    parameters.set(WIDE, wide);
    parameters.set(PARTIAL, partial);
    parameters.set(DIVISOR, localOp.divisor);
    parameters.set(HEADROOM, localOp.headroom);
    this.#shape.gridX = Math.min(LIMITS.MAX_BLOCKS, Math.ceil((count * type.bytes) / (16 * LIMITS.THREADS)));
    this.load(type, localOp.op).launch(stream, this.#shape, parameters);
  }
}
