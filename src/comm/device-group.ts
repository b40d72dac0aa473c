import { libnccl } from "../../ffi/nccl";
import { checkAliasing, checkOptionNames, checkRank, checkShape, overlaps } from "../core/arguments";
import { Call, COLLECTIVE } from "../core/call";
import { show, usageError } from "../core/error";
import { type Op, operatorId } from "../core/operator";
import { addressOn, type DeviceArray } from "../cuda/array";
import { Device } from "../cuda/device";
import { type Stream, streamOn } from "../cuda/stream";
import { DeviceBuffers } from "../transport/device-buffers";
import { IpcTransport } from "../transport/ipc/transport";
import { NcclTransport } from "../transport/nccl";
import type { Transport } from "../transport/transport";
import { takeTurn } from "./launch-order";

export interface DeviceGroupOptions {
  /** `auto` means `nccl` between distinct GPUs, and `ipc` when members share a GPU or NCCL is missing. */
  readonly transport?: "auto" | "nccl" | "ipc";
  readonly algorithm?: "auto" | "direct";
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
}

export interface GroupBufferOptions {
  /** For each member, where its result goes, in place of its input. */
  readonly out?: readonly DeviceArray[];
  /** For each member, the stream to run on, in place of its device's own. */
  readonly stream?: readonly Stream[];
}

const ALL_REDUCE_OPTIONS = ["op", "out", "stream"];
const BROADCAST_OPTIONS = ["root", "out", "stream"];

/**
 * Several GPUs driven by one process. A collective takes one array for each member, all of one type and length,
 * and is enqueued on the members' streams. `read()` and freeing come after it.
 *
 * @example
 * using gpus = await DeviceGroup.open([0, 1]);
 * const xs = gpus.devices.map((device) => device.alloc("float32", 1024));
 * gpus.allReduce(xs);
 */
export class DeviceGroup implements Disposable {
  /** The members, in rank order. Each is its own Device with its own stream, even where a GPU repeats. */
  readonly devices: readonly Device[];
  readonly size: number;
  readonly #transport: Transport<DeviceBuffers>;
  readonly #owned: DisposableStack;
  readonly #call = new Call();
  readonly #buffers: DeviceBuffers;
  /** The names of the arguments, for messages. */
  readonly #roles: readonly { readonly input: string; readonly output: string }[];

  /** Opens the GPUs with these numbers. No other GPU is touched. */
  static async open(members: readonly number[], options?: DeviceGroupOptions): Promise<DeviceGroup> {
    const { parseGroupOptions } = await import("./options");
    const { ordinals, transport: wanted, timeout } = parseGroupOptions(members, options);
    using owned = new DisposableStack();
    const devices = ordinals.map((ordinal) => owned.use(new Device(ordinal)));
    const distinct = new Set(ordinals).size === ordinals.length;
    const overNccl = wanted === "auto" ? distinct && libnccl.isInstalled() : wanted === "nccl";
    const transport = overNccl ? new NcclTransport(devices, timeout) : new IpcTransport(devices, timeout);
    owned.defer(() => transport.close());
    return new DeviceGroup(devices, transport, owned.move());
  }

  private constructor(devices: Device[], transport: Transport<DeviceBuffers>, owned: DisposableStack) {
    this.devices = Object.freeze(devices);
    this.size = devices.length;
    this.#transport = transport;
    this.#owned = owned;
    this.#buffers = new DeviceBuffers(devices.map((device) => device.stream));
    this.#roles = devices.map((_, rank) => ({ input: `Member ${rank}'s array`, output: `Member ${rank}'s out` }));
  }

  /** The transport in use: `"nccl"` or `"ipc"`. */
  get transport(): string {
    return this.#transport.name;
  }

  /** Combines the arrays element by element. Every member gets the same bits. The default `op` is `"sum"`. */
  allReduce(xs: readonly DeviceArray[], options?: GroupBufferOptions & { readonly op?: Op }): void {
    checkOptionNames(options, ALL_REDUCE_OPTIONS);
    this.#run(COLLECTIVE.allReduce, xs, operatorId(options?.op), 0, options);
  }

  /** Copies one member's array to all. `root` is a position in `devices`, and its default is 0. */
  broadcast(xs: readonly DeviceArray[], options?: GroupBufferOptions & { readonly root?: number }): void {
    checkOptionNames(options, BROADCAST_OPTIONS);
    const root = options?.root === undefined ? 0 : checkRank("root", options.root, this.size);
    this.#run(COLLECTIVE.broadcast, xs, 0, root, options);
  }

  /** Blocks until the work on all the members' streams has finished. */
  synchronize(): void {
    this.#checkOpen();
    for (const device of this.devices) device.synchronize();
  }

  /** Waits for its work, within the deadline, and closes the members with everything allocated from them. */
  close(): void {
    this.#owned.dispose();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #checkOpen(): void {
    if (this.#owned.disposed) throw usageError("This DeviceGroup was used after it was closed.");
  }

  #run(collective: number, xs: readonly DeviceArray[], op: number, root: number, options?: GroupBufferOptions): void {
    this.#checkOpen();
    const outs = options?.out === undefined ? xs : options.out;
    this.#checkList("The first argument", xs);
    this.#checkList("out", outs);
    if (options?.stream !== undefined) this.#checkList("stream", options.stream);

    const { inputs, outputs, streams } = this.#buffers;
    for (let rank = 0; rank < this.size; rank++) {
      const device = this.devices[rank]!;
      streams[rank] = streamOn(device, options?.stream?.[rank]);
      inputs[rank] = this.#addressOf(xs[rank]!, rank, this.#roles[rank]!.input, xs[0]!);
      outputs[rank] =
        outs === xs ? inputs[rank]! : this.#addressOf(outs[rank]!, rank, this.#roles[rank]!.output, xs[0]!);
      checkAliasing(inputs[rank]!, outputs[rank]!, xs[0]!.byteLength);
      for (let other = 0; other < rank; other++) {
        if (clash(xs[rank]!, xs[other]!) || (outs !== xs && clashOutOfPlace(xs, outs, rank, other))) {
          throw usageError(`Members ${other} and ${rank} were given parts of one allocation. Each needs its own.`);
        }
      }
    }

    // Every dependency is in place before any rank launches, so none can come to wait on a waiting kernel.
    takeTurn(streams);
    for (let rank = 0; rank < this.size; rank++) {
      xs[rank]!.order.useOn(streams[rank]!);
      outs[rank]!.order.useOn(streams[rank]!);
    }
    this.#transport.start(this.#call.set(collective, xs[0]!.type, xs[0]!.length, op, root), this.#buffers);
  }

  #checkList(role: string, list: readonly unknown[]): void {
    if (Array.isArray(list) && list.length === this.size) return;
    const got = Array.isArray(list) ? list.length : show(list);
    throw usageError(`${role} must be an array with one entry for each of the ${this.size} members, but got ${got}.`);
  }

  #addressOf(array: DeviceArray, rank: number, role: string, first: DeviceArray): number {
    const address = addressOn(this.devices[rank]!, array, role);
    checkShape(role, array.type, array.length, first.type, first.length);
    // On a repeated GPU this would work, and then fail on separate ones.
    if (array.device !== this.devices[rank] && this.devices.includes(array.device)) {
      throw usageError(
        `${role} is on member ${this.devices.indexOf(array.device)}'s device. Use devices[${rank}].alloc().`,
      );
    }
    return address;
  }
}

function clash(a: DeviceArray, b: DeviceArray): boolean {
  return a.allocation === b.allocation || overlaps(a.address, a.byteLength, b.address, b.byteLength);
}

function clashOutOfPlace(xs: readonly DeviceArray[], outs: readonly DeviceArray[], a: number, b: number): boolean {
  return clash(xs[a]!, outs[b]!) || clash(outs[a]!, xs[b]!) || clash(outs[a]!, outs[b]!);
}
