import { noFTL } from "bun:jsc";
import type { Buffers } from "../../core/bind";
import { Backlog, type Network, type Pending } from "../../core/network";
import { progress } from "../../core/operation";
import { KiB, MiB } from "../../core/size";
import { Barrier } from "../../job/control/barrier";
import type { RemoteOperation } from "../../job/control/machine-steps";
import type { ShmContext } from "../shm/common";
import { AWAIT, COPY, FOLD, KEEP, LOAD, MEET, type Move, type Moves, OWN, SEND, STORE } from "./moves";

/** How much a call moves before other work gets a turn. */
const TURN_BYTES = 8 * MiB;
/** Messages are cut into eager ones. But between two ranks, one that is longer than this costs less with a handshake. */
const CUT_BYTES = 128 * KiB;

/** Makes a call's moves. A repeated call is one pass over a list, with little code for the JIT to compile. */
export class Pipeline implements RemoteOperation {
  readonly network: Network;
  /** Set once the network may go on using the work areas, after a call that never finished. */
  isInUse = false;
  readonly #shm: ShmContext;
  readonly #barrier: Barrier;
  readonly #table: Float64Array;
  /** The messages under way, oldest first. */
  readonly #pending: { readonly message: Pending; readonly move: Move }[] = [];
  readonly #backlog = new Backlog();
  #moves!: Moves;
  #buffers!: Buffers;
  #tag = 0;
  #next = 0;
  #isMeeting = false;

  constructor(network: Network, shm: ShmContext) {
    this.network = network;
    this.#shm = shm;
    this.#barrier = new Barrier(shm.ring);
    this.#table = new Float64Array(Math.max(shm.ring.size, 32) + 1);
    // The JIT's last tier would take a core from some rank over these, and a call's time is the network's anyway.
    for (const method of [this.advance, this.#make, this.#post, this.#hasArrived, network.poll]) noFTL(method);
  }

  start(moves: Moves, buffers: Buffers, tag: number): this {
    moves.rewind();
    this.#moves = moves;
    this.#buffers = buffers;
    this.#tag = tag;
    this.#next = 0;
    this.#isMeeting = false;
    return this;
  }

  advance(): boolean {
    const moves = this.#moves;
    const { list } = moves;
    for (let moved = 0; moved < TURN_BYTES; progress.count++) {
      if (this.#next < list.length) {
        const move = list[this.#next]!;
        if (move.kind === AWAIT ? !this.#hasArrived(move.due) : move.kind === MEET && !this.#hasMet()) return false;
        if (move.bytes > 0) this.#make(move);
        moved += move.bytes;
        this.#next++;
      } else {
        if (moves.isLast) return true;
        moves.refill();
        this.#next = 0;
      }
    }
    return false;
  }

  awaited(): number[] {
    const waiting = this.#moves.list[this.#next];
    if (waiting?.kind !== AWAIT) return [];
    const late = this.#pending.filter(({ message, move }) => !message.isDone && move.due <= waiting.due);
    return late.map(({ move }) => move.peer);
  }

  abandon(): void {
    this.isInUse = this.network.abandon() || this.isInUse;
    this.#pending.length = 0;
  }

  #make(move: Move): void {
    const { kind, to, from, bytes, terms } = move;
    const { inputAddress: input, outputAddress: output } = this.#buffers;
    const { converter, reduce, storedBytes } = this.#moves.plan;
    const shm = this.#shm;
    if (kind === LOAD) {
      if (converter) converter.prepare(to, input + from, bytes);
      else shm.memcpy(to, input + from, bytes);
    } else if (kind === STORE) {
      if (converter) converter.finish(output + to, from, bytes);
      else shm.deliver(output + to, from, bytes, storedBytes);
    } else if (kind === KEEP) {
      if (output + to !== input + from) shm.deliver(output + to, input + from, bytes, storedBytes);
    } else if (kind === COPY) {
      shm.memcpy(to, from, bytes);
    } else if (kind === FOLD) {
      const table = this.#table;
      for (let i = 0; i < terms.length; i++) table[i] = terms[i] === OWN ? input + from : terms[i]!;
      table[terms.length] = to;
      reduce!(table, terms.length, 1, bytes);
    } else {
      this.#post(move);
    }
  }

  #post(move: Move): void {
    const { network } = this;
    const { kind, from, bytes, peer } = move;
    const most = bytes > CUT_BYTES && this.#moves.plan.call.size === 2 ? bytes : network.eagerBytes;
    for (let done = 0; done < bytes; done += most) {
      const piece = Math.min(bytes - done, most);
      const message =
        kind === SEND
          ? network.send(
              from + done,
              piece,
              peer,
              this.#tag,
              done + piece === bytes && this.#backlog.isDue(peer, bytes),
            )
          : network.receive(from + done, piece, peer, this.#tag);
      if (!message.isDone) this.#pending.push({ message, move });
    }
  }

  #hasArrived(due: number): boolean {
    const pending = this.#pending;
    if (pending.length > 0) this.network.poll();
    for (; pending.length > 0 && pending[0]!.message.isDone; progress.count++) pending.shift();
    return pending.length === 0 || pending[0]!.move.due > due;
  }

  #hasMet(): boolean {
    if (!this.#isMeeting) this.#barrier.start();
    this.#isMeeting = !this.#barrier.advance();
    return !this.#isMeeting;
  }
}
