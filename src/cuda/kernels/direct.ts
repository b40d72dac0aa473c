import { type Call, GATHERS, REDUCES, SCATTERS } from "../../core/call";
import { OPERATORS, reductionKey } from "../../core/operator";
import type { DeviceArray } from "../array";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { LIMITS, loadBuiltin } from "./builtin";
import { type Deadline, setDeadline, zeroed } from "./peers";

const { THREADS, MAX_RANKS, MAX_BLOCKS } = LIMITS;
const VECTOR_BYTES = 16;

// The layouts of `Signals`, `Meeting` and `Task` in direct.cu. Tables of addresses follow the fixed slots.
export const ABORTED_OFFSET = 4 * (MAX_BLOCKS * MAX_RANKS + MAX_BLOCKS);
const SIGNAL_BYTES = ABORTED_OFFSET + 4;
const [RANK, WAITS, DEADLINE, SIGNALS] = [0, 1, 2, 5];
const [WORKER, WORKERS, HEAD, TAIL, COUNT, TABLES] = [0, 1, 2, 3, 4, 5];

export const newSignals = (device: Device): DeviceArray => zeroed(device, SIGNAL_BYTES);

/** Launches our own kernels, which reach their peers' buffers in place. Set a rank's work, and then launch it. */
export class PeerKernels {
  /** Every rank's buffers, at their addresses in this process. The caller fills them in before it launches. */
  readonly inputs: Float64Array;
  readonly outputs: Float64Array;
  readonly #devices: readonly Device[];
  readonly #size: number;
  readonly #maxBlocks: number;
  readonly #parameters: ParameterBlock;
  /** The slot at which the tasks start. */
  readonly #work: number;
  readonly #shape = new LaunchShape(THREADS);
  readonly #modules = new Map<number, readonly Module[]>();
  /** The addresses of the task being built. */
  readonly #from: Float64Array;
  readonly #to: Float64Array;

  /** `devices` are those that this process drives, and `signals` every rank's. All ranks give the same `maxBlocks`. */
  constructor(devices: readonly Device[], signals: readonly number[], maxBlocks: number) {
    const size = signals.length;
    this.inputs = new Float64Array(size);
    this.outputs = new Float64Array(size);
    this.#from = new Float64Array(size);
    this.#to = new Float64Array(size);
    this.#devices = devices;
    this.#size = size;
    this.#maxBlocks = Math.min(MAX_BLOCKS, maxBlocks);
    this.#work = SIGNALS + size;
    this.#parameters = new ParameterBlock([this.#work, size * (TABLES + 2)]);
    for (const [rank, address] of signals.entries()) this.#parameters.set(SIGNALS + rank, address);
  }

  /**
   * The kernel for `setShare` and `setReduction`, for each device. Loading can wait for the GPU, so it comes before any
   * rank's launch.
   */
  modulesFor(call: Call): readonly Module[] {
    if (this.#copies(call)) return this.#copiers(call, this.#size);
    const { type, op } = call;
    const key = reductionKey(type, op);
    return this.#modules.get(key) ?? this.#load(key, [type.name, OPERATORS[op]!, this.#size, this.#size]);
  }

  /** The same for `setPulls` and `setCopy`. */
  pullersFor(call: Call): readonly Module[] {
    return this.#copiers(call, 1);
  }

  /**
   * Enqueues the work that has been set. `bytes` sizes the grid, and is the same on all ranks. With a deadline, the kernel
   * meets its peers before and after its work. Otherwise the stream has to.
   */
  launch(module: Module, bytes: number, rank: number, stream: Stream, deadline: Deadline | undefined): void {
    this.#parameters.set(RANK, rank);
    this.#parameters.set(WAITS, deadline ? 1 : 0);
    if (deadline) setDeadline(this.#parameters, DEADLINE, deadline);
    this.#shape.gridX = Math.min(deadline ? this.#maxBlocks : MAX_BLOCKS, Math.ceil(bytes / (THREADS * VECTOR_BYTES)));
    module.launch(stream, this.#shape, this.#parameters);
  }

  /**
   * Ranks share a whole message, and write to all outputs. Of blocks, each pushes the one that it sends, or pulls the
   * one that it receives. Returns the most bytes that any rank has to do.
   */
  setShare(call: Call, rank: number): number {
    const size = this.#size;
    const [scatters, gathers, copies] = [call.has(SCATTERS), call.has(GATHERS), this.#copies(call)];
    const sender = gathers ? rank : call.root;
    for (let r = 0; r < size; r++) {
      const from = copies ? sender : r;
      const source = this.inputs[from]! + call.inputOffset(from, rank);
      const target = this.outputs[r]! + call.outputOffset(rank, r);
      this.#from[r] = source;
      this.#to[r] = (scatters ? r !== rank : !call.receives(r)) || (copies && target === source) ? 0 : target;
    }
    if (scatters || gathers) {
      this.#setTask(this.#work, size, call, call.bytesBetween(sender, scatters ? rank : call.root), 0, 1);
      return call.bytes;
    }
    // A broadcast's root already sends the message once. Its own share would go out again to every peer.
    const idle = copies && size > 2 ? call.root : size;
    const workers = idle < size ? size - 1 : size;
    this.#setTask(this.#work, size, call, call.bytes, rank === idle ? workers : rank > idle ? rank - 1 : rank, workers);
    return call.bytes / workers;
  }

  /** This rank combines a range of all inputs into the same range of its own output. */
  setReduction(call: Call, rank: number, offset: number, bytes: number): void {
    for (let r = 0; r < this.#size; r++) {
      this.#from[r] = this.inputs[r]! + offset;
      this.#to[r] = r === rank ? this.outputs[r]! + offset : 0;
    }
    this.#setTask(this.#work, this.#size, call, bytes, 0, 1);
  }

  /** This rank copies what each other has for it. Returns the most bytes that any pair has to do. */
  setPulls(call: Call, rank: number): number {
    for (let from = 0; from < this.#size; from++) {
      const source = this.inputs[from]! + call.inputOffset(from, rank);
      const target = this.outputs[rank]! + call.outputOffset(from, rank);
      this.setCopy(call, rank, from, target, source, call.bytesBetween(from, rank));
    }
    return call.bytes;
  }

  /** Sets what `rank` copies from one peer. Each starts with a different one, so that they do not all ask one GPU at once. */
  setCopy(call: Call, rank: number, peer: number, to: number, from: number, bytes: number): void {
    this.#from[0] = from;
    this.#to[0] = to;
    const position = (peer - rank + this.#size) % this.#size;
    this.#setTask(this.#work + position * (TABLES + 2), 1, call, to === from ? 0 : bytes, 0, 1);
  }

  #copies(call: Call): boolean {
    return !call.has(REDUCES) || this.#size === 1;
  }

  #copiers({ type }: Call, width: number): readonly Module[] {
    const key = -(type.bytes + 16 * width);
    return this.#modules.get(key) ?? this.#load(key, [`uint${8 * type.bytes}`, "sum", 1, width]);
  }

  #load(key: number, args: readonly (string | number)[]): readonly Module[] {
    return this.#modules.getOrInsert(key, loadBuiltin(this.#devices, "direct.cu", "direct", [...args, this.#size]));
  }

  #setTask(at: number, width: number, { type }: Call, bytes: number, worker: number, workers: number): void {
    const parameters = this.#parameters;
    const skew = this.#from[0]! % VECTOR_BYTES;
    let alike = true;
    for (let r = 0; r < width; r++) {
      const to = this.#to[r]!;
      alike &&= this.#from[r]! % VECTOR_BYTES === skew && (to === 0 || to % VECTOR_BYTES === skew);
      parameters.set(at + TABLES + r, this.#from[r]!);
      parameters.set(at + TABLES + width + r, to);
    }
    // Vectors need every buffer to reach a 16-byte boundary at the same element.
    const count = bytes / type.bytes;
    const head = alike ? Math.min(count, ((VECTOR_BYTES - skew) % VECTOR_BYTES) / type.bytes) : count;
    parameters.set(at + WORKER, worker);
    parameters.set(at + WORKERS, workers);
    parameters.set(at + HEAD, head);
    parameters.set(at + TAIL, count - ((count - head) % (VECTOR_BYTES / type.bytes)));
    parameters.set(at + COUNT, count);
  }
}
