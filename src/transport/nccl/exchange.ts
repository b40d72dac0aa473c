import { CAPTURED, type Call, SCATTERS, TO_ROOT } from "../../core/call";
import { reductionKey } from "../../core/operator";
import { clip, MiB, roundDown, roundUp } from "../../core/size";
import type { DeviceArray, Module } from "../../cuda/internal";
import { launchFold, loadFold, PACK_BYTES } from "../../cuda/kernels/local";
import { grouped } from "../../nccl/group";
import type { NcclHandle } from "../../nccl/handle";
import { NCCL_BYTES } from "../../nccl/status";
import type { RankBuffers } from "../transport";

/**
 * A process that drives several ranks pays for each one's launches in turn, which takes longer than moving this much to
 * one of them. So a short message is cut into fewer slices there, unless a graph will do the launching.
 */
const LEAST_GATHERED_BYTES = MiB;

/**
 * Reductions in which NCCL only moves bytes, and no more of them than its own would. Each rank gets every input's part
 * of its slice, combines those in rank order, and sends the result to whoever wants it.
 */
export class SliceExchange {
  readonly #handles: readonly NcclHandle[];
  readonly #scratch: readonly DeviceArray[];
  /** The longest slice. The scratch holds one from each rank. */
  readonly #most: number;
  /** For each type and operator, each handle's kernel. */
  readonly #folds: Module[][] = [];
  /** In bytes, where each rank's slice of this round starts in an input, and its length. */
  readonly #starts: Float64Array;
  readonly #lengths: Float64Array;
  #call!: Call;
  #all!: readonly RankBuffers[];

  constructor(handles: readonly NcclHandle[], scratch: readonly DeviceArray[]) {
    const { size } = handles[0]!;
    this.#handles = handles;
    this.#scratch = scratch;
    this.#most = roundDown(scratch[0]!.byteLength / size, PACK_BYTES);
    this.#starts = new Float64Array(size);
    this.#lengths = new Float64Array(size);
  }

  load({ type, op }: Call): void {
    this.#folds[reductionKey(type, op)] ??= loadFold(
      this.#handles.map(({ device }) => device),
      type,
      op,
    );
  }

  /** The call has been loaded. */
  reduce(call: Call, all: readonly RankBuffers[]): void {
    const { type, op, size, bytes } = call;
    const folds = this.#folds[reductionKey(type, op)]!;
    this.#call = call;
    this.#all = all;
    const scatters = call.has(SCATTERS);
    const step = scatters ? this.#most : this.#most * size;
    for (let done = 0; done < bytes; done += step) {
      this.#cut(done, clip(done, step, bytes));
      grouped(this.#exchange);
      for (let i = 0; i < all.length; i++) {
        const { rank } = this.#handles[i]!;
        const { stream, inputAddress, outputAddress } = all[i]!;
        const length = this.#lengths[rank]!;
        const to = scatters ? outputAddress + done : this.#resultOf(i);
        const own = inputAddress + this.#starts[rank]!;
        if (length > 0) launchFold(folds[i]!, stream, call, to, this.#slot(i, 0), length, rank, own);
      }
      if (!scatters) grouped(this.#gather);
    }
  }

  #cut(done: number, bytes: number): void {
    const call = this.#call;
    const { size, root } = call;
    const scatters = call.has(SCATTERS);
    const least = this.#handles.length > 1 && !(call.flags & CAPTURED) ? LEAST_GATHERED_BYTES : 0;
    const slice = roundUp(Math.max(least, bytes) / size, PACK_BYTES);
    for (let rank = 0; rank < size; rank++) {
      // The root has the first slice, which may be the only one.
      const start = ((rank - root + size) % size) * slice;
      this.#starts[rank] = done + (scatters ? call.inputOffset(0, rank) : start);
      this.#lengths[rank] = scatters ? clip(done, bytes, call.bytesBetween(0, rank)) : clip(start, slice, bytes);
    }
  }

  /** Where handle `i` keeps a peer's part of its slice. */
  #slot(i: number, peer: number): number {
    return this.#scratch[i]!.address + peer * roundUp(this.#lengths[this.#handles[i]!.rank]!, PACK_BYTES);
  }

  /** A rank that wants no result has the slot for its own part to spare. */
  #resultOf(i: number): number {
    const { rank } = this.#handles[i]!;
    return this.#call.receives(rank) ? this.#all[i]!.outputAddress + this.#starts[rank]! : this.#slot(i, rank);
  }

  readonly #exchange = (): void => {
    const lengths = this.#lengths;
    for (let i = 0; i < this.#all.length; i++) {
      const handle = this.#handles[i]!;
      const { rank, size } = handle;
      const stream = handle.on(this.#all[i]!.stream);
      for (let peer = 0; peer < size; peer++) {
        if (peer === rank) continue;
        move(handle, "ncclSend", this.#all[i]!.inputAddress + this.#starts[peer]!, lengths[peer]!, peer, stream);
        move(handle, "ncclRecv", this.#slot(i, peer), lengths[rank]!, peer, stream);
      }
    }
  };

  readonly #gather = (): void => {
    const call = this.#call;
    const lengths = this.#lengths;
    const isAllGather = !call.has(TO_ROOT) && lengths[0] === lengths[call.size - 1];
    for (let i = 0; i < this.#all.length; i++) {
      const handle = this.#handles[i]!;
      const { rank, size } = handle;
      const stream = handle.on(this.#all[i]!.stream);
      const to = this.#all[i]!.outputAddress;
      const own = this.#resultOf(i);
      if (isAllGather) {
        handle.call("ncclAllGather", own, to + this.#starts[0]!, lengths[0]!, NCCL_BYTES, handle.comm, stream);
        continue;
      }
      for (let peer = 0; peer < size; peer++) {
        if (peer === rank) continue;
        if (call.receives(peer)) move(handle, "ncclSend", own, lengths[rank]!, peer, stream);
        if (call.receives(rank)) move(handle, "ncclRecv", to + this.#starts[peer]!, lengths[peer]!, peer, stream);
      }
    }
  };
}

export function move(
  handle: NcclHandle,
  name: "ncclSend" | "ncclRecv",
  address: number,
  bytes: number,
  peer: number,
  stream: number,
): void {
  if (bytes > 0) handle.call(name, address, bytes, NCCL_BYTES, peer, handle.comm, stream);
}
