import { deserialize } from "node:v8";
import type { Call } from "../../core/call";
import { cloneToBytes } from "../../core/clone";
import { usageError } from "../../core/error";
import type { Network } from "../../core/network";
import { type Operation, outcomeOf, Procedure, resultsOf, type Steps } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import type { OobChannel } from "../bootstrap/oob";
import { attributed, decodeFailure, encodeFailure, survivable } from "../health/failure";
import type { FlightRecorder } from "../health/flight-recorder";
import { type Liveness, type WaitInfo, Watchdog } from "../health/watchdog";
import { Barrier } from "./barrier";
import { gatherOnRing } from "./gather";
import type { MachineSteps } from "./machine-steps";
import type { Members } from "./members";
import type { StepRing } from "./step-ring";

/** Values go through the control plane, and every rank holds all of them at once. */
const MAX_VALUE_BYTES = 256 * MiB;

/** Throws `usage` unless the value can be sent. */
export function encodeValue(value: unknown): Uint8Array {
  const bytes = cloneToBytes(value);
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
 * On one machine, a step is one of the step ring's. Across machines it is one of `MachineSteps`.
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
  readonly machines: MachineSteps | undefined;
  readonly #barrier: Barrier;
  /** The ring's step for the last call that ran ahead. */
  #launchedStep: number | undefined;

  constructor(
    members: Members,
    ring: StepRing,
    liveness: Liveness,
    oob: OobChannel | undefined,
    timeout: number,
    commId: number,
    network?: Network,
  ) {
    this.commId = commId;
    this.recorder = liveness.recorder;
    this.label = liveness.labelOf(commId);
    this.members = members;
    this.ring = ring;
    this.oob = oob;
    this.watchdog = new Watchdog(members, ring.shared, liveness, oob, timeout);
    this.#barrier = new Barrier(this.ring);
    this.machines =
      oob &&
      new (require("./machine-steps") as typeof import("./machine-steps")).MachineSteps(
        members,
        ring,
        oob,
        this.watchdog,
        network,
      );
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
    (this.machines ?? this.ring).begin(number, code, signature);
  }

  /** One step with no data. Once it has finished, every rank has reached the same call. */
  matchCall(): Operation {
    return this.machines ? this.machines.barrier() : this.#barrier.start();
  }

  /** Whether the members are few enough for `postCall`. */
  get canPost(): boolean {
    return this.machines?.canPost ?? true;
  }

  /** The first half of such a step, which waits only if this rank is far ahead. All ranks take it for the same calls. */
  postCall(): Operation {
    return this.machines ? new Procedure(this.machines.post()) : this.#barrier.start(false);
  }

  /** The second half. It throws `mismatch` if the ranks disagree. */
  hasMatched(spins?: number): boolean {
    return this.machines ? this.machines.hasMatched() : this.ring.arrived(spins);
  }

  /** Notes that the call is being launched without that. */
  runAhead(): void {
    if (this.machines) this.machines.runAhead();
    else this.#launchedStep = this.ring.posted;
  }

  /** Whether such a call has yet to be seen to match. Until then, nobody may be told that its work has finished. */
  get isAhead(): boolean {
    if (this.#launchedStep !== undefined && ((this.#launchedStep - this.ring.checked) | 0) <= 0)
      this.#launchedStep = undefined;
    return this.machines?.isAhead ?? this.#launchedStep !== undefined;
  }

  /** One step, which gives every rank every rank's bytes. */
  gather(own: Uint8Array): Steps<Uint8Array[]> {
    return this.machines ? this.machines.gather(own) : gatherOnRing(this.ring, own);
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

  get slack(): number {
    return this.machines?.slack ?? 0;
  }

  get linger(): number {
    return this.machines?.linger ?? 0;
  }

  get hint(): string | undefined {
    return this.machines?.hint;
  }

  awaited(): number[] {
    return this.machines?.awaited() ?? this.ring.missing();
  }

  describe(): string {
    return this.machines ? this.machines.describe() : this.ring.describePending();
  }

  /** Tells the peers that this rank is gone. */
  sayGoodbye(): void {
    this.watchdog.leave(this.machines?.lastWords());
    this.machines?.links.close();
  }

  /**
   * Leaves without waiting. Ranks that only sent have never looked at each other's calls, so the last of them to
   * leave may be the first to see a mismatch.
   */
  leave(): void {
    const verdict = this.machines?.lastLook();
    if (verdict) this.watchdog.fail(verdict);
    this.sayGoodbye();
    if (verdict) throw this.watchdog.failure;
    try {
      if (!this.watchdog.failure && !this.machines) this.ring.arrived(0);
    } catch (error) {
      throw this.watchdog.fail(error);
    }
    const { shared } = this.ring;
    const published = !this.watchdog.failure && shared.hasFailed ? shared.firstFailure() : undefined;
    if (published?.code === "mismatch" && published.ranks.includes(this.members.rank)) throw published;
  }
}
