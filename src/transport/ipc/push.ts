import type { Call } from "../../core/call";
import { FINISHED, type Operation } from "../../core/operation";
import type { MemoryOps } from "../../cuda/internal";
import type { Deadline } from "../../cuda/kernels/peers";
import { type PushKernels, RECEIVE, SEND } from "../../cuda/kernels/push";
import type { RankBuffers, Transport } from "../transport";

/** Short calls, whose kernel needs to know nothing of the peers' buffers. */
export class PushTransport implements Transport {
  readonly name = "ipc";
  readonly #kernels: PushKernels;
  readonly #rank: number;
  readonly #deadline: Deadline;
  readonly #barriers: readonly MemoryOps[] | undefined;
  #turn = 0;

  /** With two `barriers`, which take turns, the stream waits for the peers between sending and receiving. */
  constructor(kernels: PushKernels, rank: number, deadline: Deadline, barriers: readonly MemoryOps[] | undefined) {
    this.#kernels = kernels;
    this.#rank = rank;
    this.#deadline = deadline;
    this.#barriers = barriers;
  }

  load(call: Call): void {
    if (call.count > 0) this.#kernels.modulesFor(call);
  }

  runsAhead(): boolean {
    return true;
  }

  start(call: Call, buffers: RankBuffers): Operation {
    if (call.count === 0) return FINISHED;
    const kernels = this.#kernels;
    const module = kernels.modulesFor(call)[0]!;
    if (this.#barriers) {
      kernels.launch(module, call, this.#rank, buffers, this.#deadline, SEND);
      this.#turn ^= 1;
      this.#barriers[this.#turn]!.enqueue(buffers.stream);
    }
    kernels.launch(module, call, this.#rank, buffers, this.#deadline, this.#barriers ? RECEIVE : SEND | RECEIVE);
    return FINISHED;
  }

  close(): void {}
}
