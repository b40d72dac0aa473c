import type { Call } from "../core/call";
import type { Operation } from "../core/operation";
import { infoOf } from "../core/transports";
import type { ControlPlane } from "../job/control/control-plane";
import type { RankBuffers, Transport } from "./transport";

/** The transport as a communicator may use it: one that does not compare calls by itself has that done first. */
export function matched(control: ControlPlane, transport: Transport): Transport {
  return infoOf(transport.name)?.matchesCalls ? transport : new MatchedTransport(control, transport);
}

/**
 * Runs another transport once every rank has reached the same call. MPI and NCCL compare nothing and wait without
 * end, so they are never given a call that a peer has not made.
 */
class MatchedTransport implements Transport, Operation {
  readonly #control: ControlPlane;
  readonly #inner: Transport;
  #call!: Call;
  #buffers!: RankBuffers;
  #operation!: Operation;
  #hasMatched = false;

  constructor(control: ControlPlane, inner: Transport) {
    this.#control = control;
    this.#inner = inner;
  }

  get name(): string {
    return this.#inner.name;
  }

  start(call: Call, buffers: RankBuffers): this {
    this.#call = call;
    this.#buffers = buffers;
    this.#operation = this.#control.matchCall();
    this.#hasMatched = false;
    return this;
  }

  advance(): boolean {
    if (!this.#hasMatched) {
      if (!this.#operation.advance()) return false;
      this.#hasMatched = true;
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
