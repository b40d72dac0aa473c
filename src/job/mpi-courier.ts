import { libmpi, MPI_ROOM } from "../../ffi/mpi";
import { readInt, stableAddressOf } from "../../ffi/struct";
import { nap } from "../host/wait";
import type { MpiHandle } from "../mpi/handle";
import { Requests } from "../mpi/requests";
import { finalChecks, mpi } from "../mpi/runtime";
import type { Courier } from "./mail";

/** How long a rank that has seen a failure waits at exit for the others, one of which may be stuck for good. */
const PARTING_MS = 10_000;

/** Mail through MPI. It never knows of a death: MPI's launchers end the whole job for one. */
export class MpiCourier implements Courier {
  readonly #handle: MpiHandle;
  readonly #status = new Int32Array(MPI_ROOM.MPI_Status / 4);
  readonly #flag = new Int32Array(1);
  readonly #sentTo: Int32Array;
  #received = 0;
  #hasSeenFailure = false;
  #sending: Requests[] = [];

  /** Takes over the handle. */
  constructor(handle: MpiHandle) {
    this.#handle = handle;
    this.#sentTo = new Int32Array(handle.size);
    finalChecks.push(() => (this.#drain() ? undefined : "some ranks did not reach their exit after a failure"));
  }

  send(to: readonly number[], message: Uint8Array): void {
    const { comm, constants } = this.#handle;
    const [requests, address] = [new Requests(message), stableAddressOf(message)];
    for (const rank of to) {
      requests.start("MPI_Isend", (request) =>
        libmpi.raw.MPI_Isend(address, message.length, constants.MPI_BYTE, rank, 0, comm, request),
      );
      this.#sentTo[rank]!++;
    }
    this.#sending.push(requests);
    this.isFlushed();
  }

  isFlushed(): boolean {
    if (this.#sending.length > 0) this.#sending = this.#sending.filter((requests) => !requests.test());
    return this.#sending.length === 0;
  }

  receive(): { from: number; message: Uint8Array } | undefined {
    const { comm, constants } = this.#handle;
    mpi.MPI_Iprobe(constants.MPI_ANY_SOURCE, 0, comm, this.#flag, this.#status);
    if (this.#flag[0] === 0) return undefined;
    const from = this.#status[constants.MPI_SOURCE / 4]!;
    const message = new Uint8Array(readInt((out) => mpi.MPI_Get_count(this.#status, constants.MPI_BYTE, out)));
    mpi.MPI_Recv(message, message.length, constants.MPI_BYTE, from, 0, comm, this.#status);
    this.#received++;
    return { from, message };
  }

  fateOf(): undefined {}

  noteFailure(): void {
    this.#hasSeenFailure = true;
  }

  /** MPI must not be finalized with messages under way, so ranks add up what was sent to each, and take it all. */
  #drain(): boolean {
    const { comm, constants, rank } = this.#handle;
    const { MPI_IN_PLACE, MPI_INT32_T, MPI_SUM } = constants;
    const totals = this.#sentTo;
    const sum = new Requests(totals).start("MPI_Iallreduce", (request) =>
      libmpi.raw.MPI_Iallreduce(
        MPI_IN_PLACE,
        stableAddressOf(totals),
        totals.length,
        MPI_INT32_T,
        MPI_SUM,
        comm,
        request,
      ),
    );
    const deadline = this.#hasSeenFailure ? performance.now() + PARTING_MS : Number.POSITIVE_INFINITY;
    while (!(sum.test() && totals[rank] === (this.#received | 0) && this.isFlushed())) {
      if (performance.now() > deadline) return false;
      if (!this.receive()) nap();
    }
    return true;
  }
}
