import type { Buffers } from "../../../core/bind";
import type { Call } from "../../../core/call";
import { type NativeOperation, STEP_DONE } from "../../../core/operation";
import { struct } from "../../../host/struct";
import type { ControlPlane } from "../../../job/control/control-plane";
import type { FlightRecorder } from "../../../job/health/flight-recorder";
import type { Algorithms } from "../algorithms";
import { type Compile, CompiledStep, THROWN } from "./compile";

const [WAITING, RUNNING, OVER] = [0, 1, 2];

/** A collective that the progress thread can run, and even begin. */
export class LentCollective
  extends struct({ phase: "int", callCode: "int", signature: "number", isShort: "boolean" })
  implements NativeOperation
{
  readonly #step: CompiledStep;
  private readonly algorithms: Algorithms;
  private readonly recorder: FlightRecorder;
  private readonly label: number;
  #mayUseWindows = true;

  /** Unless it is told to `wait`, the call has begun. */
  constructor(algorithms: Algorithms, { recorder, label }: ControlPlane, compile: Compile) {
    super();
    this.phase = RUNNING;
    this.algorithms = algorithms;
    this.recorder = recorder;
    this.label = label;
    this.#step = new CompiledStep(this, compile);
  }

  get isDone(): boolean {
    return this.phase === OVER;
  }

  get code(): number {
    return this.#step.code;
  }

  /** For a call that has others before it. It takes all arrays as ordinary ones. */
  wait(call: Call, buffers: Buffers): this {
    this.phase = WAITING;
    this.callCode = call.code;
    this.signature = call.signature;
    this.isShort = this.algorithms.prepare(call, buffers);
    this.#mayUseWindows = false;
    return this;
  }

  advance(): boolean {
    return this.#step.take() ?? this.#move();
  }

  #move(): boolean {
    if (this.phase === WAITING) this.#begin();
    if (this.phase === RUNNING && this.algorithms.advance()) this.phase = OVER;
    return this.phase === OVER;
  }

  step(): number {
    if (this.phase === OVER) return STEP_DONE;
    const { shared } = this.algorithms.shm.ring;
    if (shared.hasFailed) return THROWN;
    shared.beginAttempt(true);
    return shared.endStep(this.#move());
  }

  abandon(): void {
    if (this.phase === RUNNING && this.#mayUseWindows) this.algorithms.abandon();
  }

  #begin(): void {
    const { ring, windows } = this.algorithms.shm;
    if (ring.shared.hasFailed) throw ring.shared.firstFailure();
    const number = ring.calls + 1;
    this.recorder.record(this.label, number, this.callCode, this.signature);
    ring.begin(number, this.callCode, this.signature);
    windows.locateNone();
    if (this.isShort) this.algorithms.startShort();
    else this.algorithms.start();
    this.phase = RUNNING;
  }
}
