import type { Steps } from "../../core/operation";
import type { Export } from "../../cuda/ipc/export";
import type { Reference } from "../../cuda/ipc/table";
import { MemoryOps } from "../../cuda/memory-ops";
import type { Stream } from "../../cuda/stream";
import type { GpuRank } from "../gpu-rank";
import type { Link } from "../p2p/peer-connection";
import { FLAG } from "./flag-layout";

interface Offer {
  readonly reference: Reference;
  readonly offset: number;
  readonly bytes: number;
}

/**
 * Transfers from one rank to another on the same machine: the receiver copies from the sender's mapped memory.
 *
 * A stream is told to wait for a flag only once the peer has enqueued its raising, so transfers cannot deadlock.
 */
export class IpcMover {
  readonly #gpu: GpuRank;
  readonly #link: Link;
  readonly #raise: MemoryOps;
  readonly #await: MemoryOps;

  constructor(gpu: GpuRank, link: Link) {
    const { flags, control } = gpu;
    const [own, peer] = [control.board.rank, control.members.localRankOf(link.peer)];
    const [raised, awaited] = link.sends ? [FLAG.offered, FLAG.fetched] : [FLAG.fetched, FLAG.offered];
    this.#gpu = gpu;
    this.#link = link;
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
    yield* this.#link.tell({ reference, offset: address - value, bytes } satisfies Offer);
    yield* this.#link.hear();
    this.#await.enqueue(stream);
  }

  *receive(stream: Stream, address: number, total: number): Steps {
    for (let done = 0; done < total; ) {
      const { reference, offset, bytes } = yield* this.#link.hear<Offer>();
      const source = this.#gpu.memoryOf(this.#link.peer, reference).addressOf(reference.slot, reference.generation);
      this.#await.enqueue(stream);
      stream.copy(address + done, source + offset, bytes);
      this.#raise.enqueue(stream);
      yield* this.#link.tell(null);
      done += bytes;
    }
  }
}
