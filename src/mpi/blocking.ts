import { libc } from "../../ffi/libc";
import { mpiAbi } from "../../ffi/mpi";
import type { Buffers } from "../core/bind";
import { type Call, type DataCollective, REDUCES, SCATTERS, UNEVEN, unhandled } from "../core/call";
import { ELEMENT_TYPES, type TypedArray } from "../core/element";
import { BuncclError, usageError } from "../core/error";
import { OPERATORS } from "../core/operator";
import { mpiCollectives } from "./collectives";
import { MAX_COUNT, type MpiHandle } from "./handle";
import { allReductions, datatypes, type NativeReduction } from "./reductions";
import { mpi, mpiLibrary } from "./runtime";
import { HostWorkspace } from "./workspace";

type Reducing = "allReduce" | "reduce" | "reduceScatter";

/**
 * Each collective as the one blocking call that a C program would make, so that its peers may be in any language.
 * What MPI lacks, no such peer can ask for, so that is built from messages on a communicator of its own.
 */
export class BlockingCollectives {
  /** By element type and then operator, those that need no check of their input. */
  readonly trusted: (NativeReduction | undefined)[][];
  readonly #handle: MpiHandle;
  readonly #datatypes: number[];
  readonly #reductions: (NativeReduction | undefined)[][];
  #spare: { readonly handle: MpiHandle; readonly run: ReturnType<typeof mpiCollectives> } | undefined;

  constructor(handle: MpiHandle) {
    this.#handle = handle;
    this.#datatypes = datatypes(handle.constants);
    this.#reductions = allReductions(handle.constants);
    this.trusted = this.#reductions.map((byOperator, id) =>
      byOperator.map((native, op) => (native && misorders(native, id, op) ? undefined : native)),
    );
  }

  /** With `hasCounts` it takes the form that has them, even if they are all the same. */
  run(call: Call, buffers: Buffers, hasCounts: boolean): void {
    const { rank, size } = this.#handle;
    const reduction = this.#reductions[call.type.id]![call.op];
    const { name } = call;
    const isAllToAll = name === "allToAll";
    let longest = call.wholeBytes / call.type.bytes;
    if (call.flags & UNEVEN) {
      const [sent, received] = [endOf(call, rank, true), endOf(call, rank, false)];
      // The other collectives' counts are the same on all ranks, which so all take one way.
      longest = isAllToAll ? Math.max(sent, received) : endOf(call, call.root, call.has(SCATTERS));
      if (isAllToAll && longest > MAX_COUNT)
        throw usageError(`MPI_Alltoallv takes at most ${MAX_COUNT} elements on each rank. Use init() for more.`);
    }
    if (longest > MAX_COUNT || (call.has(REDUCES) && !reduction)) {
      this.#compose(call, buffers);
    } else if (name === "allReduce" || name === "reduce" || name === "reduceScatter") {
      const isMisordered = size > 1 && !this.trusted[call.type.id]![call.op] && hasTopBit(buffers.input as TypedArray);
      this.#reduce(name, call, reduction!, buffers, hasCounts);
      if (isMisordered) throw misorderedError(call);
    } else {
      this.#move(name, call, buffers, hasCounts);
    }
  }

  close(): void {
    this.#spare?.handle.free();
  }

  #compose(call: Call, buffers: Buffers): void {
    if (!this.#spare) {
      const handle = this.#handle.duplicate();
      this.#spare = { handle, run: mpiCollectives(handle, new HostWorkspace()) };
    }
    // MPI yields the CPU by itself, where it has been set to.
    for (const _ of this.#spare.run(call, buffers));
  }

  #reduce(name: Reducing, call: Call, { datatype, op }: NativeReduction, buffers: Buffers, hasCounts: boolean): void {
    const { comm, rank, constants } = this.#handle;
    const { inputAddress: input, outputAddress: output } = buffers;
    const { count, root } = call;
    const from = input === output ? constants.MPI_IN_PLACE : input;
    if (name === "allReduce") {
      mpi.MPI_Allreduce(from, output, count, datatype, op, comm);
    } else if (name === "reduce") {
      // MPICH 4.0 crashes in place, unless the root is rank 0.
      const copies = rank === root && input === output && root !== 0 && count > 0 && mpiAbi() === "mpich";
      const source = copies ? copyOf(input, call.bytes) : rank === root ? from : input;
      mpi.MPI_Reduce(source, rank === root ? output : 0, count, datatype, op, root, comm);
    } else {
      name satisfies "reduceScatter";
      // In place, MPI would leave the result at the start of the input, and all ranks would have to ask for that.
      const bytes = call.bytesBetween(rank, rank);
      const apart = output === input + call.inputOffset(rank, rank) ? new Uint8Array(bytes + 1) : undefined;
      if (hasCounts) mpi.MPI_Reduce_scatter(input, apart ?? output, sideOf(call, rank, true)[0], datatype, op, comm);
      else mpi.MPI_Reduce_scatter_block(input, apart ?? output, count, datatype, op, comm);
      if (apart && bytes > 0) libc.raw.memcpy(output, apart, bytes);
    }
  }

  #move(name: Exclude<DataCollective, Reducing>, call: Call, buffers: Buffers, hasCounts: boolean): void {
    const { inputAddress: input, outputAddress: output } = buffers;
    const { comm, rank, constants } = this.#handle;
    const { count, root } = call;
    const type = this.#datatypes[call.type.id]!;
    if (name === "broadcast") {
      mpi.MPI_Bcast(rank === root ? input : output, call.count, type, root, comm);
      if (rank === root && input !== output) libc.raw.memcpy(output, input, call.bytes);
      return;
    }
    if (name === "allToAll") {
      if (!hasCounts) mpi.MPI_Alltoall(input, count, type, output, count, type, comm);
      else
        mpi.MPI_Alltoallv(input, ...sideOf(call, rank, true), type, output, ...sideOf(call, rank, false), type, comm);
      return;
    }
    const hasWhole = call.sends(rank) && call.receives(rank);
    const isInPlace = hasWhole && input + call.inputOffset(rank, rank) === output + call.outputOffset(rank, rank);
    const block = isInPlace ? constants.MPI_IN_PLACE : name === "scatter" ? output : input;
    if (name === "scatter") {
      const own = call.bytesBetween(root, rank) / call.type.bytes;
      if (hasCounts) mpi.MPI_Scatterv(input, ...sideOf(call, root, true), type, block, own, type, root, comm);
      else mpi.MPI_Scatter(input, count, type, block, count, type, root, comm);
      return;
    }
    const own = call.bytesBetween(rank, root) / call.type.bytes;
    if (name === "gather") {
      if (hasCounts) mpi.MPI_Gatherv(block, own, type, output, ...sideOf(call, root, false), type, root, comm);
      else mpi.MPI_Gather(block, count, type, output, count, type, root, comm);
    } else if (name === "allGather") {
      if (hasCounts) mpi.MPI_Allgatherv(block, own, type, output, ...sideOf(call, root, false), type, comm);
      else mpi.MPI_Allgather(block, count, type, output, count, type, comm);
    } else {
      unhandled(name);
    }
  }
}

/** The counts and displacements of what a rank sends, or receives. */
function sideOf(call: Call, rank: number, sends: boolean): [Int32Array, Int32Array] {
  const [counts, starts] = [new Int32Array(call.size), new Int32Array(call.size)];
  for (let peer = 0; peer < call.size; peer++) {
    counts[peer] = (sends ? call.bytesBetween(rank, peer) : call.bytesBetween(peer, rank)) / call.type.bytes;
    starts[peer] = (sends ? call.inputOffset(rank, peer) : call.outputOffset(peer, rank)) / call.type.bytes;
  }
  return [counts, starts];
}

/** The element at which the last of those ends. */
function endOf(call: Call, rank: number, sends: boolean): number {
  const last = call.size - 1;
  const bytes = sends
    ? call.inputOffset(rank, last) + call.bytesBetween(rank, last)
    : call.outputOffset(last, rank) + call.bytesBetween(last, rank);
  return bytes / call.type.bytes;
}

function copyOf(address: number, bytes: number): Uint8Array {
  const copy = new Uint8Array(bytes);
  libc.raw.memcpy(copy, address, bytes);
  return copy;
}

/** Whether this library takes an unsigned type for signed in min or max, as MPICH 4.0 does. */
function misorders({ datatype, op }: NativeReduction, typeId: number, operator: number): boolean {
  const name = OPERATORS[operator];
  if (ELEMENT_TYPES[typeId]!.kind !== "unsigned" || (name !== "min" && name !== "max")) return false;
  const [high, low] = [new Uint8Array(8).fill(0xff), new Uint8Array(8)];
  mpi.MPI_Reduce_local(high, low, 1, datatype, op);
  return low[0] !== (name === "max" ? 0xff : 0);
}

function hasTopBit(x: TypedArray): boolean {
  const top = 2 ** (8 * x.BYTES_PER_ELEMENT - 1);
  return x.some((value: number | bigint) => value >= top);
}

function misorderedError({ type, op }: Call): BuncclError {
  return new BuncclError(
    "unavailable",
    `${mpiLibrary().version} compares ${type.name} as signed, and this rank has a value of 2^${8 * type.bytes - 1} or ` +
      `more, so its ${OPERATORS[op]} may be wrong. Use another MPI, or a Communicator from init().`,
  );
}
