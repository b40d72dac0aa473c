import { REDUCES, SCATTERS } from "../../core/call";
import type { Wire } from "../../core/network";
import { clip, KiB } from "../../core/size";
import { ALL, type Cell, type Stage } from "./column";
import type { Plan } from "./plan";

/**
 * `LOAD` copies from the input, `STORE` to the output, `KEEP` from the one to the other, and `COPY` within shared memory.
 * `AWAIT` waits for the messages that are due, and `MEET` for the machine's other ranks.
 */
export const [LOAD, STORE, KEEP, COPY, FOLD, SEND, RECEIVE, AWAIT, MEET] = [0, 1, 2, 3, 4, 5, 6, 7, 8];

/**
 * The numbers of a move. Places in the caller's buffers are offsets, and all others are addresses. `DUE` is the tick that has to
 * wait for a message, or that an `AWAIT` ends. The last piece of a send has the whole message's size as its `TO`.
 * A fold's `PEER` tells where its terms are, after the last move: their count, and then each one's address.
 */
export const [KIND, TO, FROM, BYTES, PEER, DUE, REQUEST, MOVE] = [0, 1, 2, 3, 4, 5, 6, 7];

/** As a term, this rank's input at the fold's `FROM`. */
export const OWN = 0;

/** Messages are cut into eager ones. But between two ranks, one that is longer than this costs less with a handshake. */
const CUT_BYTES = 128 * KiB;

/**
 * One rank's moves for a plan, tick by tick. In tick t a rank puts its input for round t in its inbox, a lane collects its
 * column of round t - 1 from the inboxes, the columns that are due take their next stages, and every rank copies out of the round that
 * has just ended. The machine's ranks meet between ticks. Copies are made while the tick's messages are on their way.
 *
 * An inbox holds two rounds. A work area is written only after a call's first meeting, and an inbox read only before its
 * last, so one call can follow another at once.
 */
export class Moves {
  readonly plan: Plan;
  readonly list: Float64Array;
  /** Where in the list the moves end. */
  readonly end: number;
  readonly #wire: Wire;
  readonly #rank: number;
  readonly #locals: readonly number[];
  /** This rank's place on its machine. */
  readonly #place: number;
  /** The ticks that a column's stages take. */
  readonly #span: number;
  readonly #moves: number[] = [];
  readonly #terms: number[] = [];
  /** The last tick that has to wait for a message. */
  #lastDue = -1;

  /** The wire is made to reach the peers. */
  constructor(plan: Plan, rank: number, wire: Wire) {
    this.plan = plan;
    this.#wire = wire;
    this.#rank = rank;
    this.#locals = plan.machines.ranks[plan.machines.own]!;
    this.#place = this.#locals.indexOf(rank);
    this.#span = plan.columnAt(0).stages.length * plan.pace;
    for (let tick = 0; tick <= plan.rounds + this.#span; tick++) this.#listTick(tick);
    this.end = this.#moves.length;
    this.list = new Float64Array(this.#moves.splice(0).concat(this.#terms.splice(0)));
  }

  #listTick(tick: number): void {
    const { rounds, lanes, pace } = this.plan;
    const [span, isLane, hasPeers] = [this.#span, this.#place < lanes, this.#locals.length > 1];
    const collects = tick >= 1 && tick <= rounds;
    const forRounds = (first: number, list: (stage: Stage, bank: number) => void): void => {
      for (let round = first; isLane && round < Math.min(rounds, tick); round += pace) {
        if (round < 0) continue;
        const { stages } = this.plan.columnAt(this.plan.offsetOf(round, this.#place));
        list(stages[Math.floor((tick - 1 - round) / pace)]!, this.#bank(round, this.#place));
      }
    };
    if (collects && isLane) this.#collect(tick - 1);
    forRounds(tick - 1 + pace - span, (stage, bank) => this.#post(stage, bank, tick + pace - 1));
    if (collects) this.#keepOwn(tick - 1);
    if (tick < rounds && hasPeers) this.#load(tick);
    if (tick > span) for (let lane = 0; lane < lanes; lane++) this.#deliver(tick - 1 - span, lane);
    if (tick === rounds + span) return;

    if (tick <= this.#lastDue) this.#moves.push(AWAIT, 0, 0, 0, 0, tick, 0);
    forRounds(tick - span, ({ fold }, bank) => {
      if (fold)
        this.#fold(
          bank + fold.at,
          0,
          fold.bytes,
          fold.terms.map((at) => bank + at),
        );
    });
    if (hasPeers && (tick < rounds || tick >= span)) this.#moves.push(MEET, 0, 0, 0, 0, 0, 0);
  }

  #post({ messages }: Stage, bank: number, due: number): void {
    for (const { machine, sends, at, bytes } of messages) {
      const peer = this.plan.machines.ranks[machine]![this.#place]!;
      const most = bytes > CUT_BYTES && this.plan.call.size === 2 ? bytes : this.#wire.eagerBytes;
      for (let done = 0; done < bytes; done += most) {
        const [address, piece] = [bank + at + done, Math.min(most, bytes - done)];
        this.#wire.reach(peer, sends);
        if (sends) this.#add(SEND, done + piece === bytes ? bytes : 0, address, piece, peer, due);
        else this.#add(RECEIVE, address, 0, piece, peer, due);
      }
      this.#lastDue = due;
    }
  }

  /** A lane reads its own input where it is, unless that must be converted. */
  #load(round: number): void {
    const { plan } = this;
    const { call, width } = plan;
    const [first, end] = call.has(SCATTERS) ? [0, call.size] : [call.root, call.root + 1];
    for (let lane = 0; lane < plan.lanes; lane++) {
      if (lane === this.#place && !plan.converter) continue;
      const offset = plan.offsetOf(round, lane);
      for (let to = first; to < end; to++) {
        const bytes = clip(offset, width, call.bytesBetween(this.#rank, to));
        this.#add(LOAD, this.#inbox(this.#place, round, lane, to), call.inputOffset(this.#rank, to) + offset, bytes);
      }
    }
  }

  #collect(round: number): void {
    const { plan } = this;
    const [offset, bank] = [plan.offsetOf(round, this.#place), this.#bank(round, this.#place)];
    for (const cell of plan.columnAt(offset).collected) {
      const { at, bytes, skip, from, to } = cell;
      const own = plan.call.inputOffset(this.#rank, Math.max(0, to)) + offset + skip / plan.widening;
      const terms = (from === ALL ? this.#locals : [from]).map((rank) => this.#termOf(rank, round, cell));
      if (terms.length > 1) this.#fold(bank + at, own, bytes, terms);
      else if (terms[0] === OWN) this.#add(LOAD, bank + at, own, bytes / plan.widening);
      else this.#add(COPY, bank + at, terms[0]!, bytes);
    }
  }

  /** Where a rank of this machine has its input for a cell of this rank's column. */
  #termOf(rank: number, round: number, { to, skip }: Cell): number {
    if (rank === this.#rank && (this.#locals.length === 1 || !this.plan.converter)) return OWN;
    return this.#inbox(this.#locals.indexOf(rank), round, this.#place, Math.max(0, to)) + skip;
  }

  /** What a rank gets from itself alone goes straight to its output. */
  #keepOwn(round: number): void {
    const [{ plan }, rank] = [this, this.#rank];
    const { call } = plan;
    if (call.has(REDUCES)) return;
    const offset = plan.offsetOf(round, 0);
    const bytes = clip(offset, plan.lanes * plan.width, call.bytesBetween(rank, rank));
    this.#add(KEEP, call.outputOffset(rank, rank) + offset, call.inputOffset(rank, rank) + offset, bytes);
  }

  #deliver(round: number, lane: number): void {
    const [{ plan }, rank] = [this, this.#rank];
    const [offset, bank] = [plan.offsetOf(round, lane), this.#bank(round, lane)];
    for (const { at, bytes, skip, from, to } of plan.columnAt(offset).delivered) {
      if (from === rank || (to !== ALL && to !== rank)) continue;
      const output = plan.call.outputOffset(Math.max(0, from), rank) + offset + skip / plan.widening;
      this.#add(STORE, output, bank + at, bytes / plan.widening);
    }
  }

  #fold(to: number, own: number, bytes: number, terms: readonly number[]): void {
    this.#add(FOLD, to, own, bytes, this.#terms.length);
    this.#terms.push(terms.length, ...terms);
  }

  #add(kind: number, to: number, from: number, bytes: number, peer = 0, due = 0): void {
    if (bytes > 0) this.#moves.push(kind, to, from, bytes, peer, due, 0);
  }

  #bank(round: number, lane: number): number {
    const { machines, banks, bankBytes } = this.plan;
    return machines.workAreas[lane]! + (round % banks) * bankBytes;
  }

  #inbox(place: number, round: number, lane: number, to: number): number {
    const { machines, call, lanes, width, widening } = this.plan;
    const column = (round % 2) * lanes + lane;
    return machines.inboxes[place]! + (call.has(SCATTERS) ? column * call.size + to : column) * width * widening;
  }
}
