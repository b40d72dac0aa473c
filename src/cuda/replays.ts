// One thread launches a kernel for each rank, so small collectives take as long as those launches. A graph of one
// kernel launches in under half the time, and programs repeat their calls.
import type { Device } from "./device";
import { Graph } from "./graph";

const SLOTS = 256;
/** Making the graphs costs about what this many calls save. */
const DUE = 32;

interface Slot {
  readonly key: Float64Array;
  /** It rises when its call comes, and falls when another does, so that two calls in one slot do not keep rebuilding. */
  credit: number;
  graphs: readonly Graph[] | undefined;
}

/** Keeps a graph for each device, for the launches that come again and again with the same arguments. */
export class Replays implements Disposable {
  /** All that the launches depend on, as whole numbers. The caller fills it in before `find`. */
  readonly key: Float64Array;
  readonly #words: Int32Array;
  readonly #devices: readonly Device[];
  readonly #launch: () => void;
  readonly #slots: (Slot | undefined)[] = Array(SLOTS).fill(undefined);

  /** `launch` enqueues the work that `key` stands for, on the devices' own streams. */
  constructor(devices: readonly Device[], keyLength: number, launch: () => void) {
    this.key = new Float64Array(keyLength);
    this.#words = new Int32Array(this.key.buffer);
    this.#devices = devices;
    this.#launch = launch;
  }

  /** Making graphs may wait for the GPU, so call it before any of the launches. */
  find(): readonly Graph[] | undefined {
    const { key } = this;
    let hash = 0;
    for (let i = 0; i < this.#words.length; i++) hash = Math.imul(hash ^ (hash >>> 15) ^ this.#words[i]!, 0x9e3779b1);
    this.#slots[hash >>> 24] ??= { key: new Float64Array(key.length), credit: 0, graphs: undefined };
    const slot = this.#slots[hash >>> 24]!;

    let isSame = true;
    for (let i = 0; i < key.length; i++) isSame &&= slot.key[i] === key[i];
    if (isSame && slot.credit < DUE) slot.credit++;
    else if (isSame) slot.graphs ??= this.#capture();
    else if (--slot.credit <= 0) this.#reassign(slot);
    return isSame ? slot.graphs : undefined;
  }

  [Symbol.dispose](): void {
    for (const slot of this.#slots) if (slot) this.#reassign(slot);
  }

  #capture(): Graph[] | undefined {
    if (this.#devices.some(({ unstartedCalls }) => unstartedCalls > 0)) return undefined;
    return Graph.capture(this.#devices, this.#launch);
  }

  #reassign(slot: Slot): void {
    if (slot.graphs) for (const graph of slot.graphs) graph.close();
    slot.key.set(this.key);
    slot.credit = 1;
    slot.graphs = undefined;
  }
}
