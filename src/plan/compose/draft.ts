// A collective as its author writes it: multicasts and reductions, in epochs that fences part.
import { checkNoOptions, checkOptionNames, checkRank, type NoOptions } from "../../core/arguments";
import { show, usageError } from "../../core/error";
import { builtInId, type OpName } from "../../core/operator";
import { addStandard, type StandardCollective, type StandardOptions } from "./standard";

/** `"others"` is every rank but the one on the other side. */
export type RankSet = number | readonly number[] | "all" | "others";

export interface MulticastOptions {
  readonly from: number;
  readonly to: RankSet;
}

export interface ReductionOptions {
  readonly from: RankSet;
  /** Usually one rank. Of several, the first gets the result and passes it on. */
  readonly to: RankSet;
  /** The default is `"sum"`. */
  readonly op?: OpName;
}

/** Some elements in a row, of which a part can be taken. */
export interface View<V> {
  readonly length: number;
  subarray(begin: number, end: number): V;
}

/** Every rank of `to` gets, in its target, the reduction of the sources on the ranks of `from`. */
export interface Primitive<V> {
  /** Its position among the calls that made the program, from 1 up. */
  readonly number: number;
  readonly epoch: number;
  readonly source: V;
  readonly target: V;
  readonly from: readonly number[];
  readonly to: readonly number[];
  /** A multicast has none. */
  readonly op: OpName | undefined;
  /** The rank that collects it and passes it on, if that is not the lone sender or the first receiver. */
  readonly via?: number | undefined;
}

/** A range of a named buffer, in elements. It stands in for memory where no job is running. */
export class Span implements View<Span> {
  /** Spans with the same name are parts of one buffer. Those called "input" and "output" may share memory. */
  readonly buffer: string;
  /** Elements from the start of the buffer. */
  readonly offset: number;
  /** In elements. A move of an empty span does nothing. */
  readonly length: number;

  /** It throws `usage` unless `length` and `offset` are whole numbers, 0 or more. */
  constructor(buffer: string, length: number, offset = 0) {
    if (!(typeof buffer === "string" && [length, offset].every((value) => Number.isSafeInteger(value) && value >= 0)))
      throw usageError(
        `A Span has a name, a length and an offset of 0 or more, but got ${[buffer, length, offset].map(show).join(", ")}.`,
      );
    this.buffer = buffer;
    this.offset = offset;
    this.length = length;
  }

  /** A part of it. `end` is clamped, but unlike in a typed array, positions do not count from the end. */
  subarray(begin: number, end: number = this.length): Span {
    return new Span(this.buffer, Math.min(end, this.length) - begin, this.offset + begin);
  }
}

/** The sources and targets of all primitives together. Each becomes a step or more. */
export const MAX_ENDS = 5_000_000;

/** The multicasts and reductions of a program, or their stripes. Planning takes about 4 KB for each. */
export const MAX_MOVES = 800_000;

export const MAX_PIPELINE = 65_536;

export function checkProgramSize(ranks: number): void {
  if (!(Number.isSafeInteger(ranks) && ranks > 0 && ranks <= 4096))
    throw usageError(`A program is for 1 to 4096 ranks, not ${show(ranks)}.`);
}

/** A collective written as multicasts, reductions and fences. Over `Span`s it needs no job: see `planComposed`. */
export class Draft<V extends View<V>> {
  /** The number of ranks, which `"all"` stands for. */
  readonly size: number;
  /** @internal */
  readonly primitives: Primitive<V>[] = [];
  readonly #everyone: readonly number[];
  #epoch = 0;
  #calls = 0;
  #ends = 0;

  /** An empty program for 1 to 4,096 ranks. */
  constructor(size: number) {
    checkProgramSize(size);
    this.size = size;
    this.#everyone = [...Array(size).keys()];
  }

  /** Copies `source` on one rank to `target` on a set of ranks. */
  multicast(source: V, target: V, options: MulticastOptions): this {
    checkOptionNames(options ?? (null as never), ["from", "to"]);
    return this.#add(source, target, checkRank("A multicast's from", options.from, this.size), options.to, undefined);
  }

  /** Combines `source` over a set of ranks, element by element, into `target` on one. */
  reduce(source: V, target: V, options: ReductionOptions): this {
    checkOptionNames(options ?? (null as never), ["from", "to", "op"]);
    builtInId(options.op, "A program");
    return this.#add(source, target, options.from, options.to, options.op ?? "sum");
  }

  /** What is added after it sees the results of what came before. It is no barrier: only data that depends on others waits. */
  fence(options?: NoOptions): this {
    checkNoOptions(options);
    if (this.primitives.at(-1)?.epoch === this.#epoch) this.#epoch++;
    return this;
  }

  /**
   * Adds one of the eight standard collectives, under nccl-tests' name for it.
   *
   * @example program.add("all_reduce", send, recv, { op: "avg" });
   */
  add(collective: StandardCollective, input: V, output: V, options?: StandardOptions): this {
    for (const view of [input, output]) this.check(view);
    addStandard(this, collective, input, output, options);
    return this;
  }

  /** @internal A multicast or a reduction that meets at `via`. */
  relay(source: V, target: V, { from, to, op }: ReductionOptions, via: number): this {
    return this.#add(source, target, from, to, op, via);
  }

  /** @internal Throws unless the program can take this many more multicasts and reductions. */
  checkRoom(moves: number): void {
    if (this.#calls + moves <= MAX_MOVES) return;
    throw usageError(
      `A program may have ${MAX_MOVES} multicasts and reductions, and this would have ${this.#calls + moves}. ` +
        "Use fewer ranks, or compose fewer, larger pieces.",
    );
  }

  /** Throws unless it is a view that the program can use. */
  protected check(view: V): void {
    if (!(view instanceof Span)) throw usageError(`Expected a Span, but got ${show(view)}.`);
  }

  #add(source: V, target: V, senders: RankSet, receivers: RankSet, op: OpName | undefined, via?: number): this {
    for (const view of [source, target]) this.check(view);
    if (source.length !== target.length)
      throw usageError(`The source has length ${source.length}, and the target ${target.length}. They must be equal.`);
    const [from, to] = [this.#ranks("from", senders, receivers), this.#ranks("to", receivers, senders)];
    if (from.length === 0) throw usageError("from names no rank, so there is nothing to reduce.");
    if (this.#ends + from.length + to.length > MAX_ENDS)
      throw usageError(`A program may name ${MAX_ENDS} senders and receivers in all. Compose fewer, larger pieces.`);
    this.checkRoom(1);
    this.#ends += from.length + to.length;
    const number = ++this.#calls;
    if (source.length > 0 && to.length > 0)
      this.primitives.push({ number, epoch: this.#epoch, source, target, from, to, op, via });
    return this;
  }

  #ranks(role: string, set: RankSet, opposite: RankSet): readonly number[] {
    if (set === "all") return this.#everyone;
    if (typeof set === "number") return [checkRank(role, set, this.size)];
    if (set === "others" && typeof opposite === "number") return this.#everyone.filter((rank) => rank !== opposite);
    if (set === "others") throw usageError(`${role} can be "others" only if the other side is one rank.`);
    if (!Array.isArray(set))
      throw usageError(`${role} must be a rank, a list of ranks, "all" or "others", but got ${show(set)}.`);
    const ranks = Array.from(set, (rank) => checkRank(role, rank, this.size));
    if (new Set(ranks).size === ranks.length) return ranks;
    throw usageError(`${role} lists rank ${ranks.find((rank, i) => ranks.indexOf(rank) < i)} twice. List it once.`);
  }
}
