import { type Call, GATHERS, REDUCES, SCATTERS } from "../../core/call";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { loadBuiltin } from "./builtin";

const THREADS = 256;
// The layout of `Trial` in trial.cu, and the arguments after it.
const [DATA, LENGTH, WRONG] = [8, 9, 10];

/** Fills one rank's input with data that changes in every round, and checks its output against what all were given. */
export class TrialKernel {
  readonly #module: Module;
  readonly #rank: number;
  readonly #stream: Stream;
  readonly #maxBlocks: number;
  readonly #shape = new LaunchShape(THREADS);
  readonly #parameters = new ParameterBlock([DATA, 1, 1, 1]);

  constructor(device: Device, rank: number, stream: Stream) {
    this.#module = loadBuiltin([device], "trial.cu", "trial", [THREADS])[0]!;
    this.#rank = rank;
    this.#stream = stream;
    this.#maxBlocks = device.multiprocessors;
  }

  fill(call: Call, round: number, input: number): void {
    if (call.sends(this.#rank)) this.#launch(call, round, input, call.has(SCATTERS), 0);
  }

  /** The word at `wrong` is set if any element is. */
  check(call: Call, round: number, output: number, wrong: number): void {
    if (call.receives(this.#rank)) this.#launch(call, round, output, call.has(GATHERS), wrong);
  }

  #launch(call: Call, round: number, data: number, hasBlocks: boolean, wrong: number): void {
    const parameters = this.#parameters;
    const length = call.count * (hasBlocks ? call.size : 1);
    const traits = [REDUCES, SCATTERS, GATHERS].map((trait) => Number(call.has(trait)));
    for (const [slot, value] of [round, this.#rank, call.size, call.count, call.root, ...traits].entries())
      parameters.set(slot, value);
    parameters.set(DATA, data);
    parameters.set(LENGTH, length);
    parameters.set(WRONG, wrong);
    this.#shape.gridX = Math.min(this.#maxBlocks, Math.ceil(length / THREADS));
    this.#module.launch(this.#stream, this.#shape, parameters);
  }
}
