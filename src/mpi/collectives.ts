import { libmpi } from "../../ffi/mpi";
import type { Buffers } from "../core/bind";
import { type BlockCollective, type Call, REDUCES, SCATTERS } from "../core/call";
import { TAG } from "../core/network";
import type { Steps } from "../core/operation";
import { clip, KiB, MiB, roundDown, roundUp } from "../core/size";
import type { MpiHandle } from "./handle";
import { Requests } from "./requests";
import { ALIGNMENT, type Workspace } from "./workspace";

const SLICED_BYTES = 32 * KiB;
/** A round's slices for all ranks take this much, unless that would make each shorter than `SLICED_BYTES`. */
const ROUND_BYTES = 8 * MiB;

/** What one round has of the workspace. Two take turns, so that one's copies overlap the other's messages. */
interface Bank {
  readonly outbox: number;
  readonly inbox: number;
  readonly requests: Requests;
}

/** A collective in rounds. In each, `load` fills the bank, `start` hands it to MPI, and `finish` empties it. */
interface Rounds {
  readonly count: number;
  readonly boxBytes: number;
  load(round: number, bank: Bank): void;
  start(round: number, bank: Bank): void;
  finish(round: number, bank: Bank): Steps | undefined;
}

/**
 * Every collective over MPI's non-blocking calls, for GPU memory and for what `bunccl/mpi` finds no call of MPI's for.
 * They cannot be taken back, so MPI sees only the workspace, and the caller's buffers are left alone once the steps have been abandoned.
 */
export function mpiCollectives(handle: MpiHandle, workspace: Workspace): (call: Call, buffers: Buffers) => Steps {
  const { rank, size, comm, constants } = handle;
  const share = Math.max(SLICED_BYTES, roundDown(ROUND_BYTES / size, ALIGNMENT));
  const sliceBytes = Math.min(workspace.sliceBytes, share);
  const sliceOf = (bytes: number): number => Math.min(roundUp(bytes, ALIGNMENT), sliceBytes);

  return function* (call, { inputAddress, outputAddress }) {
    if (call.count === 0) return;
    const rounds = roundsOf(call, inputAddress, outputAddress);
    const { count, boxBytes } = rounds;
    const bytes = 2 * boxBytes * Math.min(2, count);
    const memory = workspace.take(bytes);
    const banks: Bank[] = [];
    for (let outbox = memory; outbox < memory + bytes; outbox += 2 * boxBytes)
      banks.push({ outbox, inbox: outbox + boxBytes, requests: new Requests() });

    let hasFinished = false;
    try {
      for (let round = 0; round <= count; round++) {
        if (round < count) {
          rounds.load(round, banks[round % 2]!);
          if (workspace.settle) yield* workspace.settle();
          rounds.start(round, banks[round % 2]!);
        }
        if (round === 0) continue;
        const bank = banks[(round - 1) % 2]!;
        while (!bank.requests.test()) yield;
        const rest = rounds.finish(round - 1, bank);
        if (rest) yield* rest;
      }
      hasFinished = true;
    } finally {
      if (hasFinished) workspace.release(memory, bytes);
      else abandon(banks);
    }
  };

  function abandon(banks: readonly Bank[]): void {
    workspace.park();
    for (const { requests } of banks) requests.abandon();
  }

  function roundsOf(call: Call, input: number, output: number): Rounds {
    const { name } = call;
    if (name === "broadcast") return broadcast(call, input, output);
    name satisfies "allReduce" | "reduce" | BlockCollective;
    return call.has(REDUCES) && call.size > 1 ? reduceBySlices(call, input, output) : exchange(call, input, output);
  }

  function broadcast({ bytes, root }: Call, input: number, output: number): Rounds {
    // A round crosses MPI's whole tree, so it is the longer for more ranks.
    const slice = Math.min(roundUp(bytes, ALIGNMENT), sliceBytes * Math.max(1, size - 1));
    const length = (round: number): number => clip(round * slice, slice, bytes);
    return {
      count: Math.ceil(bytes / slice),
      boxBytes: slice,
      load(round, { inbox }): void {
        if (rank === root) workspace.copy(inbox, input + round * slice, length(round));
      },
      start(round, { inbox, requests }): void {
        const status = libmpi.raw.MPI_Ibcast(inbox, length(round), constants.MPI_BYTE, root, comm, requests.next);
        requests.add("MPI_Ibcast", status);
      },
      finish(round, { inbox }): undefined {
        if (rank !== root || input !== output) workspace.copy(output + round * slice, inbox, length(round));
      },
    };
  }

  /** Each round takes a slice of every block to where it belongs. */
  function exchange(call: Call, input: number, output: number): Rounds {
    const slice = sliceOf(call.bytes);
    const length = (round: number, from: number, to: number): number =>
      clip(round * slice, slice, call.bytesBetween(from, to));
    const source = (round: number, to: number): number => input + call.inputOffset(rank, to) + round * slice;
    const target = (round: number, from: number): number => output + call.outputOffset(from, rank) + round * slice;
    // An input that is not split goes to all from one copy.
    const stride = call.has(SCATTERS) ? slice : 0;
    return {
      count: Math.ceil(call.bytes / slice),
      boxBytes: size * slice,
      load(round, { outbox }): void {
        for (let to = 0; to < size; to++) {
          if (to === rank || length(round, rank, to) === 0) continue;
          workspace.copy(outbox + to * stride, source(round, to), length(round, rank, to));
          if (stride === 0) break;
        }
      },
      start: (round, { outbox, inbox, requests }): void => {
        swap(
          requests,
          (to) => [outbox + to * stride, length(round, rank, to)],
          (from) => [inbox + from * slice, length(round, from, rank)],
        );
        if (source(round, rank) !== target(round, rank))
          workspace.copy(target(round, rank), source(round, rank), length(round, rank, rank));
      },
      finish(round, { inbox }): undefined {
        for (let from = 0; from < size; from++)
          if (from !== rank) workspace.copy(target(round, from), inbox + from * slice, length(round, from, rank));
      },
    };
  }

  /** In each round every rank collects one slice of all inputs, folds them, and sends the result to those that want it. */
  function reduceBySlices(call: Call, input: number, output: number): Rounds {
    const scatters = call.has(SCATTERS);
    const share = scatters ? call.bytes : call.bytes / size;
    const slice = sliceOf(share);
    const offset = (round: number, owner: number): number => (scatters ? round : round * size + owner) * slice;
    const length = (round: number, owner: number): number =>
      clip(offset(round, owner), slice, scatters ? call.bytesBetween(rank, owner) : call.bytes);
    const source = (round: number, owner: number): number =>
      input + call.inputOffset(rank, owner) + offset(round, owner);
    return {
      count: Math.ceil(share / slice),
      boxBytes: size * slice,
      load(round, { outbox }): void {
        for (let owner = 0; owner < size; owner++)
          if (owner !== rank) workspace.copy(outbox + owner * slice, source(round, owner), length(round, owner));
      },
      start(round, { outbox, inbox, requests }): void {
        const bytes = length(round, rank);
        swap(
          requests,
          (owner) => [outbox + owner * slice, length(round, owner)],
          (from) => [inbox + from * roundUp(bytes, ALIGNMENT), bytes],
        );
      },
      *finish(round, { outbox, inbox, requests }): Steps {
        const [bytes, receives] = [length(round, rank), call.receives(rank)];
        const result = scatters ? output + offset(round, rank) : outbox + rank * slice;
        if (bytes > 0) workspace.fold(call, result, inbox, bytes, rank, source(round, rank));
        if (scatters) return;
        if (workspace.settle) yield* workspace.settle();
        swap(
          requests,
          (to) => [result, call.receives(to) ? bytes : 0],
          (owner) => [outbox + owner * slice, receives ? length(round, owner) : 0],
        );
        while (!requests.test()) yield;
        const start = offset(round, 0);
        if (receives) workspace.copy(output + start, outbox, clip(start, size * slice, call.bytes));
      },
    };
  }

  /** Starts a message to and from every other rank. Each function gives an address and a size, which is 0 for none. */
  function swap(
    requests: Requests,
    to: (rank: number) => [number, number],
    from: (rank: number) => [number, number],
  ): void {
    for (let i = 1; i < size; i++) {
      const peer = (rank + size - i) % size;
      const [address, bytes] = from(peer);
      if (bytes > 0) handle.receive(requests, address, bytes, peer, TAG.gpuCollective);
    }
    for (let i = 1; i < size; i++) {
      const peer = (rank + i) % size;
      const [address, bytes] = to(peer);
      if (bytes > 0) handle.send(requests, address, bytes, peer, TAG.gpuCollective);
    }
  }
}
