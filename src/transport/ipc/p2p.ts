import type { Steps } from "../../core/operation";
import type { Export } from "../../cuda/ipc/export";
import type { Reference } from "../../cuda/ipc/table";
import { MemoryOps } from "../../cuda/memory-ops";
import type { Stream } from "../../cuda/stream";
import type { GpuRank } from "../gpu-rank";
import type { PeerConnection } from "../p2p/peer-connection";
import { FLAG } from "./flag-layout";

interface ExportedRange {
  readonly reference: Reference;
  readonly offset: number;
  readonly bytes: number;
}

/**
 * Transfers from one rank to another on the same machine: the receiver copies from the sender's mapped memory.
 *
 * A stream is told to wait for a flag only once the peer has enqueued its raising, so transfers cannot deadlock.
 */
export class IpcP2pChannel {
  readonly #gpu: GpuRank;
  readonly #connection: PeerConnection;
  readonly #raise: MemoryOps;
  readonly #await: MemoryOps;

  constructor(gpu: GpuRank, connection: PeerConnection) {
    const { flags, control } = gpu;
    const [own, peer] = [control.ring.rank, control.members.localRankOf(connection.peer)];
    const [raised, awaited] = connection.sends ? [FLAG.offered, FLAG.fetched] : [FLAG.fetched, FLAG.offered];
    this.#gpu = gpu;
    this.#connection = connection;
    this.#raise = new MemoryOps([flags.addressOf(raised, peer, own)], []);
    this.#await = new MemoryOps([], [flags.addressOf(awaited, own, peer)]);
  }

  /** Sends all or the next part of a transfer, from within an export. */
  *send(
    stream: Stream,
    { reference, value }: Pick<Export, "reference" | "value">,
    address: number,
    bytes: number,
  ): Steps {
    this.#raise.enqueue(stream);
    yield* this.#connection.sendControl({ reference, offset: address - value, bytes } satisfies ExportedRange);
    yield* this.#connection.receiveControl();
    this.#await.enqueue(stream);
  }

  *receive(stream: Stream, address: number, total: number): Steps {
    for (let done = 0; done < total; ) {
      const { reference, offset, bytes } = yield* this.#connection.receiveControl<ExportedRange>();
      const source = this.#gpu
        .memoryOf(this.#connection.peer, reference)
        .addressOf(reference.slot, reference.generation);
      this.#await.enqueue(stream);
      stream.copy(address + done, source + offset, bytes);
      this.#raise.enqueue(stream);
      yield* this.#connection.sendControl(null);
      done += bytes;
    }
  }
}
