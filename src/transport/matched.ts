import type { Call } from "../core/call";
import type { Operation } from "../core/operation";
import type { Control } from "../job/control/control-plane";
import type { RankBuffers, Transport } from "./transport";

/**
 * Runs another transport once every rank has reached the same call. MPI and NCCL compare nothing and wait without
 * end, so they are never given a call that a peer has not made.
 */
export class Agreed implements Transport, Operation {
  readonly #control: Control;
  readonly #inner: Transport;
  #call!: Call;
  #buffers!: RankBuffers;
  #operation!: Operation;
  #hasAgreed = false;

  constructor(control: Control, inner: Transport) {
    this.#control = control;
    this.#inner = inner;
  }

  get name(): string {
    return this.#inner.name;
  }

  start(call: Call, buffers: RankBuffers): this {
    this.#call = call;
    this.#buffers = buffers;
    this.#operation = this.#control.agree();
    this.#hasAgreed = false;
    return this;
  }

  advance(): boolean {
    if (!this.#hasAgreed) {
      if (!this.#operation.advance()) return false;
      this.#hasAgreed = true;
      this.#operation = this.#inner.start(this.#call, this.#buffers);
    }
    return this.#operation.advance();
  }

  abandon(): void {
    this.#operation.abandon?.();
  }

  close(): void {
    this.#inner.close();
  }
}
