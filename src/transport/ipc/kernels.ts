import { type Call, COLLECTIVE, JOINS, REDUCES, SPLITS } from "../../core/call";
import { OPERATORS } from "../../core/operator";
import { DeviceArray } from "../../cuda/array";
import { LIMITS, loadBuiltin } from "../../cuda/builtin";
import type { Device } from "../../cuda/device";
import { LaunchShape, type Module, ParameterBlock } from "../../cuda/module";
import type { Stream } from "../../cuda/stream";

const { THREADS, MAX_RANKS, MAX_BLOCKS } = LIMITS;
const VECTOR_BYTES = 16;

// The layouts of `Signals`, `Status`, `Meeting` and `Task` in direct.cu. Tables of addresses follow the fixed slots.
export const ABORTED_OFFSET = 4 * (MAX_BLOCKS * MAX_RANKS + MAX_BLOCKS);
const SIGNAL_BYTES = ABORTED_OFFSET + 4;
export const STATUS = { abort: 0, late: 1, words: 1 + MAX_RANKS } as const;
const [RANK, WAITS, TIMEOUT_NS, STATUS_ADDRESS, SIGNALS] = [0, 1, 2, 3, 4];
const [WORKER, WORKERS, HEAD, TAIL, COUNT, TABLES] = [0, 1, 2, 3, 4, 5];

/** Memory that is zero by the time this returns, also during a capture. */
export function zeroed(device: Device, bytes: number): DeviceArray {
  const { capturing } = device;
  const memory = DeviceArray.scratch(device, bytes);
  using stream = device.createStream();
  device.capturing = undefined;
  try {
    memory.fillBytes(0, { stream });
    stream.synchronize();
  } finally {
    device.capturing = capturing;
  }
  return memory;
}

export const newSignals = (device: Device): DeviceArray => zeroed(device, SIGNAL_BYTES);

/** Launches our own kernels, which read and write their peers' buffers in place. */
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
  readonly #shape = new LaunchShape();
  readonly #modules = new Map<number, readonly Module[]>();
  /** The addresses of the task being built. */
  readonly #from: Float64Array;
  readonly #to: Float64Array;

  /** `devices` are those that this process drives, and `signals` every rank's. All ranks give the same `maxBlocks`. */
  constructor(devices: readonly Device[], signals: readonly number[], maxBlocks: number, timeout: number) {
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
    this.#parameters.set(TIMEOUT_NS, Math.min(timeout * 1e6, 2 ** 63));
    for (const [rank, address] of signals.entries()) this.#parameters.set(SIGNALS + rank, address);
    this.#shape.blockX = THREADS;
  }

  /** The kernel for a call, for each device. Loading can wait for the GPU, so it comes before any rank's launch. */
  modulesFor(call: Call): readonly Module[] {
    const { type, op } = call;
    const size = this.#size;
    const width = call.collective === COLLECTIVE.allToAll ? 1 : size;
    const key = this.#copies(call) ? -(type.bytes + 16 * width) : type.id * OPERATORS.length + op;
    let modules = this.#modules.get(key);
    if (!modules) {
      const what = this.#copies(call) ? [`uint${8 * type.bytes}`, "sum", 1] : [type.name, OPERATORS[op]!, size];
      modules = loadBuiltin(this.#devices, "direct.cu", "direct", [...what, width, size]);
      this.#modules.set(key, modules);
    }
    return modules;
  }

  /** With `waits`, the kernel meets its peers before and after its work. Otherwise the stream has to. */
  launch(call: Call, module: Module, rank: number, stream: Stream, status: number, waits: boolean): void {
    const workers =
      call.collective === COLLECTIVE.allToAll ? this.#describePairs(call, rank) : this.#describe(call, rank);
    this.#parameters.set(RANK, rank);
    this.#parameters.set(WAITS, waits ? 1 : 0);
    this.#parameters.set(STATUS_ADDRESS, status);
    this.#shape.gridX = Math.min(
      waits ? this.#maxBlocks : MAX_BLOCKS,
      Math.ceil(call.bytes / (workers * THREADS * VECTOR_BYTES)),
    );
    module.launch(stream, this.#shape, this.#parameters);
  }

  #copies(call: Call): boolean {
    return !call.has(REDUCES) || this.#size === 1;
  }

  /** Ranks share a whole message. Of blocks, each pushes the one that it sends, or pulls the one that it receives. */
  #describe(call: Call, rank: number): number {
    const size = this.#size;
    const [splits, joins, copies] = [call.has(SPLITS), call.has(JOINS), this.#copies(call)];
    const sender = joins ? rank : call.root;
    for (let r = 0; r < size; r++) {
      const from = copies ? sender : r;
      const source = this.inputs[from]! + call.inputOffset(from, rank);
      const target = this.outputs[r]! + call.outputOffset(rank, r);
      this.#from[r] = source;
      this.#to[r] = (splits ? r !== rank : !call.receives(r)) || (copies && target === source) ? 0 : target;
    }
    if (splits || joins) {
      this.#setTask(this.#work, size, call, call.bytesBetween(sender, splits ? rank : call.root), 0, 1);
      return 1;
    }
    // A broadcast's root already sends the message once. Its own share would go out again to every peer.
    const idle = copies && size > 2 ? call.root : size;
    const workers = idle < size ? size - 1 : size;
    this.#setTask(this.#work, size, call, call.bytes, rank === idle ? workers : rank > idle ? rank - 1 : rank, workers);
    return workers;
  }

  /** Each rank starts with a different sender, so that they do not all ask one GPU at once. */
  #describePairs(call: Call, rank: number): number {
    for (let i = 0; i < this.#size; i++) {
      const from = (rank + i) % this.#size;
      this.#from[0] = this.inputs[from]! + call.inputOffset(from, rank);
      this.#to[0] = this.outputs[rank]! + call.outputOffset(from, rank);
      this.#setTask(this.#work + i * (TABLES + 2), 1, call, call.bytesBetween(from, rank), 0, 1);
    }
    return 1;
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
