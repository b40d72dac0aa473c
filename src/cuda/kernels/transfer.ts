import { KiB } from "../../core/size";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { loadBuiltin } from "./builtin";

const [THREADS, UNROLL, LEG_SLOTS] = [256, 4, 7];
const BLOCK_BYTES = 16 * KiB;

/** As in transfer.cu. */
export interface Leg {
  readonly awaited: number;
  readonly raised: number;
  readonly finished: number;
  readonly least: number;
  readonly value: number;
  readonly to: number;
  readonly from: number;
  readonly bytes: number;
}

/** Launches the legs of one rank's transfers. */
export class TransferKernel {
  /** A leg that is to go with the next launch on its stream. */
  held: { readonly leg: Leg; readonly stream: Stream } | undefined;
  readonly #module: Module;
  readonly #maxBlocks: number;
  readonly #shape = new LaunchShape(THREADS);
  readonly #parameters = new ParameterBlock([1, LEG_SLOTS, LEG_SLOTS]);

  constructor(device: Device, status: number, maxBlocks: number) {
    this.#module = loadBuiltin([device], "transfer.cu", "transfer", [UNROLL])[0]!;
    this.#maxBlocks = maxBlocks;
    this.#shape.startsEarly = true;
    this.#parameters.set(0, status);
  }

  launch(stream: Stream, leg: Leg): void {
    const other = this.held?.stream === stream ? this.held.leg : undefined;
    if (other) this.held = undefined;
    this.#shape.gridX = this.#set(1, other ?? leg) + (other ? this.#set(1 + LEG_SLOTS, leg) : 0);
    this.#module.launch(stream, this.#shape, this.#parameters);
  }

  /** Returns its blocks. */
  #set(slot: number, leg: Leg): number {
    const parameters = this.#parameters;
    parameters.set(slot, leg.awaited);
    parameters.set(slot + 1, leg.raised);
    parameters.set(slot + 2, leg.finished);
    parameters.values[2 * (slot + 3)] = leg.least;
    parameters.values[2 * (slot + 3) + 1] = leg.value;
    parameters.set(slot + 4, leg.to);
    parameters.set(slot + 5, leg.from);
    const blocks = Math.min(this.#maxBlocks, Math.ceil(leg.bytes / BLOCK_BYTES) || 1);
    parameters.values[2 * (slot + 6)] = leg.bytes;
    parameters.values[2 * (slot + 6) + 1] = blocks;
    return blocks;
  }
}
