import { type BuncclError, hasCode, note, showRanks } from "../../core/error";
import { LONG_WAIT_MS, longWait, WaitClock } from "../../core/wait-clock";
import { heedSignalsBefore } from "../../host/signals";
import { KIND, type OobChannel } from "../bootstrap/oob";
import type { Members } from "../control/members";
import type { SharedState } from "../control/shared-state";
import { attributed, decodeFailure, encodeFailure, isSurvivable, peerLostError, timeoutError } from "./failure";
import type { FlightRecorder } from "./flight-recorder";

/** What a job knows of its ranks, by their numbers in the job. */
export interface Liveness {
  /** How a rank ended, or undefined while it lives. */
  exitReasonOf(rank: number): string | undefined;
  /** Says which ranks this one has long been waiting for. */
  publishAwaited(ranks: readonly number[]): void;
  /** What a rank on this machine has said of that within some milliseconds. */
  awaitedBy(rank: number, within: number): number[];
  /** Whether this rank may print a note on a wait, as none on this machine has within some milliseconds. */
  claimNote(within: number): boolean;
  /** Told of each failure that this rank is about to throw. `culprit` is a rank that was lost. */
  noteFailure(culprit: number | undefined): void;
  /** Says where this machine's ranks were, unless that has been said for this failure. */
  report(failure: BuncclError, culprit: number | undefined): void;
  /** A likely reason why data from another machine does not come, as sentences and a space, or nothing. */
  networkHint(): string;
  /** Where this rank's calls are recorded. */
  readonly recorder: FlightRecorder;
  /** A small number by which reports call the communicator that has this context. */
  labelOf(commId: number): number;
}

/** What an operation is stalled on. */
export interface WaitInfo {
  /** The ranks that it cannot go on without. It is empty where a library is doing the waiting. */
  awaited(): number[];
  /** The call, for messages. */
  describe(): string;
  /** Milliseconds past the deadline that it leaves to ranks that can name the culprit better. */
  readonly slack: number;
  /** Milliseconds for which data from a rank that has closed may still be on its way. */
  readonly linger?: number;
  /** A likely cause of a timeout, as a sentence and a space. */
  readonly hint?: string | undefined;
  /** Whether it moves so slowly that a nap between looks costs nothing. */
  readonly isSlow?: boolean;
  /** Where its ranks are watched, if they are not those of the communicator that waits. */
  readonly watchdog?: Watchdog;
}

/** Past this share of the deadline, the error is near enough to say it. */
const LAST_NOTE = 0.9;

/** How many failures have been thrown at this thread's script, by any communicator. */
export const thrown = { count: 0 };

/** Sees to it that no wait of a communicator outlasts its peers or its deadline, and that all ranks hear why. */
export class Watchdog {
  /** Milliseconds that any one wait may last. */
  timeout: number;
  /** Run once, when this rank first hears of a failure. They release whatever waits on a GPU. */
  readonly onFailure: ((failure: BuncclError) => void)[] = [];
  /** Run before the failure reaches the caller. They wait for this rank's own work on the caller's buffers. */
  readonly beforeThrow: (() => void)[] = [];
  /** In a subset, the parent's ranks, by which errors name its members and then its helpers. */
  names: readonly number[] | undefined;
  helpers = 0;
  /** Whether a blocking call has thrown the failure at the caller, who so knows that unfinished results are undefined. */
  isSurfaced = false;
  /** Whether a promise has been rejected with it. */
  isRejected = false;
  readonly #members: Members;
  readonly #shared: SharedState;
  readonly #liveness: Liveness;
  readonly #oob: OobChannel | undefined;
  #failure: BuncclError | undefined;
  /** Those that watch over the same calls, with this one. */
  #linked: Watchdog[] = [this];
  /** For each rank that has been seen to leave, the time since. */
  readonly #gone = new Map<number, WaitClock>();

  /** There is an out-of-band channel if the members span machines. */
  constructor(members: Members, shared: SharedState, liveness: Liveness, oob: OobChannel | undefined, timeout: number) {
    this.timeout = timeout;
    this.#members = members;
    this.#shared = shared;
    this.#liveness = liveness;
    this.#oob = oob;
  }

  /** The failure that this rank has thrown, if any. */
  get failure(): BuncclError | undefined {
    return this.#failure;
  }

  /** Throws the first failure that has been published on this machine. */
  check(): void {
    if (this.#shared.hasFailed) throw this.#adopt();
  }

  /** The same, after reading the messages from other machines. */
  checkAll(): void {
    this.#oob?.collect();
    if (this.#oob?.failure) this.#shared.publishFailure(decodeFailure(this.#oob.failure));
    this.check();
  }

  /** Returns an error, which is about to be thrown at the caller. It is by default the failure that has been published. */
  surface(error: unknown = this.#adopt()): unknown {
    if (error !== this.#failure) return error;
    // It may have been found in another call, or from the event loop.
    if (!this.isSurfaced) Error.captureStackTrace(error as BuncclError, this.surface);
    thrown.count++;
    for (const each of this.#linked) each.isSurfaced ||= each.#failure !== undefined;
    this.letGo();
    heedSignalsBefore(error);
    return error;
  }

  /** After a failure, returns once nothing of this rank's will touch the buffers of the calls that it ended. */
  letGo(): void {
    for (const each of this.#linked) if (each.#failure) for (const wait of each.beforeThrow) wait();
  }

  /** For ranks that do part of another communicator's calls: what either throws at the caller counts for both. */
  link(other: Watchdog): void {
    this.#linked = other.#linked;
    this.#linked.push(this);
  }

  /** Publishes an error unless another came first, and returns the one to throw. */
  fail(error: unknown): unknown {
    if (isSurvivable(error)) return error;
    const isAboutPeers = hasCode(error, "mismatch", "timeout");
    const own = isAboutPeers ? error : attributed(error, this.nameOf(this.#members.rank));
    if (this.#failure || !this.#shared.publishFailure(own)) return this.#adopt();
    this.#notifyOtherMachines(KIND.failed, encodeFailure(own));
    return this.#adopt(own);
  }

  /** Throws if an operation that has not moved for `waited` milliseconds never will. */
  inspect(waitInfo: WaitInfo, waited: number, timeout = this.timeout): void {
    this.checkAll();
    const awaited = waitInfo.awaited();
    for (let rank = 0; rank < this.#members.size; rank++) {
      const exitReason = this.#exitReasonOf(rank, awaited);
      if (!exitReason) continue;
      const isNews = !this.#gone.has(rank);
      const goneFor = this.#gone.getOrInsertComputed(rank, () => new WaitClock()).read();
      // It may have done its part, and then left, since the operation last looked.
      const hasDoneIt = awaited.length > 0 ? !waitInfo.awaited().includes(rank) && awaited.includes(rank) : isNews;
      if (hasDoneIt || (this.hasClosed(rank) && goneFor < (waitInfo.linger ?? 0))) continue;
      const told = this.#isHelper(rank) ? `was a helper, and ${exitReason}` : exitReason;
      throw this.fail(peerLostError(this.nameOf(rank), told, waitInfo.describe()));
    }
    if (waited <= longWait(timeout) / 4) return;
    const suspects = awaited.length > 0 ? awaited : this.#openPeers();
    this.mention(suspects, waitInfo, waited, timeout);
    if (waited <= timeout + waitInfo.slack) return;
    const late = this.#causesOf(suspects);
    const hint = late.some((rank) => this.#withHelpers.#isHelper(rank))
      ? "Every helper must be in serve(). "
      : waitInfo.hint;
    throw this.fail(
      timeoutError(
        late.map((rank) => this.nameOf(rank)),
        timeout,
        waitInfo.describe(),
        this.#networkHint(late) + (hint ?? ""),
      ),
    );
  }

  /** Tells the other ranks whom a long wait is for. If it has a deadline, one rank of the machine tells the user too. */
  mention(
    suspects: readonly number[],
    waitInfo: Pick<WaitInfo, "describe" | "slack">,
    waited: number,
    timeout = this.timeout,
  ): void {
    const { jobRanks, rank } = this.#members;
    const long = longWait(timeout);
    if (waited <= long / 4) return;
    this.#liveness.publishAwaited(suspects.map((other) => jobRanks[other]!));
    // A script that gives one call a short deadline expects it to pass now and then.
    const isLong = waited > (timeout === this.timeout ? long : LONG_WAIT_MS);
    const isDue = isLong && waited < LAST_NOTE * timeout && Number.isFinite(timeout + waitInfo.slack);
    if (!isDue || !this.#liveness.claimNote(Math.max(long, waited / 2))) return;
    const causes = this.#causesOf(suspects).map((cause) => this.nameOf(cause));
    const whom = causes.length > 0 ? ` for ${showRanks(causes)}` : "";
    const seconds = (milliseconds: number): number => Number((milliseconds / 1000).toPrecision(2));
    note(
      `Rank ${this.nameOf(rank)} has been waiting ${seconds(waited)} s${whom} in ${waitInfo.describe()}. ` +
        `${this.#networkHint(suspects)}It gives up at ${seconds(timeout)} s.`,
    );
  }

  /** Fails the communicator if a member has died, so that ranks which wait in it for this one stop. */
  noticeDeaths(call: string): void {
    for (const [rank, jobRank] of this.#members.jobRanks.entries()) {
      const exitReason = rank !== this.#members.rank && !this.hasClosed(rank) && this.#liveness.exitReasonOf(jobRank);
      if (exitReason) this.fail(peerLostError(this.nameOf(rank), exitReason, call));
    }
  }

  /** The number by which errors call a rank. */
  nameOf(rank: number): number {
    return this.names?.[rank] ?? rank;
  }

  hasClosed(rank: number): boolean {
    const localRank = this.#members.localRankOf(rank);
    return localRank >= 0
      ? this.#shared.hasClosed(localRank)
      : this.#oob!.closedRanks.has(this.#members.jobRanks[rank]!);
  }

  /** Tells the peers that this rank is gone. */
  leave(lastWords?: Uint8Array): void {
    this.#shared.markClosed();
    this.#notifyOtherMachines(KIND.closed, lastWords);
    this.#oob?.close();
  }

  /** How a rank left, if that dooms the wait. One that closed has done all that it started. */
  #exitReasonOf(rank: number, awaited: readonly number[]): string | undefined {
    const localRank = this.#members.localRankOf(rank);
    const jobRank = this.#members.jobRanks[rank]!;
    const isAwaited = awaited.includes(rank);
    if (rank === this.#members.rank || (localRank >= 0 && !isAwaited && awaited.length > 0)) return undefined;
    const exitReason = this.#liveness.exitReasonOf(jobRank);
    if (this.hasClosed(rank)) return isAwaited ? "closed its communicator or exited" : undefined;
    return exitReason;
  }

  /** The one that watches these members' helpers too, if they have any. It numbers the members alike. */
  get #withHelpers(): Watchdog {
    return this.#linked.find(({ helpers }) => helpers > 0) ?? this;
  }

  #awaitedBy(jobRank: number): number[] {
    return this.#liveness.awaitedBy(jobRank, longWait(this.timeout) / 2);
  }

  #openPeers(): number[] {
    return [...this.#members.jobRanks.keys()].filter((rank) => rank !== this.#members.rank && !this.hasClosed(rank));
  }

  /**
   * A rank that is itself waiting, in any communicator, is not at fault, so the blame goes on to those that it waits
   * for. If none of those is a member or a helper, the awaited ranks are all that can be named.
   */
  #causesOf(awaited: readonly number[]): readonly number[] {
    const { jobRanks } = this.#withHelpers.#members;
    const [reached, causes] = [new Set(awaited.map((rank) => jobRanks[rank]!)), [] as number[]];
    for (const jobRank of reached) {
      const next = this.#awaitedBy(jobRank);
      if (next.length === 0 && jobRanks.includes(jobRank)) causes.push(jobRanks.indexOf(jobRank));
      for (const other of next) reached.add(other);
    }
    return causes.length > 0 ? causes.sort((a, b) => a - b) : awaited;
  }

  #networkHint(ranks: readonly number[]): string {
    const members = this.#withHelpers.#members;
    return ranks.some((rank) => members.localRankOf(rank) < 0) ? this.#liveness.networkHint() : "";
  }

  #isHelper(rank: number): boolean {
    return rank >= this.#members.size - this.helpers;
  }

  #notifyOtherMachines(kind: number, body?: Uint8Array): void {
    const { jobRanks } = this.#members;
    this.#oob?.send(
      kind,
      jobRanks.filter((_, rank) => this.#members.localRankOf(rank) < 0),
      body,
    );
  }

  #adopt(own?: BuncclError): BuncclError {
    if (!this.#failure) {
      this.#failure = own ?? this.#shared.firstFailure();
      const lost = this.#failure.code === "peer-lost" ? this.#failure.ranks[0] : undefined;
      const named = this.#members.jobRanks.filter((_, rank) => this.nameOf(rank) === lost);
      const culprit = named.find((jobRank) => this.#liveness.exitReasonOf(jobRank)) ?? named[0];
      this.#liveness.noteFailure(culprit);
      for (const release of this.onFailure) release(this.#failure);
      // A rank that has closed has said why itself.
      const hasClosed = culprit !== undefined && this.hasClosed(this.#members.jobRanks.indexOf(culprit));
      if (/^(mismatch|timeout|peer-lost)$/.test(this.#failure.code) && !hasClosed)
        this.#liveness.report(this.#failure, culprit);
    }
    return this.#failure;
  }
}
