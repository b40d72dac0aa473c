import { libmpi, MPI_ROOM, mpiAbi } from "../../ffi/mpi";
import { progress } from "../core/operation";
import { mpiError } from "./runtime";

/** What MPI may use until the process ends: calls that nobody waits for any more cannot all be taken back. */
const parked: unknown[] = [];

const flag = new Int32Array(1);
const ignoredStatus = new Uint8Array(MPI_ROOM.MPI_Status);

/** Where non-blocking calls are started. */
export interface Starter<R> {
  /** `call` starts the MPI function `name`, and returns its status. */
  start(name: string, call: (request: BigUint64Array) => number): R;
}

/** Non-blocking MPI calls that are waited for together. */
export class Requests implements Starter<Requests> {
  readonly #keepsAlive: unknown;
  readonly #pending: { readonly name: string; readonly request: BigUint64Array }[] = [];

  /** `keepsAlive` owns the memory that the calls use, if the collector would otherwise free it. */
  constructor(keepsAlive?: unknown) {
    this.#keepsAlive = keepsAlive;
  }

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
      const status = libmpi.raw.MPI_Test(request, flag, ignoredStatus);
      if (status === 0 && flag[0] === 0) return false;
      this.#pending.shift();
      progress.count++;
      if (status !== 0) throw mpiError(name, status);
    }
    return true;
  }

  /** Only a receive can be taken back, and only before its message has come. */
  abandon(): void {
    for (const { name, request } of this.#pending) if (name === "MPI_Irecv") libmpi.raw.MPI_Cancel(request);
    if (this.#pending.length > 0) parked.push(this.#keepsAlive);
  }
}

/** One call of a pool. */
export interface Pooled {
  readonly name: string;
  isDone: boolean;
}

/** Many messages that finish in any order. Each test makes MPI poll its network, so they are all tested with one. */
export class RequestPool implements Starter<Pooled> {
  readonly #owners: Pooled[] = [];
  readonly #started = new BigUint64Array(1);
  readonly #startedWords = new Int32Array(this.#started.buffer);
  /** A request is an int in MPICH, and a pointer elsewhere. */
  readonly #words = mpiAbi() === "mpich" ? 1 : 2;
  #requests = new Int32Array();
  #indices = new Int32Array();
  #statuses = new Uint8Array();

  start(name: string, call: (request: BigUint64Array) => number): Pooled {
    const count = this.#owners.length;
    if (count === this.#indices.length) {
      const requests = new Int32Array(2 * (count + 32) * this.#words);
      requests.set(this.#requests);
      this.#requests = requests;
      this.#indices = new Int32Array(2 * (count + 32));
      this.#statuses = new Uint8Array(2 * (count + 32) * MPI_ROOM.MPI_Status);
    }
    const status = call(this.#started);
    if (status !== 0) throw mpiError(name, status);
    for (let word = 0; word < this.#words; word++)
      this.#requests[count * this.#words + word] = this.#startedWords[word]!;
    this.#owners.push({ name, isDone: false });
    return this.#owners[count]!;
  }

  poll(): void {
    const owners = this.#owners;
    if (owners.length === 0) return;
    // Unlike MPI_Testsome, MPI_Test looks again after it has polled, which saves a short message a turn.
    const name = owners.length === 1 ? "MPI_Test" : "MPI_Testsome";
    this.#indices[0] = 0;
    const status =
      name === "MPI_Test"
        ? libmpi.raw.MPI_Test(this.#requests, flag, this.#statuses)
        : libmpi.raw.MPI_Testsome(owners.length, this.#requests, flag, this.#indices, this.#statuses);
    if (flag[0]! > 0) this.#remove(flag[0]!);
    if (status !== 0) throw mpiError(name, status);
  }

  /** Gives up on the messages that have not finished, and returns whether there were any. */
  abandon(): boolean {
    if (this.#owners.length === 0) return false;
    for (const [index, { name }] of this.#owners.splice(0).entries())
      if (name === "MPI_Irecv") libmpi.raw.MPI_Cancel(this.#requests.subarray(index * this.#words));
    return true;
  }

  /** The last request takes the place of each that has finished, from the back. */
  #remove(finished: number): void {
    const owners = this.#owners;
    const words = this.#words;
    if (finished > 1) this.#indices.subarray(0, finished).sort();
    for (let i = finished - 1; i >= 0; i--) {
      const index = this.#indices[i]!;
      const last = owners.length - 1;
      owners[index]!.isDone = true;
      for (let word = 0; word < words; word++)
        this.#requests[index * words + word] = this.#requests[last * words + word]!;
      owners[index] = owners[last]!;
      owners.pop();
    }
  }
}
