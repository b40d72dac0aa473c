import { deserialize, serialize } from "node:v8";
import { type Call, describeCall } from "../../core/call";
import { explaining, usageError } from "../../core/error";
import { type Operation, outcomeOf, Procedure, progress, resultsOf, type Steps } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import { KIND, type OobChannel } from "../bootstrap/oob";
import { attributed, decodeFailure, encodeFailure, mismatchError, survivable } from "../health/failure";
import type { FlightRecorder } from "../health/flight-recorder";
import { type Liveness, type WaitInfo, Watchdog } from "../health/watchdog";
import { Barrier } from "./barrier";
import { gatherOnRing, pack, unpack } from "./gather";
import type { Members } from "./members";
import type { StepRing } from "./step-ring";

/** Values go through the control plane, and every rank holds all of them at once. */
const MAX_VALUE_BYTES = 256 * MiB;

/** A machine's own ranks know best which of them is late, so those who wait for the machine wait a little longer. */
const SLACK_MS = 1000;

const NOTHING = new Uint8Array();

const cannotClone = (why: string): string => `The value cannot be cloned, so it cannot be sent: ${why}`;

/** Throws `usage` unless the value can be sent. */
export function encodeValue(value: unknown): Uint8Array {
  const bytes = explaining("usage", cannotClone, () => serialize(value));
  if (bytes.length <= MAX_VALUE_BYTES) return bytes;
  throw usageError(
    `The value takes ${formatBytes(bytes.length)}, and the limit is ${formatBytes(MAX_VALUE_BYTES)}. Send large data as arrays. A view takes its whole buffer along, unless it is copied with slice().`,
  );
}

/** Each rank's bytes are copied, so that a decoded typed array owns an aligned buffer. */
export function decodeValue<T>(bytes: Uint8Array): T {
  return deserialize(Buffer.from(bytes));
}

/**
 * A communicator's control plane: the steps in which its ranks compare their calls and exchange small data.
 *
 * On one machine, a step is one of the step ring's. Across machines it has three parts: each machine gathers on its
 * ring, the machines' leaders send that to each other out of band, and they put what they got on their rings.
 */
export class ControlPlane implements WaitInfo {
  readonly members: Members;
  readonly ring: StepRing;
  readonly watchdog: Watchdog;
  readonly oob: OobChannel | undefined;
  /** A number that no other communicator of the job has. */
  readonly commId: number;
  readonly recorder: FlightRecorder;
  readonly label: number;
  slack = 0;
  readonly #barrier: Barrier;
  #code = 0;
  #signature = 0;
  /** The machines whose messages this rank is waiting for. */
  #lateMachines: readonly (readonly number[])[] = [];

  constructor(
    members: Members,
    ring: StepRing,
    liveness: Liveness,
    oob: OobChannel | undefined,
    timeout: number,
    commId: number,
  ) {
    this.commId = commId;
    this.recorder = liveness.recorder;
    this.label = liveness.labelOf(commId);
    this.members = members;
    this.ring = ring;
    this.oob = oob;
    this.watchdog = new Watchdog(members, ring.shared, liveness, oob, timeout);
    this.#barrier = new Barrier(this.ring);
  }

  /** The number of the current call, from 1 up. */
  get calls(): number {
    return this.ring.calls;
  }

  /** Starts a collective, which every step from now on stands for. */
  begin(call: Call): void {
    const { code, signature } = call;
    const number = this.ring.calls + 1;
    this.recorder.record(this.label, number, code, signature);
    // Across machines, calls are compared in `gather`, where every rank sees them all.
    if (this.oob === undefined) {
      this.ring.begin(number, code, signature);
    } else {
      this.ring.begin(number, 0, 0);
      this.#code = code;
      this.#signature = signature;
    }
  }

  /** One step with no data. Once it has finished, every rank has reached the same call. */
  matchCall(): Operation {
    return this.oob ? new Procedure(this.gather(NOTHING)) : this.#barrier.start();
  }

  /** One step, which gives every rank every rank's bytes. */
  *gather(own: Uint8Array): Steps<Uint8Array[]> {
    if (!this.oob) return yield* gatherOnRing(this.ring, own);
    const { machines, locals, rank, size } = this.members;
    const call = new Uint8Array(Float64Array.of(this.#code, this.#signature).buffer);
    const here = yield* gatherOnRing(this.ring, Buffer.concat([call, own]));
    const others = machines.filter((machine) => machine !== locals);

    const remote = rank === locals[0] ? pack(yield* this.#swap(pack(here), others)) : NOTHING;
    this.slack = 2 * SLACK_MS;
    const batches = unpack((yield* gatherOnRing(this.ring, remote))[0]!);
    this.slack = 0;

    const records = Array<Uint8Array>(size);
    for (const [i, member] of locals.entries()) records[member] = here[i]!;
    for (const [m, machine] of others.entries()) {
      for (const [i, record] of unpack(batches[m]!).entries()) records[machine[i]!] = record;
    }
    if (records.some((record) => call.some((byte, i) => byte !== record[i]))) {
      const described = records.map((record, member): [number, string] => {
        const [code, signature] = new Float64Array(Uint8Array.from(record.subarray(0, call.length)).buffer);
        return [member, describeCall(code!, signature!)];
      });
      throw mismatchError(this.calls, new Map(described));
    }
    return records.map((record) => record.subarray(call.length));
  }

  /**
   * One step, in which each rank first tries `action`. All get every rank's result or, if any threw, the lowest such
   * rank's error, after which the communicator still works.
   */
  *allGatherResults<T>(action: () => T): Steps<T[]> {
    const rank = this.watchdog.nameOf(this.members.rank);
    const outcome = outcomeOf(action, (error) => encodeFailure(attributed(error, rank)));
    // Peers that gave up on this rank have left their part of the step behind, so it would finish alone.
    this.watchdog.checkAll();
    const outcomes = (yield* this.gather(encodeValue(outcome))).map(decodeValue<typeof outcome>);
    return resultsOf(outcomes, (failure) => survivable(decodeFailure(failure)));
  }

  awaited(): number[] {
    const { locals, jobRanks } = this.members;
    const late = this.#lateMachines.filter(([first]) => !this.oob!.has(KIND.step, jobRanks[first!]!));
    return [...this.ring.missing().map((localRank) => locals[localRank]!), ...late.flat()];
  }

  describe(): string {
    return this.oob ? `call ${this.calls}, ${describeCall(this.#code, this.#signature)}` : this.ring.describePending();
  }

  /**
   * Leaves without waiting. Ranks that only sent have never looked at each other's calls, so the last of them to
   * leave may be the first to see a mismatch.
   */
  leave(): void {
    this.watchdog.leave();
    try {
      if (!this.watchdog.failure) this.ring.arrived(0);
    } catch (error) {
      throw this.watchdog.fail(error);
    }
    const { shared } = this.ring;
    const published = !this.watchdog.failure && shared.hasFailed ? shared.firstFailure() : undefined;
    if (published?.code === "mismatch" && published.ranks.includes(this.members.rank)) throw published;
  }

  /** Sends this machine's batch of records to the others, and returns theirs. */
  *#swap(batch: Uint8Array, others: readonly (readonly number[])[]): Steps<Uint8Array[]> {
    const oob = this.oob!;
    const leaders = others.map(([first]) => this.members.jobRanks[first!]!);
    oob.send(KIND.step, leaders, batch);
    this.#lateMachines = others;
    this.slack = SLACK_MS;
    for (oob.collect(); !leaders.every((from) => oob.has(KIND.step, from)); oob.collect()) yield;
    this.#lateMachines = [];
    progress.count++;
    while (!oob.transport.isFlushed()) yield;
    return leaders.map((from) => oob.take(KIND.step, from)!);
  }
}
