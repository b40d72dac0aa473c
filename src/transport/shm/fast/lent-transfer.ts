import type { Call } from "../../../core/call";
import { type NativeOperation, STEP_DONE } from "../../../core/operation";
import { struct } from "../../../host/struct";
import { type Compile, CompiledStep, THROWN } from "./compile";
import type { WholeTransfer } from "./transfer";

/** A send or a receive that the progress thread can run, and even begin. */
export class LentTransfer
  extends struct({
    isWaiting: "boolean",
    isDone: "boolean",
    callCode: "int",
    count: "number",
    address: "number",
    bytes: "number",
  })
  implements NativeOperation
{
  readonly #step: CompiledStep;
  private readonly transfer: WholeTransfer;

  /** Unless it is told to `wait`, the call has begun. */
  constructor(transfer: WholeTransfer, compile: Compile) {
    super();
    this.transfer = transfer;
    this.#step = new CompiledStep(this, compile);
  }

  get code(): number {
    return this.#step.code;
  }

  wait(call: Call, address: number): this {
    this.isWaiting = true;
    this.callCode = call.code;
    this.count = call.count;
    this.address = address;
    this.bytes = call.bytes;
    return this;
  }

  advance(): boolean {
    return this.#step.take() ?? this.#move();
  }

  step(): number {
    if (this.isDone) return STEP_DONE;
    const { shared } = this.transfer.pipe.shm.ring;
    if (shared.hasFailed) return THROWN;
    shared.beginAttempt(true);
    return shared.endStep(this.#move());
  }

  #move(): boolean {
    const { pipe } = this.transfer;
    if (this.isWaiting) {
      if (pipe.shm.ring.shared.hasFailed) throw pipe.shm.ring.shared.firstFailure();
      this.transfer.start(this.callCode, this.count, this.address, this.bytes);
      this.isWaiting = false;
    }
    if (!this.isDone) this.isDone = pipe.move(pipe.shm.ring.shared.spins);
    return this.isDone;
  }
}
