import { REDUCES, SCATTERS } from "../../core/call";
import { clip } from "../../core/size";
import { ALL, type Cell, type Stage } from "./column";
import type { Plan } from "./plan";

/**
 * `LOAD` copies from the input, `STORE` to the output, `KEEP` from the one to the other, and `COPY` within shared memory.
 * `AWAIT` waits for the messages that are due, and `MEET` for the machine's other ranks.
 */
export const [LOAD, STORE, KEEP, COPY, FOLD, SEND, RECEIVE, AWAIT, MEET] = [0, 1, 2, 3, 4, 5, 6, 7, 8] as const;

/** One thing that a rank does in a call. Places in the caller's buffers are offsets, and all others are addresses. */
export interface Move {
  readonly kind: number;
  readonly to: number;
  readonly from: number;
  readonly bytes: number;
  /** Of a message. */
  readonly peer: number;
  /** The tick that has to wait for a message, or that an `AWAIT` ends. */
  readonly due: number;
  /** What a fold combines, in order. `OWN` stands for this rank's input at `from`. */
  readonly terms: readonly number[];
}

export const OWN = -1;

/** A longer call is listed in parts of about this many moves, each time that it is made. */
const MOST_MOVES = 512;
const NO_TERMS: readonly number[] = [];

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
  readonly list: Move[] = [];
  readonly #rank: number;
  readonly #locals: readonly number[];
  /** This rank's place on its machine. */
  readonly #place: number;
  /** The ticks that a column's stages take. */
  readonly #span: number;
  /** The next tick to list, and the last that has to wait for a message. */
  #tick = 0;
  #lastDue = -1;
  #isWhole = false;

  constructor(plan: Plan, rank: number) {
    this.plan = plan;
    this.#rank = rank;
    this.#locals = plan.machines.ranks[plan.machines.own]!;
    this.#place = this.#locals.indexOf(rank);
    this.#span = plan.columnAt(0).stages.length * plan.pace;
  }

  /** Lists the call's first moves. */
  rewind(): void {
    if (this.#isWhole) return;
    [this.#tick, this.#lastDue] = [0, -1];
    this.refill();
    this.#isWhole = this.isLast;
  }

  /** Whether the list ends the call. */
  get isLast(): boolean {
    return this.#tick > this.plan.rounds + this.#span;
  }

  /** Lists the next ones in their place. */
  refill(): void {
    for (this.list.length = 0; this.list.length < MOST_MOVES && !this.isLast; this.#tick++) this.#listTick(this.#tick);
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

    if (tick <= this.#lastDue) this.list.push(moveOf(AWAIT, 0, 0, 0, { due: tick }));
    forRounds(tick - span, ({ fold }, bank) => {
      if (fold) this.#add(FOLD, bank + fold.at, 0, fold.bytes, { terms: fold.terms.map((at) => bank + at) });
    });
    if (hasPeers && (tick < rounds || tick >= span)) this.list.push(moveOf(MEET, 0, 0, 0));
  }

  #post({ messages }: Stage, bank: number, due: number): void {
    for (const { machine, sends, at, bytes } of messages) {
      const peer = this.plan.machines.ranks[machine]![this.#place]!;
      this.#add(sends ? SEND : RECEIVE, bank + at, bank + at, bytes, { peer, due });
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
      if (terms.length > 1) this.#add(FOLD, bank + at, own, bytes, { terms });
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

  #add(kind: number, to: number, from: number, bytes: number, rest?: Partial<Move>): void {
    if (bytes > 0) this.list.push(moveOf(kind, to, from, bytes, rest));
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

/** All have one shape, which keeps the loop that makes them short. */
function moveOf(kind: number, to: number, from: number, bytes: number, rest?: Partial<Move>): Move {
  return { kind, to, from, bytes, peer: rest?.peer ?? 0, due: rest?.due ?? 0, terms: rest?.terms ?? NO_TERMS };
}
