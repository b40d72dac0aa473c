import type { Call } from "../../core/call";
import { type NativeOperation, type Operation, STEP_DONE, STEP_MOVED, STEP_STALLED } from "../../core/operation";
import { struct } from "../../host/struct";
import type { ControlPlane } from "../../job/control/control-plane";
import type { FlightRecorder } from "../../job/health/flight-recorder";
import type { Pipeline } from "./pipeline";

const [WAITING, RUNNING, OVER] = [0, 1, 2];

/** A collective between machines that the progress thread can run, and even begin. */
export class LentCall
  extends struct({ phase: "int", callCode: "int", signature: "number", digest: "number" })
  implements NativeOperation
{
  readonly pipeline: Pipeline;
  private readonly recorder: FlightRecorder;
  private readonly label: number;
  readonly #code: number;
  #watched: Operation | undefined;

  /** Unless it is told to `wait`, the call has begun. `compile` gives the address of its `step`. */
  constructor(pipeline: Pipeline, { recorder, label }: ControlPlane, compile: (call: LentCall) => number) {
    super();
    this.phase = RUNNING;
    this.pipeline = pipeline;
    this.recorder = recorder;
    this.label = label;
    this.#code = compile(this);
  }

  get isDone(): boolean {
    return this.phase === OVER;
  }

  get code(): number {
    return this.#code;
  }

  /** For a call that has others before it. `digest` is that of all calls up to it. */
  wait(call: Call, digest: number): this {
    this.phase = WAITING;
    this.callCode = call.code;
    this.signature = call.signature;
    this.digest = digest;
    return this;
  }

  /** `watched` advances the pipeline on the script's thread, where a stall is looked into. */
  watchWith(watched: Operation): this {
    this.#watched = watched;
    return this;
  }

  advance(): boolean {
    if (this.phase === WAITING) this.#begin();
    if (this.phase === RUNNING && this.#watched!.advance()) this.phase = OVER;
    return this.phase === OVER;
  }

  step(): number {
    const { pipeline } = this;
    const { position } = pipeline;
    if (this.phase === OVER) return STEP_DONE;
    if (pipeline.shm.ring.shared.hasFailed) return STEP_STALLED;
    if (this.phase === WAITING) this.#begin();
    if (!pipeline.move()) return pipeline.position === position ? STEP_STALLED : STEP_MOVED;
    this.phase = OVER;
    return STEP_DONE;
  }

  abandon(): void {
    if (this.phase === RUNNING) this.pipeline.abandon();
  }

  #begin(): void {
    const { ring } = this.pipeline.shm;
    if (ring.shared.hasFailed) throw ring.shared.firstFailure();
    const number = ring.calls + 1;
    this.recorder.record(this.label, number, this.callCode, this.signature);
    ring.begin(number, this.callCode, this.digest);
    this.phase = RUNNING;
  }
}
