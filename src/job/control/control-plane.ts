import { deserialize, serialize } from "node:v8";
import { type Call, describeCall } from "../../core/call";
import { usageError } from "../../core/error";
import { type Operation, Procedure, progress, type Steps } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import { KIND, type Mailbox } from "../bootstrap/oob";
import { attributed, decodeFailure, encodeFailure, mismatchError, survivable } from "../health/failure";
import type { Flight } from "../health/flight-recorder";
import { type Lives, type Stall, Watch } from "../health/watchdog";
import { Barrier } from "./barrier";
import { gatherOnBoard, pack, unpack } from "./gather";
import type { Members } from "./members";
import type { Board } from "./step-ring";

/** Values go through the control plane, and every rank holds all of them at once. */
const MAX_VALUE_BYTES = 256 * MiB;

/** A machine's own ranks know best which of them is late, so those who wait for the machine wait a little longer. */
const SLACK_MS = 1000;

const NOTHING = new Uint8Array();

/** Throws `usage` unless the value can be sent. */
export function encodeValue(value: unknown): Uint8Array {
  let bytes: Uint8Array;
  try {
    bytes = serialize(value);
  } catch (error) {
    throw usageError(`The value cannot be cloned, so it cannot be sent: ${(error as Error).message}`);
  }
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
 * On one machine, a step is one on the board. Across machines it has three parts: each machine gathers on its board,
 * the machines' first ranks mail that to each other, and they put what they got on their boards.
 */
export class Control implements Stall {
  readonly members: Members;
  readonly board: Board;
  readonly watch: Watch;
  readonly mailbox: Mailbox | undefined;
  /** A number that no other communicator of the job has. */
  readonly context: number;
  readonly flight: Flight;
  readonly label: number;
  slack = 0;
  readonly #barrier: Barrier;
  #calls = 0;
  #code = 0;
  #signature = 0;
  /** The machines whose mail this rank is waiting for. */
  #unheard: readonly (readonly number[])[] = [];

  constructor(
    members: Members,
    board: Board,
    lives: Lives,
    mailbox: Mailbox | undefined,
    timeout: number,
    context: number,
  ) {
    this.context = context;
    this.flight = lives.flight;
    this.label = lives.labelOf(context);
    this.members = members;
    this.board = board;
    this.mailbox = mailbox;
    this.watch = new Watch(members, board.commons, lives, mailbox, timeout);
    this.#barrier = new Barrier(this.board);
  }

  /** The number of the current call, from 1 up. */
  get calls(): number {
    return this.#calls;
  }

  /** Starts a collective, which every step from now on stands for. */
  begin(call: Call): void {
    const { code, signature } = call;
    this.flight.record(this.label, ++this.#calls, code, signature);
    // Across machines, calls are compared in `gather`, where every rank sees them all.
    if (this.mailbox === undefined) {
      this.board.begin(this.#calls, code, signature);
    } else {
      this.#code = code;
      this.#signature = signature;
    }
  }

  /** One step with no data. Once it has finished, every rank has reached the same call. */
  agree(): Operation {
    return this.mailbox ? new Procedure(this.gather(NOTHING)) : this.#barrier.start();
  }

  /** One step, which gives every rank every rank's bytes. */
  *gather(own: Uint8Array): Steps<Uint8Array[]> {
    if (!this.mailbox) return yield* gatherOnBoard(this.board, own);
    const { machines, locals, rank, size } = this.members;
    const call = new Uint8Array(Float64Array.of(this.#code, this.#signature).buffer);
    const here = yield* gatherOnBoard(this.board, Buffer.concat([call, own]));
    const others = machines.filter((machine) => machine !== locals);

    const mail = rank === locals[0] ? pack(yield* this.#swap(pack(here), others)) : NOTHING;
    this.slack = 2 * SLACK_MS;
    const parcels = unpack((yield* gatherOnBoard(this.board, mail))[0]!);
    this.slack = 0;

    const records = Array<Uint8Array>(size);
    for (const [i, member] of locals.entries()) records[member] = here[i]!;
    for (const [m, machine] of others.entries()) {
      for (const [i, record] of unpack(parcels[m]!).entries()) records[machine[i]!] = record;
    }
    if (records.some((record) => call.some((byte, i) => byte !== record[i]))) {
      const described = records.map((record, member): [number, string] => {
        const [code, signature] = new Float64Array(Uint8Array.from(record.subarray(0, call.length)).buffer);
        return [member, describeCall(code!, signature!)];
      });
      throw mismatchError(this.#calls, new Map(described));
    }
    return records.map((record) => record.subarray(call.length));
  }

  /**
   * One step, in which each rank first tries `action`. All get every rank's result or, if any threw, the lowest such
   * rank's error, after which the communicator still works.
   */
  *together<T>(action: () => T): Steps<T[]> {
    let outcome: { value?: T; failure?: Uint8Array };
    try {
      outcome = { value: action() };
    } catch (error) {
      outcome = { failure: encodeFailure(attributed(error, this.watch.nameOf(this.members.rank))) };
    }
    // Peers that gave up on this rank have left their part of the step behind, so it would finish alone.
    this.watch.checkAll();
    const outcomes = (yield* this.gather(encodeValue(outcome))).map(decodeValue<typeof outcome>);
    const failure = outcomes.find((each) => each.failure)?.failure;
    if (failure) throw survivable(decodeFailure(failure));
    return outcomes.map(({ value }) => value!);
  }

  awaited(): number[] {
    const { locals, jobRanks } = this.members;
    const unheard = this.#unheard.filter(([first]) => !this.mailbox!.has(KIND.step, jobRanks[first!]!));
    return [...this.board.missing().map((localRank) => locals[localRank]!), ...unheard.flat()];
  }

  describe(): string {
    return this.mailbox
      ? `call ${this.#calls}, ${describeCall(this.#code, this.#signature)}`
      : this.board.describePending();
  }

  /**
   * Leaves without waiting. Ranks that only sent have never looked at each other's calls, so the last of them to
   * leave may be the first to see a mismatch.
   */
  leave(): void {
    this.watch.leave();
    try {
      if (!this.watch.failure) this.board.arrived(0);
    } catch (error) {
      throw this.watch.fail(error);
    }
    const { commons } = this.board;
    const published = !this.watch.failure && commons.hasFailed ? commons.firstFailure() : undefined;
    if (published?.code === "mismatch" && published.ranks.includes(this.members.rank)) throw published;
  }

  /** Sends this machine's parcel to the others, and returns theirs. */
  *#swap(parcel: Uint8Array, others: readonly (readonly number[])[]): Steps<Uint8Array[]> {
    const mailbox = this.mailbox!;
    const speakers = others.map(([first]) => this.members.jobRanks[first!]!);
    mailbox.send(KIND.step, speakers, parcel);
    this.#unheard = others;
    this.slack = SLACK_MS;
    for (mailbox.collect(); !speakers.every((from) => mailbox.has(KIND.step, from)); mailbox.collect()) yield;
    this.#unheard = [];
    progress.count++;
    while (!mailbox.courier.isFlushed()) yield;
    return speakers.map((from) => mailbox.take(KIND.step, from)!);
  }
}
