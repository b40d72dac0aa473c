import { libmpi, MPI_ROOM } from "../../ffi/mpi";
import { progress, type Steps } from "../core/operation";
import { finalChecks, mpiError } from "./runtime";

/** Requests that nobody waits for any more. MPI may still use their buffers, so those are never let go. */
const abandoned: Requests[] = [];

finalChecks.push(() => (abandoned.every((each) => each.test()) ? undefined : "a failed MPI transfer never ended"));

const flag = new Int32Array(1);

/** Non-blocking MPI calls that are waited for together. */
export class Requests {
  /** Of the request that finished last. */
  readonly status = new Uint8Array(MPI_ROOM.MPI_Status);
  /** Whatever owns the memory that the calls use. */
  readonly keepsAlive: unknown;
  readonly #pending: { readonly name: string; readonly request: BigUint64Array }[] = [];

  constructor(keepsAlive: unknown) {
    this.keepsAlive = keepsAlive;
  }

  /** `call` starts the MPI function `name`, and returns its status. */
  start(name: string, call: (request: BigUint64Array) => number): this {
    const request = new BigUint64Array(1);
    const status = call(request);
    if (status !== 0) throw mpiError(name, status);
    this.#pending.push({ name, request });
    return this;
  }

  /** Whether all have finished. Testing one lets MPI move them all. */
  test(): boolean {
    while (this.#pending.length > 0) {
      const { name, request } = this.#pending[0]!;
      const status = libmpi.raw.MPI_Test(request, flag, this.status);
      if (status === 0 && flag[0] === 0) return false;
      this.#pending.shift();
      progress.count++;
      if (status !== 0) throw mpiError(name, status);
    }
    return true;
  }

  *wait(): Steps {
    try {
      while (!this.test()) yield;
    } finally {
      // Only a receive can be taken back.
      for (const { name, request } of this.#pending) if (name === "MPI_Irecv") libmpi.raw.MPI_Cancel(request);
      if (this.#pending.length > 0) abandoned.push(this);
    }
  }
}
