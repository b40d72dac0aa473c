import { CUDA, libcuda, MEM_OP_BYTES, waitValueParams } from "../../ffi/cuda";
import { driverError } from "./runtime";
import type { Stream } from "./stream";
import { vendor } from "./vendor";

/**
 * Writes and waits that a stream does by itself, with no kernel. Processes that share a GPU take turns on it, and a
 * stream that waits this way gives up its turn.
 *
 * A flag is 8 bytes. It is raised and lowered in its first half, so setting the second releases every wait for good.
 */
export class MemoryOps {
  readonly #operations: Uint8Array;
  readonly #singly: ((stream: Stream, handle: number) => void) | undefined;

  /** Raises the flags at `raised`, and then waits for each of `awaited` and lowers it, ready for a graph's replay. */
  constructor(raised: readonly number[], awaited: readonly number[]) {
    this.#singly = vendor.singleMemoryOps?.(raised, awaited);
    const write = (address: number, value64: number): Uint8Array =>
      waitValueParams.pack({ operation: CUDA.CU_STREAM_MEM_OP_WRITE_VALUE_32, address, value64 });
    const wait = (address: number): Uint8Array =>
      waitValueParams.pack({
        operation: CUDA.CU_STREAM_MEM_OP_WAIT_VALUE_64,
        address,
        value64: 1,
        flags: CUDA.CU_STREAM_WAIT_VALUE_GEQ,
      });
    const all = [
      ...raised.map((flag) => write(flag, 1)),
      ...awaited.map(wait),
      ...awaited.map((flag) => write(flag, 0)),
    ];
    this.#operations = new Uint8Array(all.length * MEM_OP_BYTES);
    for (const [i, operation] of all.entries()) this.#operations.set(operation, i * MEM_OP_BYTES);
  }

  enqueue(stream: Stream): void {
    const operations = this.#operations;
    // There are at most two of these to a kernel or a copy, which CUDA's queue has room for.
    const handle = stream.admit(0);
    stream.device.activate();
    if (this.#singly) {
      this.#singly(stream, handle);
      return;
    }
    const status = libcuda.raw.cuStreamBatchMemOp_v2(handle, operations.length / MEM_OP_BYTES, operations, 0);
    if (status !== 0) throw driverError("cuStreamBatchMemOp", status);
  }
}
