import type { Steps } from "../../core/operation";
import { KiB, MiB, roundDown } from "../../core/size";
import { DeviceArray, type Export, type MemoryOps, onDemand, type Reference, type Stream } from "../../cuda/internal";
import type { GpuTransfers } from "../p2p/gpu";
import type { GpuChannel } from "../transport";
import { FLAG } from "./flag-layout";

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
  /** By the kind of flag, what raises the peer's or waits for this rank's. */
  readonly #operations: MemoryOps[] = [];
  /** The receiver's memory, or the sender's mapping of it. */
  #inbox: (Disposable & { readonly address: number }) | undefined;
  #pushes = 0;
  /** Where the last message went. Flags are used again, so messages keep their order. */
  #stream: Stream | undefined;

  constructor(transfers: GpuTransfers) {
    const { members, ring } = transfers.gpu.control;
    this.#transfers = transfers;
    this.#peer = members.localRankOf(transfers.connection.peer);
    this.#slotBytes = roundDown(Math.min(INBOX_BYTES, ALL_INBOXES_BYTES / ring.size) / SLOTS, KiB);
  }

  move(array: unknown, address: number, bytes: number, stream: Stream): Steps {
    const transfers = this.#transfers;
    const { sends } = transfers.connection;
    if (stream !== this.#stream && this.#stream?.closed === false) stream.waitFor(this.#stream);
    this.#stream = stream;
    if (bytes <= this.#slotBytes)
      return sends ? this.#push(address, bytes, stream) : this.#take(address, bytes, stream);
    if (!sends) return this.#fetch(address, bytes, stream);
    const exported = (array as DeviceArray).allocation.exportForPeers();
    if (exported) return this.#offer(exported, address, bytes, stream);
    return transfers.through(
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

  *#push(address: number, bytes: number, stream: Stream): Steps {
    const { connection, gpu } = this.#transfers;
    if (!this.#inbox) {
      const reference = yield* connection.receiveControl<Reference>();
      this.#inbox = gpu.memoryOf(connection.peer, reference).hold(reference);
    }
    const number = this.#pushes++;
    const slot = number % SLOTS;
    if (number >= SLOTS) {
      yield* connection.until(() => ((number - gpu.flags.load(FLAG.taken, this.#peer)) | 0) < SLOTS);
      this.#wait(FLAG.emptied[slot]!, stream);
    }
    stream.copy(this.#inbox.address + slot * this.#slotBytes, address, bytes);
    this.#raise(FLAG.filled[slot]!, stream);
    yield* connection.sendControl(null);
  }

  *#take(address: number, bytes: number, stream: Stream): Steps {
    const { connection, gpu } = this.#transfers;
    if (!this.#inbox) {
      const inbox = DeviceArray.scratch(gpu.device, SLOTS * this.#slotBytes);
      this.#inbox = inbox;
      yield* connection.sendControl(inbox.allocation.export().reference);
    }
    const slot = this.#pushes++ % SLOTS;
    yield* connection.receiveControl();
    this.#wait(FLAG.filled[slot]!, stream);
    stream.copy(address, this.#inbox.address + slot * this.#slotBytes, bytes);
    this.#raise(FLAG.emptied[slot]!, stream);
    gpu.flags.store(FLAG.taken, this.#peer, this.#pushes);
  }

  /** Sends all or the next part of a transfer, from within an export. */
  *#offer(from: Pick<Export, "reference" | "value">, address: number, bytes: number, stream: Stream): Steps {
    const { connection } = this.#transfers;
    this.#raise(FLAG.offered, stream);
    yield* connection.sendControl({
      reference: from.reference,
      offset: address - from.value,
      bytes,
    } satisfies ExportedRange);
    yield* connection.receiveControl();
    this.#wait(FLAG.fetched, stream);
  }

  *#fetch(address: number, total: number, stream: Stream): Steps {
    const { connection, gpu } = this.#transfers;
    for (let done = 0; done < total; ) {
      const { reference, offset, bytes } = yield* connection.receiveControl<ExportedRange>();
      const source = gpu.memoryOf(connection.peer, reference).addressOf(reference.slot, reference.generation);
      this.#wait(FLAG.offered, stream);
      stream.copy(address + done, source + offset, bytes);
      this.#raise(FLAG.fetched, stream);
      yield* connection.sendControl(null);
      done += bytes;
    }
  }

  #raise(kind: number, stream: Stream): void {
    const { flags, control } = this.#transfers.gpu;
    this.#operations[kind] ??= memoryOps([flags.addressOf(kind, this.#peer, control.ring.rank)], []);
    this.#operations[kind].enqueue(stream);
  }

  #wait(kind: number, stream: Stream): void {
    const { flags, control } = this.#transfers.gpu;
    this.#operations[kind] ??= memoryOps([], [flags.addressOf(kind, control.ring.rank, this.#peer)]);
    this.#operations[kind].enqueue(stream);
  }
}

const memoryOps = (raised: number[], awaited: number[]): MemoryOps =>
  new (onDemand.memoryOps().MemoryOps)(raised, awaited);
