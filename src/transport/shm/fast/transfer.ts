import { overlaps } from "../../../core/arguments";
import type { Call } from "../../../core/call";
import { FINISHED, type Operation, progress } from "../../../core/operation";
import { struct } from "../../../host/struct";
import type { ControlPlane } from "../../../job/control/control-plane";
import type { FlightRecorder } from "../../../job/health/flight-recorder";
import { BEGUN, DECLINED, DONE, type FastRun, type FastTransfer } from "../../transport";
import type { Pipe } from "../pipe";
import { type Compile, THROWN } from "./compile";

/** How long one half of a swap is polled while the other may be able to move. */
const TURN_SPINS = 4;
/** A shorter piece does not repay the line that says which buffer it is in. */
const TRADED_BYTES = 2048;

/** A whole send or receive, or a send together with its partner's receive. */
export class WholeTransfer
  extends struct({
    code: "int",
    elementBytes: "int",
    isAsync: "boolean",
    hasPartner: "boolean",
    partner: "reference",
    isDone: "boolean",
    isResuming: "boolean",
  })
  implements FastTransfer, Operation
{
  declare partner: WholeTransfer;
  readonly state = this.ints;
  readonly run: FastRun;
  readonly pipe: Pipe;
  private readonly recorder: FlightRecorder;
  private readonly label: number;
  private readonly number: number;

  constructor(pipe: Pipe, { recorder, label }: ControlPlane, number: number, compile: Compile) {
    super();
    this.pipe = pipe;
    this.recorder = recorder;
    this.label = label;
    this.number = number;
    this.partner = this;
    this.run = compile(this, "attempt");
  }

  prepare(call: Call, isAsync: boolean, partner?: FastTransfer): void {
    this.code = call.code;
    this.elementBytes = call.type.bytes;
    this.isAsync = isAsync;
    this.hasPartner = partner !== undefined;
    if (partner) this.partner = partner as WholeTransfer;
  }

  resume(address: number): Operation {
    this.pipe.shm.ring.shared.endAttempt();
    this.pipe.address = address;
    return this.isDone ? FINISHED : this;
  }

  advance(): boolean {
    const { state, pipe } = this;
    const { offset } = pipe;
    this.isResuming = true;
    const outcome = this.run(state, state, state, 0, 0);
    this.isResuming = false;
    if (pipe.offset !== offset) progress.count++;
    return outcome === THROWN ? pipe.advance() : outcome === DONE;
  }

  attempt(address: number, partnerAddress: number, length: number, partnerLength: number): number {
    const { partner, hasPartner } = this;
    const { shared } = this.pipe.shm.ring;
    if (this.isResuming) return this.move(shared.spins) ? DONE : BEGUN;
    const partnerBytes = partnerLength * partner.elementBytes;
    if (length === 0 || shared.hasFailed) return DECLINED;
    if (
      hasPartner &&
      (partnerBytes === 0 || overlaps(address, length * this.elementBytes, partnerAddress, partnerBytes))
    )
      return DECLINED;
    this.begin(address, length);
    if (hasPartner) partner.begin(partnerAddress, partnerLength);
    shared.beginAttempt(this.isAsync);
    let isDone = this.#try(shared.spins);
    // The peer of an asynchronous transfer may be waiting for this rank's next call.
    while (!isDone && !this.isAsync && shared.linger(shared.awakeMicroseconds)) isDone = this.#try(shared.spins);
    shared.endAttempt();
    return isDone ? DONE : BEGUN;
  }

  #try(spins: number): boolean {
    const { partner } = this;
    if (!this.hasPartner) return this.move(spins);
    const trades = Math.min(this.pipe.piece, partner.pipe.piece) >= TRADED_BYTES;
    for (let left = spins; left >= 0; left -= TURN_SPINS) {
      const before = this.pipe.offset + partner.pipe.offset;
      if (trades) {
        if (this.#tradePieces()) return true;
        if (this.pipe.offset + partner.pipe.offset !== before && !this.pipe.shm.ring.shared.mayStep()) return false;
      } else {
        if (this.move(0)) return partner.move(spins);
        if (partner.move(TURN_SPINS)) return this.move(spins);
      }
      if (!this.isAsync && this.pipe.offset + partner.pipe.offset !== before) left = spins + TURN_SPINS;
    }
    return false;
  }

  /** Moves a piece each way, if it can. The buffer that has been read serves a later piece that is sent. */
  #tradePieces(): boolean {
    const { partner, pipe } = this;
    const inlet = partner.pipe;
    if (!this.isDone && pipe.copy(0)) this.isDone = pipe.pass();
    if (!partner.isDone && inlet.copy(TURN_SPINS)) {
      inlet.channel.replaceBuffer(0, pipe.channel.trade(inlet.channel.bufferOf(0)));
      partner.isDone = inlet.pass();
    }
    return this.isDone && partner.isDone;
  }

  begin(address: number, length: number): void {
    this.start(this.code, length, address, length * this.elementBytes);
    this.isDone = false;
  }

  start(code: number, count: number, address: number, bytes: number): void {
    this.recorder.record(this.label, this.number, code, count);
    this.pipe.start(code, count, address, bytes);
  }

  move(spins: number): boolean {
    if (!this.isDone) this.isDone = this.pipe.move(spins);
    return this.isDone;
  }
}
