import { type Pointer, read } from "bun:ffi";
import { mpiConstants } from "../../ffi/mpi";
import { readAddress } from "../../ffi/struct";
import { type Network, type Pending, TAG } from "../core/network";
import { KiB } from "../core/size";
import type { MpiHandle } from "./handle";
import { RequestPool } from "./requests";
import { mpi } from "./runtime";

let lastTag: number | undefined;

function readLastTag(): number {
  const { MPI_COMM_WORLD, MPI_TAG_UB } = mpiConstants();
  return read.i32(
    readAddress((out) => mpi.MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, out, new Int32Array(1))) as Pointer,
  );
}

export class MpiNetwork implements Network {
  readonly dataTags: number;
  /** Open MPI's limit over TCP, less its header. */
  readonly eagerBytes = 64 * KiB - 128;
  readonly #handle: MpiHandle;
  readonly #pool = new RequestPool();

  constructor(handle: MpiHandle) {
    lastTag ??= readLastTag();
    this.dataTags = lastTag - TAG.data;
    this.#handle = handle;
  }

  send(address: number, bytes: number, to: number, tag: number, confirms?: boolean): Pending {
    return this.#handle.send(this.#pool, address, bytes, to, tag, confirms);
  }

  receive(address: number, bytes: number, from: number, tag: number): Pending {
    return this.#handle.receive(this.#pool, address, bytes, from, tag);
  }

  poll(): void {
    this.#pool.poll();
  }

  abandon(): boolean {
    return this.#pool.abandon();
  }
}
