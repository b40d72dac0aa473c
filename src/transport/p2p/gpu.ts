import { ON_GPU } from "../../core/call";
import type { Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/array";
import type { Stream } from "../../cuda/stream";
import type { GpuRank } from "../gpu-rank";
import { IpcP2pChannel } from "../ipc/p2p";
import { NcclP2pChannel } from "../nccl/p2p";
import type { Route } from "../select";
import { Scratch, stageTransfer } from "../staged/collectives";
import type { RankBuffers } from "../transport";
import type { PeerConnection } from "./peer-connection";

const SLOT_BYTES = 2 * MiB;

/**
 * The GPU's part in the transfers over one connection. They run on a stream of their own, so that they neither hold up
 * nor wait for those over other connections.
 */
export class GpuTransfers implements Disposable {
  readonly stream: Stream;
  readonly #gpu: GpuRank;
  readonly #connection: PeerConnection;
  readonly #scratches = new Map<string, Scratch>();
  #ipc: IpcP2pChannel | undefined;
  #nccl: NcclP2pChannel | undefined;

  constructor(gpu: GpuRank, connection: PeerConnection) {
    this.#gpu = gpu;
    this.#connection = connection;
    this.stream = gpu.device.createStream();
  }

  /** Enqueues one transfer on `stream`. One of a host array has finished when this does. */
  *move(route: Route, { input, inputAddress: address }: RankBuffers): Steps {
    const { stream } = this;
    const connection = this.#connection;
    this.#gpu.watch(stream);
    const { bytes, flags } = connection.call;
    const through = (
      where: "pinned" | "gpu",
      move: (scratch: Scratch, slot: number, bytes: number) => Steps,
    ): Steps => {
      const scratch = this.#scratches.getOrInsertComputed(
        where,
        () => new Scratch(this.#gpu.device, where, 2, SLOT_BYTES),
      );
      return stageTransfer(scratch, stream, connection.sends, address, bytes, (slot, size) =>
        move(scratch, slot, size),
      );
    };

    if (route === "staged") {
      yield* through("pinned", (scratch, slot, size) => connection.moveScratch(slot, size, scratch));
    } else if (route === "mpi") {
      yield* through("gpu", function* (scratch, slot, size) {
        let hasMoved = false;
        try {
          yield* connection.moveScratch(slot, size, scratch);
          hasMoved = true;
        } finally {
          if (!hasMoved) (scratch.array as DeviceArray).allocation.park();
        }
      });
    } else if (route === "nccl") {
      this.#nccl ??= new NcclP2pChannel(this.#gpu, connection);
      const nccl = this.#nccl;
      yield* flags & ON_GPU
        ? nccl.move(stream, address, bytes)
        : through("gpu", (_, slot, size) => nccl.move(stream, slot, size));
    } else {
      this.#ipc ??= new IpcP2pChannel(this.#gpu, connection);
      const ipc = this.#ipc;
      if (!connection.sends) return yield* ipc.receive(stream, address, bytes);
      const exported = (input as DeviceArray).allocation.exportForPeers();
      if (exported) return yield* ipc.send(stream, exported, address, bytes);
      yield* through("gpu", ({ array }, slot, size) =>
        ipc.send(stream, (array as DeviceArray).allocation.export(), slot, size),
      );
    }
  }

  [Symbol.dispose](): void {
    using stack = new DisposableStack();
    for (const owned of [this.stream, ...this.#scratches.values()]) stack.use(owned);
  }
}
