import { ON_GPU } from "../../core/call";
import type { Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import type { TransportName } from "../../core/transports";
import type { Stream } from "../../cuda/internal";
import { catchUpAll, type GpuRank } from "../gpu-rank";
import { moduleOf } from "../registry";
import { Scratch, stageTransfer } from "../staged/collectives";
import type { GpuChannel, HostChannel } from "../transport";
import type { PeerConnection } from "./peer-connection";

const SLOT_BYTES = 2 * MiB;

/**
 * The GPU's part in the transfers over one connection. They run on a stream of their own, so that they neither hold up
 * nor wait for those over other connections.
 */
export class GpuTransfers implements Disposable {
  readonly name: TransportName;
  readonly gpu: GpuRank;
  readonly connection: PeerConnection;
  readonly stream: Stream;
  /** The way of host bytes between the two ranks, for a transport that goes through it. */
  readonly hostChannel: () => HostChannel;
  /** How many blocks a kernel that waits for the peer may have, or 0 if only the stream may wait. */
  readonly maxBlocks: number;
  readonly #scratches = new Map<string, Scratch>();
  readonly #channel: GpuChannel;

  constructor(
    name: TransportName,
    gpu: GpuRank,
    connection: PeerConnection,
    hostChannel: () => HostChannel,
    maxBlocks = 0,
  ) {
    this.maxBlocks = maxBlocks;
    this.name = name;
    this.gpu = gpu;
    this.connection = connection;
    this.hostChannel = hostChannel;
    this.stream = gpu.device.createStream();
    this.#channel = moduleOf(name).gpu!.connect(this);
  }

  /** Call before putting anything on a stream for a transfer. */
  readonly catchUp = catchUpAll;

  /** Whether a transfer of GPU memory may go on another stream than `stream`. */
  get takesAnyStream(): boolean {
    return this.#channel.takesAnyStream === true;
  }

  /** Enqueues the connection's transfer. One of a host array has finished when this does. */
  move(array: unknown, address: number, stream = this.stream, isFollowed?: () => boolean): Steps {
    const { bytes, flags } = this.connection.call;
    const channel = this.#channel;
    this.gpu.watch(stream);
    if (flags & ON_GPU) return channel.move(array, address, bytes, stream, isFollowed);
    return this.through("gpu", address, bytes, (scratch, slot, size) =>
      channel.move(scratch.array, slot, size, stream),
    );
  }

  /** Takes a transfer through scratch memory in pieces. `move` sends or receives each. */
  through(
    where: "pinned" | "gpu",
    address: number,
    bytes: number,
    move: (scratch: Scratch, slot: number, bytes: number) => Steps,
    stream = this.stream,
  ): Steps {
    const scratch = this.#scratches.getOrInsertComputed(
      where,
      () => new Scratch(this.gpu.device, where, 2, SLOT_BYTES),
    );
    return stageTransfer(scratch, stream, this.connection.sends, address, bytes, move.bind(undefined, scratch));
  }

  [Symbol.dispose](): void {
    using stack = new DisposableStack();
    stack.defer(() => this.#channel.close?.());
    for (const owned of [this.stream, ...this.#scratches.values()]) stack.use(owned);
  }
}
