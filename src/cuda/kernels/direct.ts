import { store64 } from "../../../ffi/struct";
import { type BlockCollective, type Call, GATHERS, REDUCES, SCATTERS, TO_ROOT } from "../../core/call";
import { reductionKey } from "../../core/operator";
import type { DeviceArray } from "../array";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { type Args, LIMITS, loadBuiltin, reductionArgs } from "./builtin";
import { DEADLINE_SLOTS, type Deadline, setDeadline, zeroed } from "./peers";

const { THREADS, MAX_RANKS, MAX_BLOCKS } = LIMITS;
const VECTOR_BYTES = 16;
/** A vector for each of a block's threads. */
const ROW_BYTES = THREADS * VECTOR_BYTES;

// The layouts of `Signals`, `Meeting` and `Task` in direct.cu. Tables of addresses follow the fixed slots.
export const ABORTED_OFFSET = 4 * (MAX_BLOCKS * MAX_RANKS + MAX_BLOCKS);
const TAKEN_OFFSET = ABORTED_OFFSET + 4;
export const SIGNAL_BYTES = TAKEN_OFFSET + 4;
const [RANK, WAITS, DEADLINE, SIGNALS] = [0, 1, 2, 2 + DEADLINE_SLOTS];
const [MEETS, LINGERS] = [1, 2];
const [HEAD, TAIL, COUNT, IS_ALIGNED, TABLES] = [0, 1, 2, 3, 4];
// The words of `Work`, and then its slots.
const [TILES, TILE, WORKER, WORKERS, FIRST, SECOND, IS_SHORT] = [0, 1, 2, 3, 4, 5, 8];
const [TAKEN, TASKS] = [3, 5];

/** The most rows that a short kernel reads and writes. It may overlap its neighbours on the stream, and crowd out other work. */
const SHORT_ROWS = 4096;

export const newSignals = (device: Device): DeviceArray => zeroed(device, SIGNAL_BYTES);

/** Whether each rank copies what the others have for it, and does not do a share of the work for all. */
function pulls({ name }: Call): boolean {
  return (name satisfies "allReduce" | "reduce" | "broadcast" | BlockCollective) === "allToAll";
}

/** Launches the kernel for long messages, which reaches the peers' buffers in place. Set a rank's work, and then launch it. */
export class PeerKernels {
  /** Every rank's buffers, at their addresses in this process. The caller fills them in before it launches. */
  readonly inputs: Float64Array;
  readonly outputs: Float64Array;
  readonly #devices: readonly Device[];
  readonly #size: number;
  readonly #maxBlocks: number;
  readonly #signals: readonly number[];
  readonly #isOneGpu: boolean;
  readonly #waits: number;
  readonly #parameters: ParameterBlock;
  /** The slots at which the work and its tasks start. */
  readonly #work: number;
  readonly #tasks: number;
  /** Of the work that has been set: its elements' size, its tasks and their width, and which share is this rank's. */
  readonly #next = { elementBytes: 1, tasks: 1, inputs: 1, outputs: 1, worker: 0, workers: 1 };
  /** For each task, the rows of a worker's share. */
  readonly #rows: Float64Array;
  readonly #shape = new LaunchShape(THREADS);
  readonly #modules = new Map<number, readonly Module[]>();
  /** The addresses of the task being built. */
  readonly #from: Float64Array;
  readonly #to: Float64Array;

  /**
   * `devices` are those that this thread drives, and `signals` every rank's. All ranks give the same `maxBlocks`. A kernel
   * that `lingers` and gives up does not end while a peer's may be writing.
   */
  constructor(
    devices: readonly Device[],
    signals: readonly number[],
    maxBlocks: number,
    { lingers = false, isOneGpu = false } = {},
  ) {
    const size = signals.length;
    this.inputs = new Float64Array(size);
    this.outputs = new Float64Array(size);
    this.#from = new Float64Array(size);
    this.#to = new Float64Array(size);
    this.#rows = new Float64Array(size);
    this.#devices = devices;
    this.#size = size;
    this.#maxBlocks = Math.min(MAX_BLOCKS, maxBlocks);
    this.#signals = signals;
    this.#isOneGpu = isOneGpu;
    this.#waits = lingers ? LINGERS : MEETS;
    this.#work = SIGNALS + size;
    this.#tasks = this.#work + TASKS;
    this.#parameters = new ParameterBlock([this.#work, TASKS + size * (TABLES + 2)]);
    for (const [rank, address] of signals.entries()) this.#parameters.set(SIGNALS + rank, address);
  }

  /**
   * The kernel for `launchShare`, `setShare` and `setReduction`, for each device. Loading can wait for the GPU, so it comes
   * before any rank's launch.
   */
  sharersFor(call: Call): readonly Module[] {
    if (this.#copies(call)) return this.#copiers(call, pulls(call) ? 1 : this.#size);
    const { type, op } = call;
    const key = reductionKey(type, op);
    return this.#modules.get(key) ?? this.#load(key, [...reductionArgs(type, op), this.#size, this.#size]);
  }

  /** The same for `setPulls` and `setCopy`. */
  pullersFor(call: Call): readonly Module[] {
    return this.#copiers(call, 1);
  }

  /**
   * Enqueues the work that has been set. No task is longer than `bytes`, which is the same on all ranks. With a deadline, the
   * kernel meets its peers before and after its work. Otherwise the stream has to.
   */
  launch(module: Module, bytes: number, rank: number, stream: Stream, deadline: Deadline | undefined): void {
    const parameters = this.#parameters;
    const words = parameters.values;
    const { elementBytes, tasks, inputs, outputs, worker, workers } = this.#next;
    const blocks = Math.min(deadline ? this.#maxBlocks : MAX_BLOCKS, Math.ceil(bytes / workers / ROW_BYTES) * tasks);
    // Ranks on one GPU take their tiles from one count, so that none waits for another with slower multiprocessors.
    const sharers = deadline && this.#isOneGpu ? workers : 1;
    let rows = 0;
    for (let t = 0; t < tasks; t++) rows += this.#rows[t]!;
    const unroll = outputs === 1 ? 8 : inputs === 1 ? 4 : Math.ceil(8 / inputs);
    const tileRows = Math.min(unroll, Math.ceil(rows / blocks) || 1);
    let tiles = 0;
    for (let t = 0; t < tasks; t++) {
      const own = worker < workers ? sharers * Math.ceil(this.#rows[t]! / tileRows) : 0;
      words[2 * (this.#tasks + t * (TABLES + 2) + IS_ALIGNED) + 1] = own;
      tiles += own;
    }
    const work = 2 * this.#work;
    words[work + TILES] = tiles;
    words[work + TILE] = (tileRows * ROW_BYTES) / elementBytes;
    words[work + WORKER] = sharers > 1 ? 0 : worker;
    words[work + WORKERS] = workers / sharers;
    words[work + FIRST] = sharers > 1 ? worker * blocks : 0;
    words[work + SECOND] = sharers * blocks;
    parameters.set(this.#work + TAKEN, this.#signals[sharers > 1 ? 0 : rank]! + TAKEN_OFFSET);
    const isShort = deadline !== undefined && rows * (inputs + outputs) <= SHORT_ROWS;
    words[work + IS_SHORT] = Number(isShort);
    words[2 * RANK] = rank;
    words[2 * WAITS] = deadline ? this.#waits : 0;
    if (deadline) setDeadline(parameters, DEADLINE, deadline);
    this.#shape.gridX = blocks;
    this.#shape.startsEarly = deadline !== undefined;
    this.#shape.isGraph = isShort && deadline.isGraph;
    module.launch(stream, this.#shape, parameters);
  }

  prepareGraph(module: Module, stream: Stream): void {
    module.prepareGraph(stream, this.#parameters);
  }

  /** Enqueues a rank's part of any call, where it may write to the peers' outputs. */
  launchShare(module: Module, call: Call, rank: number, stream: Stream, deadline: Deadline | undefined): void {
    if (pulls(call)) this.setPulls(call, rank);
    else this.setShare(call, rank);
    this.launch(module, call.bytes, rank, stream, deadline);
  }

  /**
   * Ranks share a whole message, and write to all outputs. Of blocks, each pushes the one that it sends, or pulls the
   * one that it receives.
   */
  setShare(call: Call, rank: number): void {
    const size = this.#size;
    const scatters = call.has(SCATTERS);
    const gathers = call.has(GATHERS);
    const copies = this.#copies(call);
    const sender = gathers ? rank : call.root;
    // Unless the call does both, a block has the same place in every rank's buffer.
    const inputOffset = call.inputOffset(0, rank);
    const outputOffset = call.outputOffset(rank, 0);
    const onlyReceiver = scatters ? rank : call.has(TO_ROOT) ? call.root : -1;
    for (let r = 0; r < size; r++) {
      const source = this.inputs[copies ? sender : r]! + inputOffset;
      const target = this.outputs[r]! + outputOffset;
      this.#from[r] = source;
      this.#to[r] = (onlyReceiver >= 0 && r !== onlyReceiver) || (copies && target === source) ? 0 : target;
    }
    if (scatters || gathers) {
      this.#setTask(0, size, call, call.bytesBetween(sender, scatters ? rank : call.root), 0, 1);
      return;
    }
    // A broadcast's root already sends the message once. Its own share would go out again to every peer.
    const idle = copies && size > 2 ? call.root : size;
    const workers = idle < size ? size - 1 : size;
    this.#setTask(0, size, call, call.bytes, rank === idle ? workers : rank > idle ? rank - 1 : rank, workers);
  }

  /** This rank combines a range of all inputs into the same range of its own output. */
  setReduction(call: Call, rank: number, offset: number, bytes: number): void {
    for (let r = 0; r < this.#size; r++) {
      this.#from[r] = this.inputs[r]! + offset;
      this.#to[r] = r === rank ? this.outputs[r]! + offset : 0;
    }
    this.#setTask(0, this.#size, call, bytes, 0, 1);
  }

  /** This rank copies what each other has for it. */
  setPulls(call: Call, rank: number): void {
    const size = this.#size;
    for (let from = 0; from < size; from++) {
      const bytes = call.bytesBetween(from, rank);
      // All of a `sendRecv`'s tasks but one are empty. Those are only cleared of an earlier call's addresses.
      if (bytes === 0 && from !== rank) {
        const task = (from - rank + size) % size;
        const at = 2 * (this.#tasks + task * (TABLES + 2));
        this.#parameters.values.fill(0, at, at + 2 * (TABLES + 2));
        this.#rows[task] = 0;
        continue;
      }
      const source = this.inputs[from]! + call.inputOffset(from, rank);
      this.setCopy(call, rank, from, this.outputs[rank]! + call.outputOffset(from, rank), source, bytes);
    }
  }

  /** Sets what `rank` copies from one peer. Each starts with a different one, so that they do not all ask one GPU at once. */
  setCopy(call: Call, rank: number, peer: number, to: number, from: number, bytes: number): void {
    this.#from[0] = from;
    this.#to[0] = to;
    const position = (peer - rank + this.#size) % this.#size;
    this.#setTask(position, 1, call, to === from ? 0 : bytes, 0, 1);
  }

  #copies(call: Call): boolean {
    return !call.has(REDUCES) || this.#size === 1;
  }

  #copiers({ type }: Call, width: number): readonly Module[] {
    const key = -(type.bytes + 16 * width);
    return this.#modules.get(key) ?? this.#load(key, [`uint${8 * type.bytes}`, "sum", 1, width]);
  }

  #load(key: number, args: Args): readonly Module[] {
    return this.#modules.getOrInsert(key, loadBuiltin(this.#devices, "direct.cu", "direct", [...args, this.#size]));
  }

  #setTask(task: number, width: number, call: Call, bytes: number, worker: number, workers: number): void {
    const { type } = call;
    const next = this.#next;
    next.elementBytes = type.bytes;
    next.tasks = this.#size / width;
    next.inputs = this.#copies(call) ? 1 : width;
    next.outputs = width;
    next.worker = worker;
    next.workers = workers;
    this.#rows[task] = Math.ceil(bytes / workers / ROW_BYTES);
    const at = this.#tasks + task * (TABLES + 2);
    const words = this.#parameters.values;
    const table = 2 * (at + TABLES);
    let differences = 0;
    for (let r = 0; r < width; r++) {
      // A copy has one input. The rest are cleared of an earlier task's.
      if (r < next.inputs) store64(words, table + 2 * r, this.#from[r]!);
      else words[table + 2 * r] = words[table + 2 * r + 1] = 0;
      store64(words, table + 2 * (width + r), this.#to[r]!);
      if (r < next.inputs) differences |= words[table + 2 * r]! ^ words[table]!;
      if (this.#to[r] !== 0) differences |= words[table + 2 * (width + r)]! ^ words[table]!;
    }
    const skew = words[table]! & (VECTOR_BYTES - 1);
    const alike = (differences & (VECTOR_BYTES - 1)) === 0;
    // Vectors need every buffer to reach a 16-byte boundary at the same element.
    const count = bytes / type.bytes;
    const head = alike ? Math.min(count, ((VECTOR_BYTES - skew) % VECTOR_BYTES) / type.bytes) : 0;
    words[2 * (at + IS_ALIGNED)] = alike ? 1 : 0;
    store64(words, 2 * (at + HEAD), head);
    store64(words, 2 * (at + TAIL), alike ? count - ((count - head) % (VECTOR_BYTES / type.bytes)) : count);
    store64(words, 2 * (at + COUNT), count);
  }
}
