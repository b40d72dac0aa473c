import { libmpi, type MpiConstants } from "../../ffi/mpi";
import { readAddress, readInt } from "../../ffi/struct";
import type { Starter } from "./requests";
import { mpi, startMpi } from "./runtime";

/** MPI counts in ints. */
export const MAX_COUNT = 2 ** 31 - 1;

/** How MPI reaches another rank. */
export interface MpiPeer {
  readonly handle: MpiHandle;
  readonly rank: number;
  readonly tag?: number;
}

/** Owns an `MPI_Comm`. */
export class MpiHandle {
  readonly constants: MpiConstants;
  readonly comm: number;
  readonly rank: number;
  readonly size: number;

  /** Starts MPI. */
  static world(): MpiHandle {
    const constants = startMpi();
    return new MpiHandle(constants, constants.MPI_COMM_WORLD);
  }

  private constructor(constants: MpiConstants, comm: number) {
    this.constants = constants;
    this.comm = comm;
    this.rank = readInt((out) => mpi.MPI_Comm_rank(comm, out));
    this.size = readInt((out) => mpi.MPI_Comm_size(comm, out));
  }

  /** Blocks until every rank has called it. A rank with no colour gets nothing. */
  split(color: number | undefined, key: number): MpiHandle | undefined {
    const comm = readAddress((out) => mpi.MPI_Comm_split(this.comm, color ?? this.constants.MPI_UNDEFINED, key, out));
    return color === undefined ? undefined : new MpiHandle(this.constants, comm);
  }

  /** These ranks, in this order. It blocks until they have called it, and the others need not. It uses tag 0. */
  among(ranks: readonly number[]): MpiHandle {
    const all = readAddress((out) => mpi.MPI_Comm_group(this.comm, out));
    const some = readAddress((out) => mpi.MPI_Group_incl(all, ranks.length, Int32Array.from(ranks), out));
    const comm = readAddress((out) => mpi.MPI_Comm_create_group(this.comm, some, 0, out));
    for (const group of [all, some]) mpi.MPI_Group_free(BigUint64Array.of(BigInt(group)));
    return new MpiHandle(this.constants, comm);
  }

  /** The same ranks, with messages of their own. */
  duplicate(): MpiHandle {
    return this.split(0, this.rank)!;
  }

  /** Starts sending memory that is bunccl's own. A send that `confirms` finishes only once its receive has started. */
  send<R>(requests: Starter<R>, address: number, bytes: number, to: number, tag: number, confirms = false): R {
    const { comm, constants } = this;
    return confirms
      ? requests.add(
          "MPI_Issend",
          libmpi.raw.MPI_Issend(address, bytes, constants.MPI_BYTE, to, tag, comm, requests.next),
        )
      : requests.add(
          "MPI_Isend",
          libmpi.raw.MPI_Isend(address, bytes, constants.MPI_BYTE, to, tag, comm, requests.next),
        );
  }

  receive<R>(requests: Starter<R>, address: number, bytes: number, from: number, tag: number): R {
    const status = libmpi.raw.MPI_Irecv(address, bytes, this.constants.MPI_BYTE, from, tag, this.comm, requests.next);
    return requests.add("MPI_Irecv", status);
  }

  /** No MPI waits for its peers in this. MPICH declines if a message was never received, and keeps the handle. */
  free(): void {
    if (this.comm === this.constants.MPI_COMM_WORLD || readInt(mpi.MPI_Finalized)) return;
    libmpi.raw.MPI_Comm_free(BigUint64Array.of(BigInt(this.comm)));
  }
}
