import { ON_GPU } from "../../core/call";
import type { Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import type { TransportName } from "../../core/transports";
import type { Stream } from "../../cuda/internal";
import type { GpuRank } from "../gpu-rank";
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
  readonly #scratches = new Map<string, Scratch>();
  readonly #channel: GpuChannel;

  constructor(name: TransportName, gpu: GpuRank, connection: PeerConnection, hostChannel: () => HostChannel) {
    this.name = name;
    this.gpu = gpu;
    this.connection = connection;
    this.hostChannel = hostChannel;
    this.stream = gpu.device.createStream();
    this.#channel = moduleOf(name).gpu!.connect(this);
  }

  /** Enqueues the connection's transfer on `stream`. One of a host array has finished when this does. */
  move(array: unknown, address: number): Steps {
    const { bytes, flags } = this.connection.call;
    this.gpu.watch(this.stream);
    if (flags & ON_GPU) return this.#channel(array, address, bytes);
    return this.through("gpu", address, bytes, (scratch, slot, size) => this.#channel(scratch.array, slot, size));
  }

  /** Takes a transfer through scratch memory in pieces. `move` sends or receives each. */
  through(
    where: "pinned" | "gpu",
    address: number,
    bytes: number,
    move: (scratch: Scratch, slot: number, bytes: number) => Steps,
  ): Steps {
    const scratch = this.#scratches.getOrInsertComputed(
      where,
      () => new Scratch(this.gpu.device, where, 2, SLOT_BYTES),
    );
    return stageTransfer(scratch, this.stream, this.connection.sends, address, bytes, move.bind(undefined, scratch));
  }

  [Symbol.dispose](): void {
    using stack = new DisposableStack();
    for (const owned of [this.stream, ...this.#scratches.values()]) stack.use(owned);
  }
}
