import { ON_GPU } from "../../core/call";
import type { Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/array";
import type { Stream } from "../../cuda/stream";
import type { GpuRank } from "../gpu-rank";
import { IpcMover } from "../ipc/p2p";
import { NcclMover } from "../nccl/p2p";
import type { Route } from "../select";
import { Scratch, stageTransfer } from "../staged/collectives";
import type { RankBuffers } from "../transport";
import type { Link } from "./peer-connection";

const SLOT_BYTES = 2 * MiB;

/**
 * The GPU's part in the transfers over one link. They run on a stream of their own, so that they neither hold up nor
 * wait for those over other links.
 */
export class GpuTransfers implements Disposable {
  readonly stream: Stream;
  readonly #gpu: GpuRank;
  readonly #link: Link;
  readonly #scratches = new Map<string, Scratch>();
  #ipc: IpcMover | undefined;
  #nccl: NcclMover | undefined;

  constructor(gpu: GpuRank, link: Link) {
    this.#gpu = gpu;
    this.#link = link;
    this.stream = gpu.device.createStream();
  }

  /** Enqueues one transfer on `stream`. One of a host array has finished when this does. */
  *move(route: Route, { input, inputAddress: address }: RankBuffers): Steps {
    const { stream } = this;
    const link = this.#link;
    this.#gpu.watch(stream);
    const { bytes, marks } = link.call;
    const through = (
      where: "pinned" | "gpu",
      move: (scratch: Scratch, slot: number, bytes: number) => Steps,
    ): Steps => {
      const scratch = this.#scratches.getOrInsertComputed(
        where,
        () => new Scratch(this.#gpu.device, where, 2, SLOT_BYTES),
      );
      return stageTransfer(scratch, stream, link.sends, address, bytes, (slot, size) => move(scratch, slot, size));
    };

    if (route === "staged") {
      yield* through("pinned", (scratch, slot, size) => link.moveScratch(slot, size, scratch));
    } else if (route === "mpi") {
      yield* through("gpu", function* (scratch, slot, size) {
        let hasMoved = false;
        try {
          yield* link.moveScratch(slot, size, scratch);
          hasMoved = true;
        } finally {
          if (!hasMoved) (scratch.array as DeviceArray).allocation.park();
        }
      });
    } else if (route === "nccl") {
      this.#nccl ??= new NcclMover(this.#gpu, link);
      const nccl = this.#nccl;
      yield* marks & ON_GPU
        ? nccl.move(stream, address, bytes)
        : through("gpu", (_, slot, size) => nccl.move(stream, slot, size));
    } else {
      this.#ipc ??= new IpcMover(this.#gpu, link);
      const ipc = this.#ipc;
      if (!link.sends) return yield* ipc.receive(stream, address, bytes);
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
