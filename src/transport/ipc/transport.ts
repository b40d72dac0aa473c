import { type Call, COLLECTIVE } from "../../core/call";
import { BuncclError } from "../../core/error";
import type { Operation } from "../../core/operation";
import { OPERATORS } from "../../core/operator";
import { LIMITS, loadBuiltin } from "../../cuda/builtin";
import type { Device } from "../../cuda/device";
import { LaunchShape, type Module, ParameterBlock } from "../../cuda/module";
import { checkArchitecture } from "../../cuda/nvrtc";
import type { DeviceBuffers } from "../device-buffers";
import { FINISHED, type Transport } from "../transport";
import { KernelStatus } from "./status";

const { THREADS, MAX_RANKS, MAX_BLOCKS } = LIMITS;
const VECTOR_BYTES = 16;

// The layouts of `Signals` and `Task` in direct.cu. Three tables of addresses follow the task's fixed slots.
const SIGNAL_WORDS = MAX_BLOCKS * MAX_RANKS + MAX_BLOCKS + 1;
const [RANK, WORKER, WORKERS, HEAD, TAIL, COUNT, TIMEOUT_NS, STATUS, TABLES] = [0, 1, 2, 3, 4, 5, 6, 7, 8];

/** GPU memory through our own kernels, which read and write their peers' buffers in place. */
export class IpcTransport implements Transport<DeviceBuffers> {
  readonly name = "ipc";
  readonly #devices: readonly Device[];
  readonly #status: KernelStatus;
  readonly #statusAddresses: Float64Array;
  readonly #task: ParameterBlock;
  readonly #shape = new LaunchShape();
  readonly #maxBlocks: number;
  readonly #kernels = new Map<number, readonly Module[]>();

  constructor(devices: readonly Device[], timeout: number) {
    if (devices.length > MAX_RANKS) {
      throw new BuncclError("unavailable", `The ipc transport takes up to ${MAX_RANKS} ranks, not ${devices.length}.`);
    }
    for (const device of devices) {
      checkArchitecture(device.architecture);
      for (const peer of devices) device.enablePeerAccess(peer);
    }
    this.#devices = devices;
    // Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free.
    const room = ({ ordinal, multiprocessors }: Device): number =>
      Math.floor(multiprocessors / devices.filter((device) => device.ordinal === ordinal).length);
    this.#maxBlocks = Math.min(MAX_BLOCKS, ...devices.map(room));
    if (this.#maxBlocks === 0) {
      throw new BuncclError("unavailable", "More ranks share a GPU than it has multiprocessors. Use fewer.");
    }

    this.#status = new KernelStatus(devices, timeout);
    this.#statusAddresses = Float64Array.from(devices, (device) => this.#status.addressOn(device));
    this.#task = new ParameterBlock([TABLES + 3 * devices.length]);
    this.#task.set(TIMEOUT_NS, Math.min(timeout * 1e6, 2 ** 63));
    for (const [rank, device] of devices.entries()) {
      this.#task.set(TABLES + rank, device.alloc("uint32", SIGNAL_WORDS).address);
      // A peer's first signal must not land before these zeros.
      device.stream.synchronize();
    }
    this.#shape.blockX = THREADS;
  }

  start(call: Call, buffers: DeviceBuffers): Operation {
    this.#status.check(0);
    if (call.count === 0) return FINISHED;
    const size = this.#devices.length;
    const copies = call.collective === COLLECTIVE.broadcast || size === 1;
    // Loading can wait for the GPU to go idle, so it comes before any rank's launch.
    const kernels = this.#kernelsFor(call, copies);
    this.#setBuffers(call, buffers, copies);

    // The root's links already carry the message once. Its own share would go out again to every peer.
    const idleRank = copies && size > 2 ? call.root : size;
    const workers = idleRank < size ? size - 1 : size;
    this.#task.set(WORKERS, workers);
    this.#shape.gridX = Math.min(this.#maxBlocks, Math.ceil(call.bytes / (workers * THREADS * VECTOR_BYTES)));
    try {
      for (let rank = 0; rank < size; rank++) {
        const stream = buffers.streams[rank]!;
        this.#task.set(RANK, rank);
        this.#task.set(WORKER, rank === idleRank ? workers : rank > idleRank ? rank - 1 : rank);
        this.#task.set(STATUS, this.#statusAddresses[rank]!);
        this.#status.watch(rank, stream);
        kernels[rank]!.launch(stream, this.#shape, this.#task);
      }
    } catch (error) {
      // The ranks that did launch would wait for the rest.
      this.#status.abort(error as BuncclError);
      throw error;
    }
    return FINISHED;
  }

  close(): void {
    this.#status.close();
  }

  #setBuffers({ type, count, root }: Call, { inputs, outputs }: DeviceBuffers, copies: boolean): void {
    const size = this.#devices.length;
    const source = inputs[root]!;
    const skew = source % VECTOR_BYTES;
    let alike = true;
    for (let rank = 0; rank < size; rank++) {
      const input = copies ? source : inputs[rank]!;
      const output = outputs[rank]!;
      alike &&= input % VECTOR_BYTES === skew && output % VECTOR_BYTES === skew;
      this.#task.set(TABLES + size + rank, input);
      this.#task.set(TABLES + 2 * size + rank, copies && output === source ? 0 : output);
    }
    // Vectors need every buffer to reach a 16-byte boundary at the same element.
    const lanes = VECTOR_BYTES / type.bytes;
    const head = alike ? Math.min(count, ((VECTOR_BYTES - skew) % VECTOR_BYTES) / type.bytes) : count;
    this.#task.set(HEAD, head);
    this.#task.set(TAIL, count - ((count - head) % lanes));
    this.#task.set(COUNT, count);
  }

  #kernelsFor({ type, op }: Call, copies: boolean): readonly Module[] {
    const key = copies ? -type.bytes : type.id * OPERATORS.length + op;
    let kernels = this.#kernels.get(key);
    if (!kernels) {
      const size = this.#devices.length;
      const args = copies ? [`uint${8 * type.bytes}`, "sum", 1, size] : [type.name, OPERATORS[op]!, size, size];
      kernels = loadBuiltin(this.#devices, "direct.cu", "direct", args);
      this.#kernels.set(key, kernels);
    }
    return kernels;
  }
}
