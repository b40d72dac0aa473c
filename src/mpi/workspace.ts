import { libc } from "../../ffi/libc";
import { stableAddressOf } from "../../ffi/struct";
import type { Call } from "../core/call";
import type { Steps } from "../core/operation";
import { MiB, roundUp } from "../core/size";
import { hostKernels } from "../host/kernels";

export const SCRATCH_BYTES = 4 * MiB;

/** Slices start on this boundary, which suits every element type. */
export const ALIGNMENT = 16;

/** The local work around MPI's messages, in the kind of memory that the buffers live in. */
export interface Workspace {
  /** Whether MPI's own non-blocking reductions can reach this memory. */
  readonly isHost: boolean;
  /** The address of `SCRATCH_BYTES`. */
  readonly scratch: number;
  copy(to: number, from: number, bytes: number): void;
  /** Combines one input for each rank, in order. They lie in the scratch, each on the next `ALIGNMENT` boundary. */
  fold(call: Call, to: number, bytes: number): void;
  /** Waits until the copies and folds so far have finished. */
  settle(): Steps;
}

export class HostWorkspace implements Workspace {
  readonly isHost = true;
  #scratch: Uint8Array | undefined;

  get scratch(): number {
    this.#scratch ??= new Uint8Array(SCRATCH_BYTES);
    return stableAddressOf(this.#scratch);
  }

  copy(to: number, from: number, bytes: number): void {
    libc.raw.memcpy(to, from, bytes);
  }

  fold({ size, type, op }: Call, to: number, bytes: number): void {
    const [scratch, stride] = [this.scratch, roundUp(bytes, ALIGNMENT)];
    const table = Float64Array.from({ length: size + 1 }, (_, i) => (i < size ? scratch + i * stride : to));
    hostKernels().reducer(type, op)(table, size, 1, bytes);
  }

  *settle(): Steps {}
}
