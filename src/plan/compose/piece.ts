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
export interface Piece {
  readonly move: Move;
  readonly start: number;
  readonly length: number;
  readonly slice: number;
  /** Copies of its source, by rank. */
  readonly saved: ReadonlyMap<number, Place>;
}

export function addPiece(
  builder: PhaseBuilder,
  factoring: Factoring,
  { move, start, length, slice, saved }: Piece,
): void {
  const { from, to, source, target, op } = move;
  const sourceOn = (rank: number): Place => saved.get(rank) ?? placeOf(rank, source, start);
  const targetOn = (rank: number): Place => placeOf(rank, target, start);
  const send = ([a, b]: Edge, data: Place, place: Place): void =>
    builder.copy(data, place, length, factoring.shape.transports[factoring.levelBetween(a, b)]!);

  /** If there are several, the first is in a slot, which takes their result unless that has a place. */
  function combine(parts: readonly Subtotal[], result?: Place): Subtotal {
    if (parts.length === 1) return parts[0]!;
    if (parts.length > MAX_INPUTS)
      return combine([combine(parts.slice(0, MAX_INPUTS)), ...parts.slice(MAX_INPUTS)], result);
    const count = parts.reduce((sum, part) => sum + part.count, 0);
    const [inputs, place] = [parts.map((part) => part.place), result ?? parts[0]!.place];
    builder.reduce(inputs, place, length, op!, count === from.length ? count : undefined);
    return { place, count };
  }

  /** Partial results go only to slots, so no source is ever an accumulator. */
  function climb(root: number, total: Place): void {
    const senders = new Set(from);
    const inbox = new Map<number, Subtotal[]>();
    const gather = (rank: number, result?: Place): Subtotal => {
      const arrived = inbox.get(rank)?.reverse() ?? [];
      const own = senders.has(rank) ? [{ place: sourceOn(rank), count: 1 }] : [];
      return combine([...arrived, ...own], result);
    };
    for (const edge of factoring.tree(root, from, slice).reverse()) {
      const [parent, child] = edge;
      const { place, count } = gather(child);
      const isResult = parent === root && count === from.length;
      const arrival = isResult ? total : builder.slot(parent, length);
      send(edge, place, arrival);
      if (isResult) return;
      inbox.getOrInsertComputed(parent, () => []).push({ place: arrival, count });
    }
    gather(root, total);
  }

  const [hub, sender] = [hubOf(move), from.length === 1 ? from[0]! : -1];
  if (to.includes(sender) && (source.buffer !== target.buffer || source.offset !== target.offset))
    builder.copy(sourceOn(sender), targetOn(sender), length);
  const result = hub === sender ? sourceOn(hub) : to.includes(hub) ? targetOn(hub) : builder.slot(hub, length);
  if (hub !== sender) climb(hub, result);

  // A relay that is a receiver passes on its own target.
  const rest = sender < 0 || sender === hub ? to : to.filter((rank) => rank !== sender);
  const [receivers, held] = [new Set(rest), new Map([[hub, result]])];
  for (const edge of factoring.tree(hub, rest, slice)) {
    const [parent, child] = edge;
    held.set(child, receivers.has(child) ? targetOn(child) : builder.slot(child, length));
    send(edge, held.get(parent)!, held.get(child)!);
  }
}
