// Where the primitives of a program touch the same memory, and how they must be cut to be pipelined together.
import { usageError } from "../../core/error";
import { MAX_ENDS, type Primitive, type Span } from "./draft";

export type Move = Primitive<Span>;

/** A range that a move reads or writes. */
interface Access {
  readonly move: Move;
  readonly span: Span;
  readonly writes: boolean;
}

/** Two accesses that share some elements on these ranks. The second writes, and if both do, it is the later. */
export interface Overlap {
  readonly other: Access;
  readonly writer: Access;
  readonly ranks: number[];
}

/** With `inPlace`, the input and the output count as one buffer. */
export const memoryOf = (buffer: string, inPlace: boolean): string =>
  inPlace && buffer === "input" ? "output" : buffer;

export function findOverlaps(moves: readonly Move[], size: number, inPlace: boolean): Overlap[] {
  const accesses = moves.flatMap((move): Access[] => [
    { move, span: move.source, writes: false },
    { move, span: move.target, writes: true },
  ]);
  const found = new Map<Access, Map<Access, Overlap>>();
  const all = (): Overlap[] => [...found.values()].flatMap((known) => [...known.values()]);
  let count = 0;
  const add = (other: Access, writer: Access, rank: number): void => {
    if (other.move === writer.move && other.span.offset === writer.span.offset) return;
    const known = found.getOrInsertComputed(writer, () => new Map());
    if (!known.has(other) && ++count > MAX_ENDS) {
      checkWrites(all());
      throw usageError(`Over ${MAX_ENDS} pairs of this program's ranges overlap. Compose fewer, larger pieces.`);
    }
    known.getOrInsertComputed(other, () => ({ other, writer, ranks: [] })).ranks.push(rank);
  };
  for (const group of Map.groupBy(accesses, ({ span }) => memoryOf(span.buffer, inPlace)).values()) {
    if (!group.some(({ writes }) => writes)) continue;
    // A sweep along the buffer, with the reads and the writes that are still open on each rank.
    const [reading, writing] = [0, 1].map(() => Array.from({ length: size }, (): Access[] => []));
    for (const access of group.sort((a, b) => a.span.offset - b.span.offset)) {
      const isOpen = ({ span }: Access): boolean => span.offset + span.length > access.span.offset;
      for (const rank of access.writes ? access.move.to : access.move.from) {
        writing![rank] = writing![rank]!.filter(isOpen);
        for (const earlier of writing![rank]) {
          if (access.writes && access.move.number > earlier.move.number) add(earlier, access, rank);
          else add(access, earlier, rank);
        }
        if (access.writes) reading![rank] = reading![rank]!.filter(isOpen);
        if (access.writes) for (const earlier of reading![rank]!) add(earlier, access, rank);
        (access.writes ? writing : reading)![rank]!.push(access);
      }
    }
  }
  return all();
}

const showMove = ({ op, number }: Move): string => `call ${number} (a ${op ? "reduce" : "multicast"})`;

export function checkWrites(overlaps: readonly Overlap[]): void {
  const clash = overlaps.find(({ other, writer }) => other.writes && other.move.epoch === writer.move.epoch);
  if (!clash) return;
  const [a, b] = [clash.other.span, clash.writer.span];
  const [first, end] = [Math.max(a.offset, b.offset), Math.min(a.offset + a.length, b.offset + b.length)];
  throw usageError(
    `Overlapping writes in one epoch: ${showMove(clash.other.move)} and ${showMove(clash.writer.move)} both write ` +
      `elements ${first} to ${end - 1} of ${a.buffer} on rank ${clash.ranks[0]}. Put a fence() between them.`,
  );
}

/** Given the overlaps in place: whether the input is never written, and is read only before the output covers it. */
export function worksInPlace(moves: readonly Move[], overlaps: readonly Overlap[]): boolean {
  return (
    !moves.some(({ target }) => target.buffer === "input") &&
    overlaps.every(({ other, writer }) => other.span.buffer !== "input" || other.move.epoch < writer.move.epoch)
  );
}

/**
 * Cuts moves until any two that overlap do so in whole pieces, which then have the same chunks. Each list holds a
 * move's own cuts, from 0 to its length. Returns undefined if that would take too many, as a shift by one element does.
 */
export function cutAlike(
  own: ReadonlyMap<Move, readonly number[]>,
  overlaps: readonly Overlap[],
): Map<Move, number[]> | undefined {
  const cuts = new Map(Array.from(own, ([move, list]) => [move, new Set(list)]));
  const neighbours = new Map<Move, { readonly move: Move; readonly shift: number }[]>();
  for (const { other, writer } of overlaps) {
    if (!cuts.has(other.move) || !cuts.has(writer.move)) continue;
    const shift = other.span.offset - writer.span.offset;
    neighbours.getOrInsertComputed(other.move, () => []).push({ move: writer.move, shift });
    neighbours.getOrInsertComputed(writer.move, () => []).push({ move: other.move, shift: -shift });
  }
  const open = [...own].flatMap(([move, list]) =>
    neighbours.has(move) ? list.map((cut) => [move, cut] as const) : [],
  );
  const most = 4 * open.length + 64;
  for (const [from, cut] of open) {
    for (const { move, shift } of neighbours.get(from)!) {
      const there = cut + shift;
      if (there <= 0 || there >= move.source.length || cuts.get(move)!.has(there)) continue;
      cuts.get(move)!.add(there);
      if (open.push([move, there]) > most) return undefined;
    }
  }
  return new Map(Array.from(cuts, ([move, set]) => [move, [...set].sort((a, b) => a - b)]));
}
