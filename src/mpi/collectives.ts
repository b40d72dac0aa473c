import { libmpi } from "../../ffi/mpi";
import type { Buffers } from "../core/bind";
import { type Call, COLLECTIVE, REDUCES, SPLITS, UNEVEN } from "../core/call";
import type { Steps } from "../core/operation";
import { clip, KiB, roundDown, roundUp } from "../core/size";
import { type MpiHandle, PIECE_BYTES, TAG } from "./handle";
import { type NativeReduction, nativeReductions } from "./reductions";
import { Requests } from "./requests";
import { ALIGNMENT, SCRATCH_BYTES, type Workspace } from "./workspace";

/** From slices of this size on, they beat MPI's non-blocking reductions, which send a whole message up a tree and down. */
const SLICED_BYTES = 32 * KiB;

/**
 * Every collective over MPI's non-blocking calls, for any length, type and operator. It uses MPI's own collective
 * where that is sure to be right, and otherwise builds one from messages.
 */
export class MpiCollectives {
  readonly #handle: MpiHandle;
  readonly #workspace: Workspace;
  readonly #native: (NativeReduction | undefined)[][];

  constructor(handle: MpiHandle, workspace: Workspace) {
    this.#handle = handle;
    this.#workspace = workspace;
    this.#native = nativeReductions(handle.constants);
  }

  *run(call: Call, buffers: Buffers): Steps {
    if (call.count === 0 && !(call.marks & UNEVEN)) return;
    const { inputAddress: input, outputAddress: output } = buffers;
    const requests = new Requests([buffers.input, buffers.output, this.#workspace]);
    const { isHost } = this.#workspace;
    const isShort = call.bytes < call.size * SLICED_BYTES;
    const native = isHost && isShort && !call.has(SPLITS) ? this.#native[call.type.id]![call.op] : undefined;
    const isPlain = isHost && !(call.marks & UNEVEN) && call.bytes * call.size <= PIECE_BYTES;

    yield* this.#workspace.settle();
    if (call.collective === COLLECTIVE.broadcast) yield* this.#broadcast(call, input, output, requests);
    else if (call.collective === COLLECTIVE.allGather && isPlain) yield* this.#allGather(call, input, output, requests);
    else if (!call.has(REDUCES) || call.size === 1) yield* this.#exchange(call, input, output, requests);
    else if (native) yield* this.#reduceNatively(call, native, input, output, requests);
    else yield* this.#reduceBySlices(call, input, output, requests);
  }

  *#broadcast({ bytes, root }: Call, input: number, output: number, requests: Requests): Steps {
    const { comm, rank, constants } = this.#handle;
    const buffer = rank === root ? input : output;
    if (buffer !== output) this.#workspace.copy(output, input, bytes);
    for (let done = 0; done < bytes; done += PIECE_BYTES) {
      const count = clip(done, PIECE_BYTES, bytes);
      requests.start("MPI_Ibcast", (request) =>
        libmpi.raw.MPI_Ibcast(buffer + done, count, constants.MPI_BYTE, root, comm, request),
      );
      yield* requests.wait();
    }
  }

  *#allGather({ bytes }: Call, input: number, output: number, requests: Requests): Steps {
    const { comm, rank, constants } = this.#handle;
    const { MPI_BYTE, MPI_IN_PLACE } = constants;
    const from = input === output + rank * bytes ? MPI_IN_PLACE : input;
    requests.start("MPI_Iallgather", (request) =>
      libmpi.raw.MPI_Iallgather(from, bytes, MPI_BYTE, output, bytes, MPI_BYTE, comm, request),
    );
    yield* requests.wait();
  }

  /** Sends each block straight to where it belongs. */
  *#exchange(call: Call, input: number, output: number, requests: Requests): Steps {
    const { rank } = this.#handle;
    const source = (to: number): number => input + call.inputOffset(rank, to);
    const target = (from: number): number => output + call.outputOffset(from, rank);
    this.#swap(
      requests,
      (to) => [source(to), call.bytesBetween(rank, to)],
      (from) => [target(from), call.bytesBetween(from, rank)],
    );
    yield* requests.wait();
  }

  *#reduceNatively(
    call: Call,
    { datatype, op }: NativeReduction,
    input: number,
    output: number,
    requests: Requests,
  ): Steps {
    const { comm, rank, constants } = this.#handle;
    const from = input === output && call.receives(rank) ? constants.MPI_IN_PLACE : input;
    const to = call.receives(rank) ? output : 0;
    if (call.collective === COLLECTIVE.reduce) {
      requests.start("MPI_Ireduce", (request) =>
        libmpi.raw.MPI_Ireduce(from, to, call.count, datatype, op, call.root, comm, request),
      );
    } else {
      requests.start("MPI_Iallreduce", (request) =>
        libmpi.raw.MPI_Iallreduce(from, to, call.count, datatype, op, comm, request),
      );
    }
    yield* requests.wait();
  }

  /** In each round every rank collects one slice of all inputs, folds them, and sends the result to those that want it. */
  *#reduceBySlices(call: Call, input: number, output: number, requests: Requests): Steps {
    const { rank, size } = this.#handle;
    const workspace = this.#workspace;
    const { scratch } = workspace;
    const scatters = call.has(SPLITS);
    const share = scatters ? call.bytes : call.bytes / size;
    const slice = Math.min(roundUp(share, ALIGNMENT), roundDown(SCRATCH_BYTES / size, ALIGNMENT));

    for (let done = 0; done < share; done += slice) {
      const offset = (owner: number): number => (scatters ? done : done * size + owner * slice);
      const bytes = (owner: number): number =>
        clip(offset(owner), slice, scatters ? call.bytesBetween(rank, owner) : call.bytes);
      this.#swap(
        requests,
        (owner) => [input + call.inputOffset(rank, owner) + offset(owner), bytes(owner)],
        (from) => [scratch + from * roundUp(bytes(rank), ALIGNMENT), bytes(rank)],
      );
      yield* requests.wait();

      const result = call.receives(rank) ? output + offset(rank) : scratch;
      if (bytes(rank) > 0) workspace.fold(call, result, bytes(rank));
      yield* workspace.settle();
      if (scatters) continue;
      this.#swap(
        requests,
        (to) => [result, call.receives(to) ? bytes(rank) : 0],
        (owner) => [output + offset(owner), call.receives(rank) ? bytes(owner) : 0],
      );
      yield* requests.wait();
    }
  }

  /** Starts a message to and from every rank. Each function gives an address and a size, which may be 0 for none. */
  #swap(requests: Requests, to: (rank: number) => [number, number], from: (rank: number) => [number, number]): void {
    const handle = this.#handle;
    const { rank, size } = handle;
    for (let i = 1; i < size; i++) {
      const peer = (rank + size - i) % size;
      const [address, bytes] = from(peer);
      if (bytes > 0) handle.receive(requests, address, bytes, peer, TAG.collective);
    }
    for (let i = 1; i < size; i++) {
      const peer = (rank + i) % size;
      const [address, bytes] = to(peer);
      if (bytes > 0) handle.send(requests, address, bytes, peer, TAG.collective);
    }
    const [[source, bytes], [target]] = [to(rank), from(rank)];
    if (bytes > 0 && source !== target) this.#workspace.copy(target, source, bytes);
  }
}
