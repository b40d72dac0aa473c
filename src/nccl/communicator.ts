import { checkAliasing, checkOptionNames, checkRank, checkShape, overlaps } from "../core/arguments";
import { BuncclError, usageError } from "../core/error";
import { type Op, operatorId } from "../core/operator";
import { addressOn, type Device, type DeviceArray, type StreamOption, streamOn } from "../cuda/internal";
import { NcclHandle } from "./handle";
import { NCCL_BYTES, ncclOp, ncclType } from "./status";

/** Every rank passes the same `id` and `size`, and a `rank` of its own. */
export interface NcclOpenOptions {
  /** From `NcclCommunicator.uniqueId()` on one rank, and passed to the others by any means. */
  readonly id: Uint8Array;
  readonly rank: number;
  readonly size: number;
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
  /**
   * A blocking communicator enqueues faster, but while it connects to a missing peer no deadline can reach it.
   * The default is false, unless `size` is 1.
   */
  readonly blocking?: boolean;
}

interface Options extends StreamOption {
  readonly op?: Op;
  readonly root?: number;
  readonly out?: DeviceArray;
}

const TAKES = {
  allReduce: ["op", "out", "stream"],
  broadcast: ["root", "out", "stream"],
  reduce: ["root", "op", "out", "stream"],
  reduceScatter: ["op", "stream"],
  other: ["stream"],
};

/**
 * One rank of NCCL, as it is. Buffers are checked, and waits on its streams have a deadline, but ranks are not
 * compared with each other. Each call is enqueued on the device's stream, or on `stream`.
 */
export class NcclCommunicator implements Disposable {
  /** Where its buffers must be. Closing that closes this too. */
  readonly device: Device;
  /** As given to `open` or by torchrun, or the device's position in `openAll`. */
  readonly rank: number;
  /** The number of ranks, in all processes. */
  readonly size: number;
  readonly #handle: NcclHandle;

  /** The 128 bytes by which the ranks of a new communicator find each other. */
  static uniqueId(): Uint8Array {
    return NcclHandle.uniqueId();
  }

  /** Joins a communicator, and blocks until its other ranks have joined, so it keeps its place among the rank's calls. */
  static async open(device: Device, options: NcclOpenOptions): Promise<NcclCommunicator> {
    const { parseOpen } = require("./options") as typeof import("./options");
    return new NcclCommunicator(new NcclHandle(device, parseOpen(device, options)));
  }

  /** One rank for each device, all driven by this thread. Make their calls inside `group`. */
  static async openAll(
    devices: readonly Device[],
    options?: Pick<NcclOpenOptions, "timeout">,
  ): Promise<NcclCommunicator[]> {
    const { parseOpenAll } = require("./options") as typeof import("./options");
    return NcclHandle.openAll(devices, parseOpenAll(devices, options)).map((handle) => new NcclCommunicator(handle));
  }

  /**
   * This process's rank in the default NCCL group of a PyTorch job, from torchrun's variables. It waits until PyTorch's
   * ranks connect: in `init_process_group` if they pass `device_id`, and else in their first collective.
   *
   * @example using comm = await NcclCommunicator.joinTorch(new Device(Number(process.env.LOCAL_RANK)));
   */
  static async joinTorch(device: Device, options?: Pick<NcclOpenOptions, "timeout">): Promise<NcclCommunicator> {
    const { parseJoinTorch } = require("./options") as typeof import("./options");
    const { joinTorch } = require("./torch/join") as typeof import("./torch/join");
    return new NcclCommunicator(await joinTorch(device, parseJoinTorch(device, options)));
  }

  private constructor(handle: NcclHandle) {
    this.#handle = handle;
    this.device = handle.device;
    this.rank = handle.rank;
    this.size = handle.size;
  }

  /** The `ncclComm_t`. */
  get unsafeHandle(): number {
    return this.#handle.comm;
  }

  /** `ncclAllReduce`, in place unless `out` is given. */
  allReduce(x: DeviceArray, options?: Omit<Options, "root">): void {
    checkOptionNames(options, TAKES.allReduce);
    const out = this.#outputFor(x, options);
    const op = ncclOp(operatorId(options?.op));
    const type = ncclType(x.type);
    const stream = this.#enter(x, out, options);
    this.#handle.call("ncclAllReduce", x.address, out.address, x.length, type, op, this.#handle.comm, stream);
  }

  /** `ncclBroadcast`, in place unless `out` is given. */
  broadcast(x: DeviceArray, options?: Omit<Options, "op">): void {
    checkOptionNames(options, TAKES.broadcast);
    const out = this.#outputFor(x, options);
    const root = checkRank("root", options?.root ?? 0, this.size);
    const stream = this.#enter(x, out, options);
    const { address, byteLength } = x;
    this.#handle.call("ncclBroadcast", address, out.address, byteLength, NCCL_BYTES, root, this.#handle.comm, stream);
  }

  /** `ncclReduce`. Only the root gets the result, in place unless `out` is given. */
  reduce(x: DeviceArray, options?: Options): void {
    checkOptionNames(options, TAKES.reduce);
    const out = this.#outputFor(x, options);
    const root = checkRank("root", options?.root ?? 0, this.size);
    const op = ncclOp(operatorId(options?.op));
    const type = ncclType(x.type);
    const stream = this.#enter(x, out, options);
    this.#handle.call("ncclReduce", x.address, out.address, x.length, type, op, root, this.#handle.comm, stream);
  }

  /** `ncclAllGather`. `out` is `size` times as long as `x`, and `x` may be this rank's block of it. */
  allGather(x: DeviceArray, out: DeviceArray, options?: StreamOption): void {
    checkOptionNames(options, TAKES.other);
    this.#checkBlock(x, "x", out, "out");
    const stream = this.#enter(x, out, options);
    this.#handle.call("ncclAllGather", x.address, out.address, x.byteLength, NCCL_BYTES, this.#handle.comm, stream);
  }

  /** `ncclReduceScatter`. `x` is `size` times as long as `out`, and `out` may be this rank's block of it. */
  reduceScatter(x: DeviceArray, out: DeviceArray, options?: Pick<Options, "op" | "stream">): void {
    checkOptionNames(options, TAKES.reduceScatter);
    this.#checkBlock(out, "out", x, "x");
    const op = ncclOp(operatorId(options?.op));
    const type = ncclType(x.type);
    const stream = this.#enter(x, out, options);
    this.#handle.call("ncclReduceScatter", x.address, out.address, out.length, type, op, this.#handle.comm, stream);
  }

  /** `ncclSend`. Sends and receives that depend on each other go inside one `group`. */
  send(x: DeviceArray, to: number, options?: StreamOption): void {
    this.#pointToPoint("ncclSend", x, to, options);
  }

  /** `ncclRecv`. `x` must be as long as what was sent. */
  recv(x: DeviceArray, from: number, options?: StreamOption): void {
    this.#pointToPoint("ncclRecv", x, from, options);
  }

  /** Stops the work in flight, with that of the other ranks from the same `openAll`. */
  abort(): void {
    this.#handle.abort(new BuncclError("usage", "This NCCL communicator was aborted. Close it, and open a new one."));
  }

  /** Waits for its work, within the deadline, and destroys it. Closing its device does the same. */
  close(): void {
    this.#handle.close();
  }

  /** Closes it at the end of a `using` scope. */
  [Symbol.dispose](): void {
    this.close();
  }

  #pointToPoint(name: "ncclSend" | "ncclRecv", x: DeviceArray, peer: number, options: StreamOption | undefined): void {
    checkOptionNames(options, TAKES.other);
    const address = addressOn(this.device, x, "x");
    checkRank("The peer", peer, this.size);
    const stream = this.#enter(x, x, options);
    this.#handle.call(name, address, x.byteLength, NCCL_BYTES, peer, this.#handle.comm, stream);
  }

  #outputFor(x: DeviceArray, options: Options | undefined): DeviceArray {
    const input = addressOn(this.device, x, "x");
    if (options?.out === undefined) return x;
    checkAliasing(input, addressOn(this.device, options.out, "out"), x.byteLength);
    checkShape("out", options.out.type, options.out.length, x.type, x.length);
    return options.out;
  }

  #checkBlock(block: DeviceArray, blockRole: string, whole: DeviceArray, wholeRole: string): void {
    const at = addressOn(this.device, block, blockRole);
    const start = addressOn(this.device, whole, wholeRole);
    checkShape(wholeRole, whole.type, whole.length, block.type, block.length * this.size);
    if (at !== start + this.rank * block.byteLength && overlaps(at, block.byteLength, start, whole.byteLength)) {
      throw usageError(`${blockRole} overlaps ${wholeRole}, but is not this rank's block of it.`);
    }
  }

  /** Orders the call after other uses of its arrays, and returns the stream's handle. */
  #enter(x: DeviceArray, out: DeviceArray, options: StreamOption | undefined): number {
    this.#handle.checkOpen();
    const stream = streamOn(this.device, options?.stream);
    x.order.useOn(stream);
    out.order.useOn(stream);
    return this.#handle.on(stream);
  }
}
