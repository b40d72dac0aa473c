import { noFTL } from "bun:jsc";
import { libc } from "../../../ffi/libc";
import type { Buffers } from "../../core/bind";
import { GATHERS, REDUCES, SCATTERS } from "../../core/call";
import { Backlog, type Network, type Pending } from "../../core/network";
import { progress } from "../../core/operation";
import { clip } from "../../core/size";
import { Barrier } from "../../job/control/barrier";
import type { RemoteOperation } from "../../job/control/machine-steps";
import type { StepRing } from "../../job/control/step-ring";
import { ALL, type Cell, type Stage } from "./column";
import type { Plan } from "./plan";

const [STARTING, EXCHANGING, MEETING] = [0, 1, 2];

/**
 * Runs a plan in ticks. In tick t a rank puts its input for round t in its inbox, a lane collects its column of round t - 1
 * from the inboxes, the columns that are due take their next stages, and every rank copies out of the round that has just ended.
 * The machine's ranks meet between ticks. Copies are made while the tick's messages are on their way.
 *
 * An inbox holds two rounds. A work area is written only after a call's first meeting, and an inbox read only before its
 * last, so one call can follow another at once.
 */
export class Pipeline implements RemoteOperation {
  readonly network: Network;
  /** Set once the network may go on using the work areas, after a call that never finished. */
  isInUse = false;
  readonly #rank: number;
  readonly #barrier: Barrier;
  readonly #table: Float64Array;
  /** The messages under way, oldest first, each with the tick that has to wait for it. */
  readonly #pending: { readonly message: Pending; readonly peer: number; readonly due: number }[] = [];
  readonly #backlog = new Backlog();
  #plan!: Plan;
  #buffers!: Buffers;
  #locals: readonly number[] = [];
  /** This rank's place on its machine. */
  #place = 0;
  /** The ticks that a column's stages take. */
  #span = 0;
  #tag = 0;
  #tick = 0;
  #phase = STARTING;

  constructor(network: Network, ring: StepRing, rank: number) {
    this.network = network;
    this.#rank = rank;
    this.#barrier = new Barrier(ring);
    this.#table = new Float64Array(Math.max(ring.size, 32) + 1);
    // The JIT's last tier would take a core for a fifth of a second over these, and a call's time is the network's anyway.
    const moves = [this.#post, this.#fold, this.#load, this.#collect, this.#deliver, this.#keepOwn, this.#read];
    const steps = [this.start, this.advance, this.#startTick, this.#hasExchanged];
    for (const method of [...moves, ...steps, network.send, network.receive, network.poll]) noFTL(method);
  }

  start(plan: Plan, buffers: Buffers, tag: number): this {
    this.#plan = plan;
    this.#buffers = buffers;
    this.#locals = plan.machines.ranks[plan.machines.own]!;
    this.#place = this.#locals.indexOf(this.#rank);
    this.#span = plan.columnAt(0).stages.length * plan.pace;
    this.#tag = tag;
    this.#tick = this.#locals.length > 1 ? 0 : 1;
    this.#phase = STARTING;
    return this;
  }

  advance(): boolean {
    const { rounds } = this.#plan;
    for (let ticks = 0; ticks < 16; ticks++) {
      const tick = this.#tick;
      if (this.#phase === STARTING) {
        this.#startTick(tick);
        if (tick === rounds + this.#span) return true;
        this.#phase = EXCHANGING;
      }
      if (this.#phase === EXCHANGING) {
        if (!this.#hasExchanged()) return false;
        this.#fold(tick);
        this.#barrier.start();
        this.#phase = MEETING;
      }
      const meets = this.#locals.length > 1 && (tick < rounds || tick >= this.#span);
      if (meets && !this.#barrier.advance()) return false;
      this.#tick++;
      this.#phase = STARTING;
      progress.count++;
    }
    return false;
  }

  awaited(): number[] {
    return this.#pending.filter(({ message, due }) => !message.isDone && due <= this.#tick).map(({ peer }) => peer);
  }

  abandon(): void {
    this.isInUse = this.network.abandon() || this.isInUse;
    this.#pending.length = 0;
  }

  #startTick(tick: number): void {
    const { rounds, lanes, pace } = this.#plan;
    const collects = tick >= 1 && tick <= rounds;
    if (this.#place < lanes) {
      if (collects) this.#collect(tick - 1);
      for (let round = tick - 1 + pace - this.#span; round < Math.min(rounds, tick); round += pace)
        if (round >= 0) this.#post(round, tick);
    }
    if (collects) this.#keepOwn(tick - 1);
    if (tick < rounds && this.#locals.length > 1) this.#load(tick);
    if (tick > this.#span) for (let lane = 0; lane < lanes; lane++) this.#deliver(tick - 1 - this.#span, lane);
  }

  #post(round: number, tick: number): void {
    const [{ network }, bank] = [this, this.#bank(round, this.#place)];
    for (const { machine, sends, at, bytes } of this.#stageOf(round, tick).messages) {
      const peer = this.#plan.machines.ranks[machine]![this.#place]!;
      for (let left = bytes, address = bank + at; left > 0; ) {
        const piece = Math.min(left, network.eagerBytes);
        left -= piece;
        const message = sends
          ? network.send(address, piece, peer, this.#tag, left === 0 && this.#backlog.isDue(peer, bytes))
          : network.receive(address, piece, peer, this.#tag);
        address += piece;
        if (!message.isDone) this.#pending.push({ message, peer, due: tick + this.#plan.pace - 1 });
      }
    }
  }

  #hasExchanged(): boolean {
    const pending = this.#pending;
    if (pending.length > 0) this.network.poll();
    for (; pending.length > 0 && pending[0]!.message.isDone; progress.count++) pending.shift();
    return pending.length === 0 || pending[0]!.due > this.#tick;
  }

  #fold(tick: number): void {
    const { rounds, lanes, pace, reduce } = this.#plan;
    if (!reduce || this.#place >= lanes) return;
    for (let round = tick - this.#span; round < Math.min(rounds, tick); round += pace) {
      if (round < 0) continue;
      const [{ fold }, bank] = [this.#stageOf(round, tick), this.#bank(round, this.#place)];
      if (!fold || fold.bytes === 0) continue;
      for (let i = 0; i < fold.terms.length; i++) this.#table[i] = bank + fold.terms[i]!;
      this.#table[fold.terms.length] = bank + fold.at;
      reduce(this.#table, fold.terms.length, 1, fold.bytes);
    }
  }

  /** A lane reads its own input where it is, unless that must be converted. */
  #load(round: number): void {
    const plan = this.#plan;
    const { call, width } = plan;
    const [first, end] = call.has(SCATTERS) ? [0, call.size] : [call.root, call.root + 1];
    for (let lane = 0; lane < plan.lanes; lane++) {
      if (lane === this.#place && !plan.converter) continue;
      const offset = plan.offsetOf(round, lane);
      for (let to = first; to < end; to++) {
        const bytes = clip(offset, width, call.bytesBetween(this.#rank, to));
        this.#read(this.#inbox(this.#place, round, lane, to), this.#input(to) + offset, bytes);
      }
    }
  }

  #collect(round: number): void {
    const plan = this.#plan;
    const [offset, bank] = [plan.offsetOf(round, this.#place), this.#bank(round, this.#place)];
    const { length } = this.#locals;
    for (const cell of plan.columnAt(offset).collected) {
      const { at, bytes, skip, from, to } = cell;
      if (bytes === 0) continue;
      if (length === 1) {
        this.#read(bank + at, this.#input(Math.max(0, to)) + offset + skip / plan.widening, bytes / plan.widening);
      } else if (from !== ALL) {
        libc.raw.memcpy(bank + at, this.#termOf(this.#locals.indexOf(from), round, cell), bytes);
      } else {
        for (let place = 0; place < length; place++) this.#table[place] = this.#termOf(place, round, cell);
        this.#table[length] = bank + at;
        plan.reduce!(this.#table, length, 1, bytes);
      }
    }
  }

  /** Where the rank in that place has its input for a cell of this rank's column. */
  #termOf(place: number, round: number, { to, skip }: Cell): number {
    const [plan, block] = [this.#plan, Math.max(0, to)];
    if (place !== this.#place || plan.converter) return this.#inbox(place, round, this.#place, block) + skip;
    return this.#input(block) + plan.offsetOf(round, place) + skip;
  }

  /** A block that only this rank gets from itself is in no column. */
  #keepOwn(round: number): void {
    const plan = this.#plan;
    const { call } = plan;
    if (call.has(REDUCES) || !call.has(SCATTERS | GATHERS) || call.name === "allGather") return;
    const offset = plan.offsetOf(round, 0);
    const bytes = clip(offset, plan.lanes * plan.width, call.bytesBetween(this.#rank, this.#rank));
    const [to, from] = [this.#output(this.#rank), this.#input(this.#rank)];
    if (bytes > 0 && to !== from) libc.raw.memcpy(to + offset, from + offset, bytes);
  }

  #deliver(round: number, lane: number): void {
    const plan = this.#plan;
    const [offset, bank] = [plan.offsetOf(round, lane), this.#bank(round, lane)];
    for (const { at, bytes, skip, from, to } of plan.columnAt(offset).delivered) {
      if (bytes === 0 || (to !== ALL && to !== this.#rank)) continue;
      const output = this.#output(Math.max(0, from));
      if (from === this.#rank && output === this.#input(from)) continue;
      const target = output + offset + skip / plan.widening;
      if (plan.converter) plan.converter.finish(target, bank + at, bytes / plan.widening);
      else libc.raw.memcpy(target, bank + at, bytes);
    }
  }

  #read(to: number, input: number, bytes: number): void {
    const { converter } = this.#plan;
    if (bytes === 0) return;
    if (converter) converter.prepare(to, input, bytes);
    else libc.raw.memcpy(to, input, bytes);
  }

  #stageOf(round: number, tick: number): Stage {
    return this.#plan.columnAt(this.#plan.offsetOf(round, this.#place)).stages[
      Math.floor((tick - 1 - round) / this.#plan.pace)
    ]!;
  }

  #input(to: number): number {
    return this.#buffers.inputAddress + this.#plan.call.inputOffset(this.#rank, to);
  }

  #output(from: number): number {
    return this.#buffers.outputAddress + this.#plan.call.outputOffset(from, this.#rank);
  }

  #bank(round: number, lane: number): number {
    const { machines, banks, bankBytes } = this.#plan;
    return machines.workAreas[lane]! + (round % banks) * bankBytes;
  }

  #inbox(place: number, round: number, lane: number, to: number): number {
    const { machines, call, lanes, width, widening } = this.#plan;
    const column = (round % 2) * lanes + lane;
    return machines.inboxes[place]! + (call.has(SCATTERS) ? column * call.size + to : column) * width * widening;
  }
}
