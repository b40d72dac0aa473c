import { describeCall } from "../../core/call";
import { progress, type Steps } from "../../core/operation";
import { KIND, type OobChannel } from "../bootstrap/oob";
import { mismatchError } from "../health/failure";
import { gatherOnRing, pack, unpack } from "./gather";
import type { Members } from "./members";
import { LEAD, type StepRing } from "./step-ring";

/** A machine's own ranks know best which of them is late, so those who wait for the machine wait a little longer. */
const SLACK_MS = 1000;
/** The most messages that it may cost a call to tell every rank of each machine's part, and not just the leaders. */
const MOST_EXTRA_MESSAGES = 128;
const CALL_BYTES = 16;
const NOTHING = new Uint8Array();

/** This machine's part of a step: a record from each of its ranks, which starts with that rank's call. */
interface Step {
  readonly number: number;
  readonly call: Uint8Array;
  readonly here: readonly Uint8Array[];
}

/**
 * The steps of a communicator that spans machines. Each machine gathers on its ring, the machines' leaders send that to
 * each other out of band, and they put what they got on their rings.
 *
 * A leader that has run ahead may be busy elsewhere when the answers come, so for such a step each sends to every rank.
 */
export class MachineSteps {
  readonly canPost: boolean;
  code = 0;
  signature = 0;
  readonly #members: Members;
  readonly #ring: StepRing;
  readonly #oob: OobChannel;
  readonly #others: readonly (readonly number[])[];
  /** Their leaders' numbers in the job. */
  readonly #leaders: readonly number[];
  /** The steps that have been posted, and whose other parts this rank has not seen. The first `#ahead` were launched. */
  readonly #unmatched: Step[] = [];
  #ahead = 0;
  #waitingFor: "leaders" | "own leader" | undefined;

  constructor(members: Members, ring: StepRing, oob: OobChannel) {
    this.#members = members;
    this.#ring = ring;
    this.#oob = oob;
    this.#others = members.machines.filter((machine) => machine !== members.locals);
    this.#leaders = this.#others.map(([first]) => members.jobRanks[first!]!);
    this.canPost = this.#others.length * (members.size - members.machines.length) <= MOST_EXTRA_MESSAGES;
  }

  get slack(): number {
    if (this.#waitingFor === "own leader") return 2 * SLACK_MS;
    return this.#waitingFor || this.#unmatched.length > 0 ? SLACK_MS : 0;
  }

  get isAhead(): boolean {
    return this.#ahead > 0;
  }

  *gather(own: Uint8Array): Steps<Uint8Array[]> {
    return yield* this.#finish(yield* this.#gatherHere(own));
  }

  /** Tells the other machines of the current call, once this one's ranks have made it. */
  *post(): Steps {
    while (!this.hasMatched() && this.#unmatched.length >= LEAD) yield;
    const step = yield* this.#gatherHere(NOTHING);
    // A rank here that makes another call takes the rest of the usual way, which ends in the error.
    if (!agree(step.call, step.here)) yield* this.#finish(step);
    const { rank, locals, jobRanks } = this.#members;
    if (rank === locals[0]) {
      const remote = this.#others.flat().map((member) => jobRanks[member]!);
      this.#oob.send(KIND.step, remote, pack(step.here));
      while (!this.#oob.transport.isFlushed()) yield;
    }
    this.#unmatched.push(step);
  }

  runAhead(): void {
    this.#ahead = this.#unmatched.length;
  }

  /** Whether all machines have posted every step that this one has. Throws `mismatch` if they disagreed on one. */
  hasMatched(): boolean {
    for (let batches: Uint8Array[] | undefined; this.#unmatched.length > 0; ) {
      batches = this.#takeBatches();
      if (!batches) return false;
      this.#recordsOf(this.#unmatched[0]!, batches);
      this.#unmatched.shift();
      if (this.#ahead > 0) this.#ahead--;
    }
    return true;
  }

  /** The ranks elsewhere that this one is waiting for. One that has run ahead may close before its leader is heard from. */
  awaited(): number[] {
    if (this.#waitingFor !== "leaders" && this.#unmatched.length === 0) return [];
    const late = this.#others.filter((_, m) => !this.#oob.has(KIND.step, this.#leaders[m]!));
    return late.flatMap((machine) => (this.#unmatched.length > 0 ? machine[0]! : machine));
  }

  describe(): string {
    const step = this.#unmatched[0];
    return step
      ? `call ${step.number}, ${describeRecord(step.call)}`
      : `call ${this.#ring.calls}, ${describeCall(this.code, this.signature)}`;
  }

  *#gatherHere(own: Uint8Array): Steps<Step> {
    const call = new Uint8Array(Float64Array.of(this.code, this.signature).buffer);
    return { number: this.#ring.calls, call, here: yield* gatherOnRing(this.#ring, Buffer.concat([call, own])) };
  }

  *#finish(step: Step): Steps<Uint8Array[]> {
    const { rank, locals } = this.#members;
    while (!this.hasMatched()) yield;
    const remote = rank === locals[0] ? pack(yield* this.#swap(pack(step.here))) : NOTHING;
    this.#waitingFor = "own leader";
    const batches = unpack((yield* gatherOnRing(this.#ring, remote))[0]!);
    this.#waitingFor = undefined;
    return this.#recordsOf(step, batches).map((record) => record.subarray(CALL_BYTES));
  }

  /** Sends this machine's batch of records to the other leaders, and returns theirs. */
  *#swap(batch: Uint8Array): Steps<Uint8Array[]> {
    this.#oob.send(KIND.step, this.#leaders, batch);
    this.#waitingFor = "leaders";
    let batches = this.#takeBatches();
    for (; !batches; batches = this.#takeBatches()) yield;
    this.#waitingFor = "own leader";
    while (!this.#oob.transport.isFlushed()) yield;
    return batches;
  }

  /** The next message from each of the other leaders, once all have come. */
  #takeBatches(): Uint8Array[] | undefined {
    const oob = this.#oob;
    oob.collect();
    if (!this.#leaders.every((from) => oob.has(KIND.step, from))) return undefined;
    progress.count++;
    return this.#leaders.map((from) => oob.take(KIND.step, from)!);
  }

  /** Every rank's record. It throws unless all are of the same call. */
  #recordsOf({ number, call, here }: Step, batches: readonly Uint8Array[]): Uint8Array[] {
    const records = Array<Uint8Array>(this.#members.size);
    for (const [i, member] of this.#members.locals.entries()) records[member] = here[i]!;
    for (const [m, machine] of this.#others.entries()) {
      for (const [i, record] of unpack(batches[m]!).entries()) records[machine[i]!] = record;
    }
    if (agree(call, records)) return records;
    throw mismatchError(number, new Map(records.map(describeRecord).entries()));
  }
}

const agree = (call: Uint8Array, records: readonly Uint8Array[]): boolean =>
  records.every((record) => call.every((byte, i) => byte === record[i]));

function describeRecord(record: Uint8Array): string {
  const [code, signature] = new Float64Array(Uint8Array.from(record.subarray(0, CALL_BYTES)).buffer);
  return describeCall(code!, signature!);
}
