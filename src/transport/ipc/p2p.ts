import type { Steps } from "../../core/operation";
import { KiB, MiB, roundDown } from "../../core/size";
import { DeviceArray, type Export, type Reference, type Stream } from "../../cuda/internal";
import { zeroed } from "../../cuda/kernels/peers";
import type { GpuTransfers } from "../p2p/gpu";
import type { GpuChannel } from "../transport";
import { FLAG } from "./flag-layout";
import { COUNTS_BYTES, KernelLegs, type Legs, StreamLegs } from "./legs";

const SLOTS = FLAG.filled.length;
/** The most that one sender's inbox takes on a rank, and that all do. */
const [INBOX_BYTES, ALL_INBOXES_BYTES] = [2 * MiB, 8 * MiB];

interface ExportedRange {
  readonly reference: Reference;
  readonly offset: number;
  readonly bytes: number;
}

/**
 * Transfers from one rank to another on the same machine. The sender pushes a short message into a slot of the
 * receiver's inbox, and goes on. The receiver copies a long one from the sender's mapped memory.
 *
 * A stream is told to wait for a flag only once the peer has enqueued its raising, so transfers cannot deadlock.
 */
export class IpcChannel implements GpuChannel {
  readonly takesAnyStream = true;
  readonly #slotBytes: number;
  readonly #transfers: GpuTransfers;
  /** The other end's number on the machine. */
  readonly #peer: number;
  #legs: Legs;
  /** The receiver's memory, or the sender's mapping of it. */
  #inbox: (Disposable & { readonly address: number }) | undefined;
  #pushes = 0;
  /** Where the last message went. Flags are used again, so messages keep their order. */
  #stream: Stream | undefined;

  constructor(transfers: GpuTransfers) {
    const { members, ring } = transfers.gpu.control;
    this.#transfers = transfers;
    this.#peer = members.localRankOf(transfers.connection.peer);
    this.#legs = new StreamLegs(transfers.gpu, this.#peer);
    this.#slotBytes = roundDown(Math.min(INBOX_BYTES, ALL_INBOXES_BYTES / ring.size) / SLOTS, KiB);
  }

  *move(array: unknown, address: number, bytes: number, stream: Stream, isFollowed?: () => boolean): Steps {
    const transfers = this.#transfers;
    const { sends } = transfers.connection;
    const isShort = bytes <= this.#slotBytes;
    if (stream !== this.#stream && this.#stream?.closed === false) stream.waitFor(this.#stream);
    this.#stream = stream;
    if (!this.#inbox && (isShort || transfers.maxBlocks > 0)) yield* this.#open();
    if (!sends) return yield* isShort ? this.#take(address, bytes, stream) : this.#fetch(address, bytes, stream);
    if (isShort) return yield* this.#push(address, bytes, stream, isFollowed);
    const exported = (array as DeviceArray).allocation.exportForPeers();
    if (exported) return yield* this.#offer(exported, address, bytes, stream, isFollowed);
    yield* transfers.through(
      "gpu",
      address,
      bytes,
      (scratch, slot, size) => this.#offer((scratch.array as DeviceArray).allocation.export(), slot, size, stream),
      stream,
    );
  }

  close(): void {
    this.#inbox?.[Symbol.dispose]();
  }

  /** Behind its slots, an inbox has the counts of kernels that wait. */
  *#open(): Steps {
    const { connection, gpu, maxBlocks } = this.#transfers;
    const bytes = SLOTS * this.#slotBytes;
    if (connection.sends) {
      const reference = yield* connection.receiveControl<Reference>();
      this.#inbox = gpu.memoryOf(connection.peer, reference).hold(reference);
    } else {
      const inbox = maxBlocks > 0 ? zeroed(gpu.device, bytes + COUNTS_BYTES) : DeviceArray.scratch(gpu.device, bytes);
      this.#inbox = inbox;
      yield* connection.sendControl(inbox.allocation.export().reference);
    }
    if (maxBlocks > 0) this.#legs = yield* KernelLegs.open(gpu, this.#inbox.address + bytes, maxBlocks);
  }

  *#push(address: number, bytes: number, stream: Stream, isFollowed?: () => boolean): Steps {
    const { connection, gpu } = this.#transfers;
    const number = this.#pushes++;
    const slot = number % SLOTS;
    const awaits = number >= SLOTS ? FLAG.emptied[slot] : undefined;
    if (number >= SLOTS) yield* connection.until(() => ((number - gpu.flags.load(FLAG.taken, this.#peer)) | 0) < SLOTS);
    const copies = [this.#inbox!.address + slot * this.#slotBytes, address, bytes] as const;
    yield* this.#legs.enqueueSend(stream, { awaits, copies, raises: FLAG.filled[slot]! }, isFollowed);
    yield* connection.sendControl(null);
  }

  *#take(address: number, bytes: number, stream: Stream): Steps {
    const { connection, gpu } = this.#transfers;
    const slot = this.#pushes++ % SLOTS;
    yield* connection.receiveControl();
    const copies = [address, this.#inbox!.address + slot * this.#slotBytes, bytes] as const;
    this.#legs.enqueue(stream, { awaits: FLAG.filled[slot], copies, raises: FLAG.emptied[slot]! });
    gpu.flags.store(FLAG.taken, this.#peer, this.#pushes);
  }

  /** Sends all or the next part of a transfer, from within an export. */
  *#offer(
    from: Pick<Export, "reference" | "value">,
    address: number,
    bytes: number,
    stream: Stream,
    isFollowed?: () => boolean,
  ): Steps {
    const { connection } = this.#transfers;
    yield* this.#legs.enqueueSend(stream, { raises: FLAG.offered }, isFollowed);
    yield* connection.sendControl({
      reference: from.reference,
      offset: address - from.value,
      bytes,
    } satisfies ExportedRange);
    yield* connection.receiveControl();
    this.#legs.enqueue(stream, { awaits: FLAG.fetched });
  }

  *#fetch(address: number, total: number, stream: Stream): Steps {
    const { connection, gpu } = this.#transfers;
    for (let done = 0; done < total; ) {
      const { reference, offset, bytes } = yield* connection.receiveControl<ExportedRange>();
      const source = gpu.memoryOf(connection.peer, reference).addressOf(reference.slot, reference.generation);
      const copies = [address + done, source + offset, bytes] as const;
      this.#legs.enqueue(stream, { awaits: FLAG.offered, copies, raises: FLAG.fetched });
      yield* connection.sendControl(null);
      done += bytes;
    }
  }
}
