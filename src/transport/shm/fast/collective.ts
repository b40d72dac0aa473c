import { overlaps } from "../../../core/arguments";
import type { Buffers } from "../../../core/bind";
import { type Call, GATHERS, SCANS, SCATTERS } from "../../../core/call";
import type { TypedArray } from "../../../core/element";
import type { Operation } from "../../../core/operation";
import { isDefined } from "../../../core/operator";
import { struct } from "../../../host/struct";
import type { ControlPlane } from "../../../job/control/control-plane";
import type { StepRing } from "../../../job/control/step-ring";
import type { FlightRecorder } from "../../../job/health/flight-recorder";
import { BEGUN, DECLINED, DONE, type FastCollective, type FastRun, TOO_LONG } from "../../transport";
import { Algorithms } from "../algorithms";
import { type ShmContext, SMALL_BYTES } from "../common";
import { isScannedBySlices } from "../scan";
import { type Compile, THROWN } from "./compile";

/** An asynchronous call waits about as long as it takes to queue it before the JIT has seen that way. Ranks come further apart to a long one. */
const [ASYNC_MICROSECONDS, LONG_ASYNC_MICROSECONDS] = [50, 250];

const decline = (): number => DECLINED;

/** A whole collective, from the checks on its buffers on. Long calls have a routine of their own, made when one comes. */
export class WholeCollective
  extends struct({
    code: "int",
    /** How many blocks each buffer has, and whether this rank uses both. */
    inputBlocks: "int",
    outputBlocks: "int",
    usesBoth: "boolean",
    limit: "int",
    isAsync: "boolean",
    isLong: "boolean",
    isResuming: "boolean",
  })
  implements FastCollective, Operation
{
  readonly state = this.ints;
  run!: FastRun;
  readonly algorithms: Algorithms;
  private readonly ring: StepRing;
  private readonly recorder: FlightRecorder;
  private readonly label: number;
  readonly #compile: Compile;
  #runLong: FastRun | undefined;
  /** It is set until a long call has been prepared for it. */
  #call: Call | undefined;

  constructor(shm: ShmContext, { recorder, label }: ControlPlane, compile: Compile) {
    super();
    this.algorithms = new Algorithms(shm);
    this.ring = shm.ring;
    this.recorder = recorder;
    this.label = label;
    this.#compile = compile;
  }

  prepare(call: Call, isAsync: boolean): void {
    const { rank, size } = this.ring;
    // Machine code cannot call the script's function.
    this.run = decline;
    if (isDefined(call.op)) return;
    this.algorithms.call.prepare(call);
    this.#call = call;
    this.code = call.code;
    this.inputBlocks = call.has(SCATTERS) ? size : 1;
    this.outputBlocks = call.has(GATHERS) ? size : 1;
    this.usesBoth = !call.has(SCATTERS | GATHERS) || (call.sends(rank) && call.receives(rank));
    if (call.has(SCANS)) this.algorithms.scan.prepare(call);
    this.limit = call.has(SCANS) ? SMALL_BYTES : this.algorithms.oneShot.limit;
    this.run = this.#compile(this, call.has(SCANS) ? "attemptScan" : "attempt");
    this.isAsync = isAsync;
  }

  runFor(x: TypedArray, out: TypedArray): FastRun {
    const { call, shm } = this.algorithms;
    if (call.has(SCANS) && isScannedBySlices(shm.ring.size, x.byteLength)) return decline;
    if (this.#call) call.prepareLong(this.#call);
    this.#call = undefined;
    shm.windows.locate(x, out, this.isAsync);
    this.#runLong ??= this.#compile(this, "attemptLong");
    return this.#runLong;
  }

  resume(call: Call, buffers: Buffers): Operation {
    this.ring.shared.endAttempt();
    call.count = call.signature = this.ring.count;
    this.algorithms.buffers = buffers;
    this.algorithms.call.input = buffers.inputAddress;
    this.algorithms.call.output = buffers.outputAddress;
    return this.isLong ? this : this.algorithms;
  }

  advance(): boolean {
    const { state } = this;
    this.isResuming = true;
    const outcome = this.#runLong!(state, state, state, 0, 0);
    this.isResuming = false;
    return outcome === THROWN ? this.algorithms.advance() : outcome === DONE;
  }

  abandon(): void {
    this.algorithms.abandon();
  }

  attempt(input: number, output: number, inputLength: number, outputLength: number): number {
    this.isLong = false;
    const start = this.#begin(input, output, inputLength, outputLength);
    if (start !== BEGUN) return start;
    const { oneShot } = this.algorithms;
    this.algorithms.startShort();
    while (!oneShot.advance()) if (!this.#linger()) return this.#end(BEGUN);
    return this.#end(DONE);
  }

  attemptScan(input: number, output: number, inputLength: number, outputLength: number): number {
    this.isLong = false;
    const start = this.#begin(input, output, inputLength, outputLength);
    if (start !== BEGUN) return start;
    this.algorithms.startScan();
    while (!this.algorithms.scan.advance()) if (!this.#linger()) return this.#end(BEGUN);
    return this.#end(DONE);
  }

  attemptLong(input: number, output: number, inputLength: number, outputLength: number): number {
    const { algorithms } = this;
    if (this.isResuming) return algorithms.advance() ? DONE : BEGUN;
    this.isLong = true;
    if (this.#begin(input, output, inputLength, outputLength) !== BEGUN) return DECLINED;
    algorithms.start();
    while (!algorithms.advance()) if (!this.#linger()) return this.#end(BEGUN);
    return this.#end(DONE);
  }

  #begin(input: number, output: number, inputLength: number, outputLength: number): number {
    const { ring, inputBlocks, outputBlocks } = this;
    const { call } = this.algorithms;
    let count = inputBlocks === 1 ? inputLength : outputLength;
    if (inputBlocks > 1 && outputBlocks > 1) count = Math.floor(count / outputBlocks);
    const bytes = count * call.elementBytes;
    if (bytes > this.limit && !this.isLong) return TOO_LONG;
    const isBarrier = call.traits === 0;
    if ((count === 0 && !isBarrier) || ring.shared.hasFailed) return DECLINED;
    if (this.usesBoth) {
      if (inputLength !== count * inputBlocks || outputLength !== count * outputBlocks) return DECLINED;
      const own = ring.rank * bytes;
      const isInPlace =
        inputBlocks === 1
          ? input === output + (outputBlocks === 1 ? 0 : own)
          : outputBlocks === 1 && output === input + own;
      if (!isInPlace && overlaps(input, bytes * inputBlocks, output, bytes * outputBlocks)) return DECLINED;
    }
    const number = ring.calls + 1;
    this.recorder.record(this.label, number, this.code, count);
    ring.begin(number, this.code, count);
    call.place(input, output, bytes, count);
    ring.shared.beginAttempt(this.isAsync);
    return BEGUN;
  }

  #linger(): boolean {
    const { shared } = this.ring;
    if (!this.isAsync) return shared.linger(shared.awakeMicroseconds);
    const microseconds = ASYNC_MICROSECONDS + Math.floor(this.algorithms.call.bytes / 4096);
    return shared.linger(Math.min(LONG_ASYNC_MICROSECONDS, microseconds));
  }

  #end(outcome: number): number {
    this.ring.shared.endAttempt();
    return outcome;
  }
}
