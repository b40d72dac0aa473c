import { libc } from "../../ffi/libc";
import type { Call } from "../core/call";
import type { Steps } from "../core/operation";
import { KiB, roundUp } from "../core/size";
import { returnBlock, takeBlock } from "../host/blocks";
import { hostKernels } from "../host/kernels";

/** Slices start on this boundary, which suits every element type. */
export const ALIGNMENT = 16;

/** The memory that a collective gives to MPI, and the local work around it, in the kind that the buffers live in. */
export interface Workspace {
  /** The most that a round should send to one rank. */
  readonly sliceBytes: number;
  /** Memory for one call. */
  take(bytes: number): number;
  release(address: number, bytes: number): void;
  /** In place of `release`, where MPI may still use the memory: it is never used here again, nor freed. */
  park(): void;
  copy(to: number, from: number, bytes: number): void;
  /**
   * Combines one input for each rank, in order. They start at `from`, each on the next `ALIGNMENT` boundary, except
   * that of `rank`, which is at `own`.
   */
  fold(call: Call, to: number, from: number, bytes: number, rank: number, own: number): void;
  /** Waits until the copies and folds so far have finished. */
  settle?(): Steps;
}

export class HostWorkspace implements Workspace {
  readonly sliceBytes = 512 * KiB;
  readonly take = takeBlock;
  readonly release = returnBlock;

  park(): void {}

  copy(to: number, from: number, bytes: number): void {
    if (bytes > 0) libc.raw.memcpy(to, from, bytes);
  }

  fold({ size, type, op }: Call, to: number, from: number, bytes: number, rank: number, own: number): void {
    const table = new Float64Array(size + 1);
    for (let i = 0; i < size; i++) table[i] = i === rank ? own : from + i * roundUp(bytes, ALIGNMENT);
    table[size] = to;
    hostKernels().reducer(type, op)(table, size, 1, bytes);
  }
}
