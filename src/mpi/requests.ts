import { libmpi, MPI_ROOM, mpiAbi } from "../../ffi/mpi";
import { progress } from "../core/operation";
import { mpiError } from "./runtime";

/** What MPI may use until the process ends: calls that nobody waits for any more cannot all be taken back. */
const parked: unknown[] = [];

const flag = new Int32Array(1);
const ignoredStatus = new Uint8Array(MPI_ROOM.MPI_Status);

/** Where non-blocking calls are started. */
export interface Starter<R> {
  /** Where the next call is to put its request. */
  readonly next: BigUint64Array;
  /** Takes over that request, given the status that the MPI function `name` returned. */
  add(name: string, status: number): R;
}

/** Non-blocking MPI calls that are waited for together. */
export class Requests implements Starter<Requests> {
  next = new BigUint64Array(1);
  readonly #keepsAlive: unknown;
  readonly #pending: { readonly name: string; readonly request: BigUint64Array }[] = [];

  /** `keepsAlive` owns the memory that the calls use, if the collector would otherwise free it. */
  constructor(keepsAlive?: unknown) {
    this.#keepsAlive = keepsAlive;
  }

  add(name: string, status: number): this {
    if (status !== 0) throw mpiError(name, status);
    this.#pending.push({ name, request: this.next });
    this.next = new BigUint64Array(1);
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
  readonly next = new BigUint64Array(1);
  readonly #nextWords = new Int32Array(this.next.buffer);
  readonly #owners: Pooled[] = [];
  /** A request is an int in MPICH, and a pointer elsewhere. */
  readonly #words = mpiAbi() === "mpich" ? 1 : 2;
  #requests = new Int32Array();
  #indices = new Int32Array();
  #statuses = new Uint8Array();

  add(name: string, status: number): Pooled {
    if (status !== 0) throw mpiError(name, status);
    const count = this.#owners.length;
    if (count === this.#indices.length) {
      const requests = new Int32Array(2 * (count + 32) * this.#words);
      requests.set(this.#requests);
      this.#requests = requests;
      this.#indices = new Int32Array(2 * (count + 32));
      this.#statuses = new Uint8Array(2 * (count + 32) * MPI_ROOM.MPI_Status);
    }
    for (let word = 0; word < this.#words; word++) this.#requests[count * this.#words + word] = this.#nextWords[word]!;
    this.#owners.push({ name, isDone: false });
    return this.#owners[count]!;
  }

  poll(): void {
    const owners = this.#owners;
    if (owners.length === 0) return;
    // Unlike MPI_Testsome, MPI_Test looks again after it has polled, which saves a short message a turn.
    const isOne = owners.length === 1;
    this.#indices[0] = 0;
    const status = isOne
      ? libmpi.raw.MPI_Test(this.#requests, flag, this.#statuses)
      : libmpi.raw.MPI_Testsome(owners.length, this.#requests, flag, this.#indices, this.#statuses);
    if (flag[0]! > 0) this.#remove(flag[0]!);
    if (status !== 0) throw mpiError(isOne ? "MPI_Test" : "MPI_Testsome", status);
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
