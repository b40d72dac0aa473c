import { MAX_INPUTS } from "../../core/size";
import type { BufferPlace, Place } from "../schedule/format";
import type { Span } from "./draft";
import type { Edge, Factoring } from "./factor";
import type { Move } from "./overlaps";
import type { PhaseBuilder } from "./phase";

export const placeOf = (rank: number, { buffer, offset }: Span, start: number): BufferPlace => ({
  rank,
  buffer,
  offset: offset + start,
});

/** Where a move's data comes together, and spreads from. */
export const hubOf = ({ from, to, via }: Move): number => via ?? (from.length > 1 ? to[0]! : from[0]!);

/** Some of a reduction's inputs, combined. */
interface Subtotal {
  readonly place: Place;
  readonly count: number;
}

/** A part of a move that takes one tree. */
export class Piece {
  readonly #builder: PhaseBuilder;
  readonly #factoring: Factoring;
  readonly #move: Move;
  readonly #start: number;
  readonly #length: number;
  readonly #slice: number;
  readonly #saved: ReadonlyMap<number, Place>;

  /** An epoch reads before it writes, so on the `endangered` ranks the source is saved before any piece is added. */
  constructor(
    builder: PhaseBuilder,
    factoring: Factoring,
    move: Move,
    start: number,
    length: number,
    slice: number,
    endangered: ReadonlySet<number>,
  ) {
    this.#builder = builder;
    this.#factoring = factoring;
    this.#move = move;
    this.#start = start;
    this.#length = length;
    this.#slice = slice;
    this.#saved = new Map(Array.from(endangered, (rank) => [rank, builder.slot(rank, length)]));
    for (const [rank, slot] of this.#saved) builder.copy(placeOf(rank, move.source, start), slot, length);
  }

  add(): void {
    const { from, to, source, target } = this.#move;
    const hub = hubOf(this.#move);
    const sender = from.length === 1 ? from[0]! : -1;
    if (to.includes(sender) && (source.buffer !== target.buffer || source.offset !== target.offset))
      this.#builder.copy(this.#sourceOn(sender), this.#targetOn(sender), this.#length);
    const result =
      hub === sender
        ? this.#sourceOn(hub)
        : to.includes(hub)
          ? this.#targetOn(hub)
          : this.#builder.slot(hub, this.#length);
    if (hub !== sender) this.#climb(hub, result);
    this.#descend(hub, result, sender < 0 || sender === hub ? to : to.filter((rank) => rank !== sender));
  }

  #sourceOn(rank: number): Place {
    return this.#saved.get(rank) ?? placeOf(rank, this.#move.source, this.#start);
  }

  #targetOn(rank: number): Place {
    return placeOf(rank, this.#move.target, this.#start);
  }

  #send([a, b]: Edge, from: Place, to: Place): void {
    this.#builder.copy(from, to, this.#length, this.#factoring.shape.transports[this.#factoring.levelBetween(a, b)]!);
  }

  /** A relay that is a receiver passes on its own target. */
  #descend(root: number, data: Place, to: readonly number[]): void {
    const receivers = new Set(to);
    const held = new Map([[root, data]]);
    for (const edge of this.#factoring.tree(root, to, this.#slice)) {
      const [parent, child] = edge;
      held.set(child, receivers.has(child) ? this.#targetOn(child) : this.#builder.slot(child, this.#length));
      this.#send(edge, held.get(parent)!, held.get(child)!);
    }
  }

  /** Partial results go only to slots, so no source is ever an accumulator. */
  #climb(root: number, total: Place): void {
    const { from } = this.#move;
    const senders = new Set(from);
    const inbox = new Map<number, Subtotal[]>();
    const gather = (rank: number, result?: Place): Subtotal => {
      const arrived = inbox.get(rank)?.reverse() ?? [];
      const own = senders.has(rank) ? [{ place: this.#sourceOn(rank), count: 1 }] : [];
      return this.#combine([...arrived, ...own], result);
    };
    for (const edge of this.#factoring.tree(root, from, this.#slice).reverse()) {
      const [parent, child] = edge;
      const { place, count } = gather(child);
      const isResult = parent === root && count === from.length;
      const to = isResult ? total : this.#builder.slot(parent, this.#length);
      this.#send(edge, place, to);
      if (isResult) return;
      inbox.getOrInsertComputed(parent, () => []).push({ place: to, count });
    }
    gather(root, total);
  }

  /** If there are several, the first is in a slot, which takes their result unless that has a place. */
  #combine(parts: readonly Subtotal[], result: Place | undefined): Subtotal {
    if (parts.length === 1) return parts[0]!;
    if (parts.length > MAX_INPUTS)
      return this.#combine([this.#combine(parts.slice(0, MAX_INPUTS), undefined), ...parts.slice(MAX_INPUTS)], result);
    const count = parts.reduce((sum, part) => sum + part.count, 0);
    const place = result ?? parts[0]!.place;
    const { from, op } = this.#move;
    this.#builder.reduce(
      parts.map((part) => part.place),
      place,
      this.#length,
      op!,
      count === from.length ? count : undefined,
    );
    return { place, count };
  }
}
