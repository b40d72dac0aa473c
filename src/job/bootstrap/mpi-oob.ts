import { MPI_ROOM } from "../../../ffi/mpi";
import { readInt, stableAddressOf } from "../../../ffi/struct";
import { progress } from "../../core/operation";
import { LEDGER, openLedger } from "../../mpi/ending";
import type { MpiHandle } from "../../mpi/handle";
import { Requests } from "../../mpi/requests";
import { mpi } from "../../mpi/runtime";
import type { OobTransport } from "./oob";

/** Out-of-band messages through MPI. It never knows of a death: MPI's launchers end the whole job for one. */
export class MpiOob implements OobTransport {
  readonly #handle: MpiHandle;
  readonly #status = new Int32Array(MPI_ROOM.MPI_Status / 4);
  readonly #flag = new Int32Array(1);
  readonly #ledger: Int32Array;
  /** For each rank, in order. Only the first is tested, as a busy rank may have very many to receive. */
  readonly #sending = new Map<number, Requests[]>();

  /** Takes over the handle. */
  constructor(handle: MpiHandle) {
    this.#handle = handle;
    this.#ledger = openLedger(handle.comm, handle.size);
  }

  send(to: readonly number[], message: Uint8Array): void {
    const address = stableAddressOf(message);
    for (const rank of to) {
      const requests = new Requests(message);
      this.#handle.send(requests, address, message.length, rank, 0);
      this.#ledger[LEDGER.sentTo + rank]!++;
      this.#sending.getOrInsertComputed(rank, () => []).push(requests);
    }
    this.isFlushed();
  }

  isFlushed(): boolean {
    // A wait that asks its peers what they called has not moved for that, and its deadline must stand.
    const { count } = progress;
    for (const [rank, queue] of this.#sending) {
      while (queue[0]?.test()) queue.shift();
      if (queue.length === 0) this.#sending.delete(rank);
    }
    progress.count = count;
    return this.#sending.size === 0;
  }

  receive(): { from: number; message: Uint8Array } | undefined {
    const { comm, constants } = this.#handle;
    // The process is exiting over this Worker, and its main thread has taken MPI. Every wait comes by here.
    if (Atomics.load(this.#ledger, LEDGER.isClosed)) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
    // A probe takes in what has arrived only after it has looked.
    if (!this.#probe() && !this.#probe()) return undefined;
    const from = this.#status[constants.MPI_SOURCE / 4]!;
    const message = new Uint8Array(readInt((out) => mpi.MPI_Get_count(this.#status, constants.MPI_BYTE, out)));
    mpi.MPI_Recv(message, message.length, constants.MPI_BYTE, from, 0, comm, this.#status);
    this.#ledger[LEDGER.received]!++;
    return { from, message };
  }

  exitReasonOf(): undefined {}

  noteFailure(): void {
    this.#ledger[LEDGER.hasSeenFailure] = 1;
  }

  #probe(): boolean {
    const { comm, constants } = this.#handle;
    mpi.MPI_Iprobe(constants.MPI_ANY_SOURCE, 0, comm, this.#flag, this.#status);
    return this.#flag[0] !== 0;
  }
}
