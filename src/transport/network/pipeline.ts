import { noFTL } from "bun:jsc";
import type { Buffers } from "../../core/bind";
import type { Wire } from "../../core/network";
import { progress } from "../../core/operation";
import { MiB } from "../../core/size";
import type { Convert, Converter, Reducer } from "../../host/kernels";
import { struct } from "../../host/struct";
import type { RemoteOperation } from "../../job/control/machine-steps";
import type { ShmContext } from "../shm/common";
import type { Backlog } from "./backlog";
import {
  AWAIT,
  BYTES,
  COPY,
  DUE,
  FOLD,
  FROM,
  KEEP,
  KIND,
  LOAD,
  MEET,
  MOVE,
  type Moves,
  OWN,
  PEER,
  RECEIVE,
  REQUEST,
  SEND,
  STORE,
  TO,
} from "./moves";

/** How much a call moves before other work gets a turn. */
const TURN_BYTES = 2 * MiB;

/** Makes a call's moves: one pass over a list, in JavaScript or as machine code. */
export class Pipeline
  extends struct({
    list: "reference",
    end: "int",
    reduce: "reference",
    converts: "boolean",
    prepare: "reference",
    finish: "reference",
    factor: "reference",
    terms: "int",
    storedBytes: "number",
    input: "number",
    output: "number",
    tag: "number",
    /** The next move, and the first that may be a message under way. Both only grow. */
    next: "int",
    oldest: "int",
    isMeeting: "boolean",
  })
  implements RemoteOperation
{
  declare list: Float64Array;
  declare reduce: Reducer;
  declare prepare: Convert;
  declare finish: Convert;
  declare factor: Converter["factor"];
  readonly wire: Wire;
  readonly shm: ShmContext;
  readonly backlog: Backlog;
  private readonly table: Float64Array;
  #isInUse = false;
  /** The position when the script's thread last looked. Another thread may have moved it since. */
  #seen = 0;

  constructor(wire: Wire, shm: ShmContext, backlog: Backlog) {
    super();
    this.wire = wire;
    this.shm = shm;
    this.backlog = backlog;
    this.table = new Float64Array(Math.max(shm.ring.size, 32) + 1);
    // The JIT's last tier would take a core from some rank over these, and a call's time is the network's anyway.
    for (const method of [this.start, this.advance, this.move, this.#make, this.#hasArrived]) noFTL(method);
  }

  /** Whether the network may go on using the work areas, after a call that never finished. */
  get isInUse(): boolean {
    return this.#isInUse;
  }

  /** It grows whenever the call gets further. */
  get position(): number {
    return this.next + this.oldest;
  }

  start({ list, end, plan }: Moves, buffers: Buffers, tag: number): this {
    const { reduce, converter } = plan;
    this.list = list;
    this.end = end;
    if (reduce) this.reduce = reduce;
    this.converts = converter !== undefined;
    if (converter) ({ prepare: this.prepare, finish: this.finish, factor: this.factor, terms: this.terms } = converter);
    this.storedBytes = plan.storedBytes;
    this.input = buffers.inputAddress;
    this.output = buffers.outputAddress;
    this.tag = tag;
    this.next = this.oldest = this.#seen = 0;
    this.isMeeting = false;
    return this;
  }

  advance(): boolean {
    const isDone = this.move();
    if (this.position !== this.#seen) progress.count++;
    this.#seen = this.position;
    return isDone;
  }

  move(): boolean {
    const { list, end } = this;
    let moved = 0;
    while (this.next < end && moved < TURN_BYTES) {
      const at = this.next;
      const kind = list[at + KIND]!;
      if (kind === AWAIT && !this.#hasArrived(list[at + DUE]!)) return false;
      if (kind === MEET && !this.#hasMet()) return false;
      if (kind < AWAIT) this.#make(at);
      moved += list[at + BYTES]!;
      this.next = at + MOVE;
    }
    return this.next === end;
  }

  awaited(): number[] {
    const { list, next } = this;
    const late =
      list[next + KIND] === AWAIT ? this.#underWay().filter((at) => list[at + DUE]! <= list[next + DUE]!) : [];
    return late.filter((at) => !this.#hasEnded(at)).map((at) => list[at + PEER]!);
  }

  abandon(): void {
    for (const at of this.#underWay()) this.#isInUse = this.wire.cancel(this.list[at + REQUEST]!) || this.#isInUse;
    this.oldest = this.next;
  }

  #underWay(): number[] {
    const moves = Array.from({ length: (this.next - this.oldest) / MOVE }, (_, i) => this.oldest + i * MOVE);
    return moves.filter((at) => this.list[at + REQUEST] !== 0);
  }

  #make(at: number): void {
    const { list, shm, input, output } = this;
    const kind = list[at + KIND]!;
    const to = list[at + TO]!;
    const from = list[at + FROM]!;
    const bytes = list[at + BYTES]!;
    const peer = list[at + PEER]!;
    if (kind === LOAD) {
      if (this.converts) this.prepare(to, this.terms, input + from, bytes, this.factor);
      else shm.memcpy(to, input + from, bytes);
    } else if (kind === STORE) {
      if (this.converts) this.finish(output + to, this.terms, from, bytes, this.factor);
      else shm.deliver(output + to, from, bytes, this.storedBytes);
    } else if (kind === KEEP) {
      if (output + to !== input + from) shm.deliver(output + to, input + from, bytes, this.storedBytes);
    } else if (kind === COPY) {
      shm.memcpy(to, from, bytes);
    } else if (kind === FOLD) {
      this.#fold(to, input + from, bytes, this.end + peer);
    } else if (kind === SEND) {
      list[at + REQUEST] = this.wire.send(from, bytes, peer, this.tag, this.backlog.isDue(peer, to));
    } else if (kind === RECEIVE) {
      list[at + REQUEST] = this.wire.receive(to, bytes, peer, this.tag);
    }
  }

  #fold(to: number, own: number, bytes: number, at: number): void {
    const { list, table } = this;
    const terms = list[at]!;
    for (let i = 0; i < terms; i++) table[i] = list[at + 1 + i] === OWN ? own : list[at + 1 + i]!;
    table[terms] = to;
    this.reduce(table, terms, 1, bytes);
  }

  #hasArrived(due: number): boolean {
    const { list } = this;
    let hasPolled = false;
    while (this.oldest < this.next) {
      const at = this.oldest;
      if (list[at + REQUEST] !== 0 && !hasPolled) {
        this.wire.poll();
        hasPolled = true;
      }
      if (!this.#hasEnded(at)) return list[at + DUE]! > due;
      this.oldest = at + MOVE;
    }
    return true;
  }

  #hasEnded(at: number): boolean {
    const { list } = this;
    if (list[at + REQUEST] !== 0 && !this.wire.hasEnded(list[at + REQUEST]!, list[at + PEER]!)) return false;
    list[at + REQUEST] = 0;
    return true;
  }

  #hasMet(): boolean {
    const { ring } = this.shm;
    if (!this.isMeeting) {
      if (!ring.hasRoom()) return false;
      ring.post();
      this.isMeeting = true;
    }
    if (!ring.arrived()) return false;
    this.isMeeting = false;
    return true;
  }
}
