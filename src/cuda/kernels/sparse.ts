import type { Buffers, Sized } from "../../core/bind";
import { headroomBits } from "../../core/operator";
import { DeviceArray } from "../array";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { LIMITS, loadBuiltin } from "./builtin";

// The layouts of `Entry`, `Search`, `Stage` and `Sparse` in sparse.cu.
const ENTRY_BYTES = 8;
const DIGIT_BITS = 11;
const SEARCH_BYTES = 4 * 2 ** DIGIT_BITS + 32;
const [ACCUMULATE, COUNT, PICK, ADD, DIVIDE] = [0, 1, 2, 3, 4];
const [STAGE, GRADIENT, VELOCITY, RESIDUAL, SEARCH, ENTRIES] = [0, 1, 2, 3, 4, 5];
const [LENGTH, WANTED, POSITION_BITS, KNOWN_BITS, FACTOR, SLOTS] = [6, 7, 8, 9, 10, 11];

type Gradient = Buffers & { readonly stream: Stream };
type Records = { readonly array: Sized; readonly address: number };

/** A sparse all-reduce's `Compressor`. Nothing in a call waits for the GPU, so it can be part of a graph. */
export class GpuCompressor {
  readonly length: number;
  /** The state, and then the records, of which the last are the largest. Calls under way may use any. */
  readonly arrays: DeviceArray[];
  readonly #device: Device;
  readonly #kernel: Module;
  readonly #parameters = new ParameterBlock([SLOTS]);
  readonly #factor = new Float32Array(this.#parameters.values.buffer, 8 * FACTOR, 1);
  readonly #shape = new LaunchShape(LIMITS.THREADS);
  readonly #positionBits: number;
  readonly #mostBlocks: number;

  constructor(device: Device, length: number) {
    const parameters = this.#parameters;
    this.length = length;
    this.#device = device;
    this.#kernel = loadBuiltin([device], "sparse.cu", "sparse", [DIGIT_BITS])[0]!;
    this.#positionBits = 32 - Math.clz32(Math.max(0, length - 1));
    this.#mostBlocks = 2 * device.multiprocessors;
    const state = device.alloc("uint8", SEARCH_BYTES + 8 * length);
    this.arrays = [state];
    parameters.set(SEARCH, state.address);
    parameters.set(VELOCITY, state.address + SEARCH_BYTES);
    parameters.set(RESIDUAL, state.address + SEARCH_BYTES + 4 * length);
    parameters.set(LENGTH, length);
    parameters.set(POSITION_BITS, this.#positionBits);
  }

  reserve(entries: number): Records {
    const room = this.arrays.length > 1 ? this.arrays.at(-1)!.length : -1;
    if (room < entries * ENTRY_BYTES)
      this.arrays.push(DeviceArray.scratch(this.#device, Math.max(2 * room, entries * ENTRY_BYTES)));
    const array = this.arrays.at(-1)!;
    return { array, address: array.address };
  }

  pick(gradient: Gradient, momentum: number, records: Records, first: number, count: number): void {
    const { input, inputAddress, stream } = gradient;
    const parameters = this.#parameters;
    for (const array of [input, this.arrays[0], records.array]) (array as DeviceArray).order.startOn(stream);
    parameters.set(GRADIENT, inputAddress);
    parameters.set(ENTRIES, records.address + first * ENTRY_BYTES);
    parameters.set(WANTED, count);
    this.#factor[0] = momentum;
    const digits = Math.ceil((31 + this.#positionBits) / DIGIT_BITS);
    for (let digit = 0; digit < digits; digit++) {
      parameters.set(KNOWN_BITS, digit * DIGIT_BITS);
      this.#launch(digit === 0 ? ACCUMULATE : COUNT, this.length, stream);
    }
    this.#launch(PICK, this.length, stream);
  }

  add({ stream }: Gradient, { address }: Records, ranks: number, count: number, averages: boolean): void {
    const scale = averages ? 2 ** -headroomBits(ranks) : 1;
    this.#factor[0] = scale;
    for (let rank = 0; rank < ranks; rank++) {
      this.#parameters.set(ENTRIES, address + rank * count * ENTRY_BYTES);
      this.#launch(ADD, count, stream);
    }
    this.#factor[0] = ranks * scale;
    if (averages && ranks * scale !== 1) this.#launch(DIVIDE, this.length, stream);
  }

  close(): void {
    for (const array of this.arrays) array.close();
  }

  #launch(stage: number, elements: number, stream: Stream): void {
    this.#parameters.set(STAGE, stage);
    this.#shape.gridX = Math.min(this.#mostBlocks, Math.ceil(elements / (4 * LIMITS.THREADS)));
    this.#kernel.launch(stream, this.#shape, this.#parameters);
  }
}
