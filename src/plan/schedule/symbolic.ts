// Memory whose contents are expressions. Nothing here depends on a message's size or on what its elements are.
import type { BufferPlace } from "./format";

/** Values that run along a range: the first contents of a buffer, or an operator applied to other values. */
export type Expression =
  | { readonly rank: number; readonly buffer: string }
  | { readonly op: string; readonly operands: readonly Value[]; readonly completes: number | undefined };

/** An expression from its unit `at` onwards. */
export interface Value {
  readonly of: Expression;
  readonly at: number;
}

export interface Run extends Value {
  readonly length: number;
}

/** A run at its position in a buffer. */
interface Stretch extends Run {
  readonly start: number;
}

const advance = ({ of, at }: Value, by: number, length: number): Run => ({ of, at: at + by, length });

/** Something for each buffer of each rank, made on first use. It builds no key, as it is asked for every step. */
export class PerBuffer<T> {
  readonly all: T[] = [];
  readonly #byName = new Map<string, T[]>();
  readonly #make: (place: BufferPlace) => T;

  constructor(make: (place: BufferPlace) => T) {
    this.#make = make;
  }

  at(place: BufferPlace): T {
    const ranks = this.#byName.get(place.buffer) ?? this.#byName.getOrInsert(place.buffer, []);
    if (ranks[place.rank] === undefined) {
      ranks[place.rank] = this.#make(place);
      this.all.push(ranks[place.rank]!);
    }
    return ranks[place.rank]!;
  }
}

export class ValueMemory {
  readonly #buffers = new PerBuffer<Stretch[]>(({ rank, buffer }) => [
    { of: { rank, buffer }, at: 0, length: Number.POSITIVE_INFINITY, start: 0 },
  ]);

  read(place: BufferPlace, length: number): Run[] {
    const stretches = this.#buffers.at(place);
    const end = place.offset + length;
    const runs: Run[] = [];
    for (let i = indexAt(stretches, place.offset), at = place.offset; at < end; i++) {
      const stretch = stretches[i]!;
      const next = Math.min(end, stretch.start + stretch.length);
      runs.push(advance(stretch, at - stretch.start, next - at));
      at = next;
    }
    return runs;
  }

  write(place: BufferPlace, runs: readonly Run[]): void {
    const stretches = this.#buffers.at(place);
    const first = indexAt(stretches, place.offset);
    const head = stretches[first]!;
    const written: Stretch[] = [];
    if (head.start < place.offset)
      written.push({ of: head.of, at: head.at, length: place.offset - head.start, start: head.start });
    let end = place.offset;
    for (const { of, at, length } of runs) {
      written.push({ of, at, length, start: end });
      end += length;
    }
    const last = indexAt(stretches, end);
    const tail = stretches[last]!;
    written.push({ of: tail.of, at: tail.at + end - tail.start, length: tail.start + tail.length - end, start: end });
    stretches.splice(first, last - first + 1, ...written);
  }
}

function indexAt(stretches: readonly Stretch[], offset: number): number {
  let low = 0;
  let high = stretches.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (stretches[middle]!.start <= offset) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** Cuts ranges of one length wherever any of them changes, and gives the runs that lie side by side. */
export function alongside(ranges: readonly (readonly Run[])[]): (readonly Run[])[] {
  if (ranges.every(({ length }) => length === 1)) return [ranges.map((runs) => runs[0]!)];
  const cursors = ranges.map((runs) => ({ runs, index: 0, used: 0 }));
  const sides: Run[][] = [];
  while (cursors[0]!.index < ranges[0]!.length) {
    let length = Number.POSITIVE_INFINITY;
    for (const { runs, index, used } of cursors) length = Math.min(length, runs[index]!.length - used);
    sides.push(cursors.map(({ runs, index, used }) => advance(runs[index]!, used, length)));
    for (const cursor of cursors) {
      cursor.used += length;
      if (cursor.used < cursor.runs[cursor.index]!.length) continue;
      cursor.index++;
      cursor.used = 0;
    }
  }
  return sides;
}

export function combine(ranges: readonly (readonly Run[])[], op: string, completes: number | undefined): Run[] {
  return alongside(ranges).map((operands) => ({
    of: { op, operands, completes },
    at: 0,
    length: operands[0]!.length,
  }));
}

/** The values that a reduction gathers, through however many partial results. It stops soon after `limit`. */
export function termsOf(value: Value, limit: number): Value[] {
  const terms: Value[] = [];
  const open = [value];
  for (let next = open.pop(); next && terms.length <= limit; next = open.pop()) {
    const { of, at } = next;
    const isPart =
      "op" in of && (next === value || (of.completes === undefined && "op" in value.of && of.op === value.of.op));
    if (isPart) for (const operand of of.operands) open.push({ of: operand.of, at: operand.at + at });
    else terms.push(next);
  }
  return terms;
}

/**
 * Numbers values, so that two get the same number exactly when they are equal. If `exact`, equal means the same bits:
 * the order and grouping of operands count.
 */
export function numbering(ranks: number, exact: boolean): (value: Value) => number {
  const numbers = new Map<string, number>();
  const results = new Map<Expression, Map<number, number>>();
  const contents = new Map<string, Map<number, number>>();
  let startCount = 0;

  return function numberOf({ of, at }): number {
    // There are many more first contents than results, and they need no spelling.
    if (!("op" in of)) {
      const starts = contents.get(of.buffer) ?? contents.getOrInsert(of.buffer, new Map());
      return -1 - of.rank - ranks * (starts.get(at) ?? starts.getOrInsert(at, startCount++));
    }
    const known = results.get(of) ?? results.getOrInsert(of, new Map());
    if (known.has(at)) return known.get(at)!;
    const operands = exact
      ? of.operands.map((operand) => numberOf({ of: operand.of, at: operand.at + at }))
      : new Float64Array(termsOf({ of, at }, of.completes ?? 0).map(numberOf)).sort();
    return known.getOrInsert(at, numbers.getOrInsert(`${of.op}/${of.completes}(${operands.join()})`, numbers.size));
  };
}
