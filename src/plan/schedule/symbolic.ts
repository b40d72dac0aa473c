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
    if (!(place.rank in ranks)) {
      ranks[place.rank] = this.#make(place);
      this.all.push(ranks[place.rank]!);
    }
    return ranks[place.rank]!;
  }
}

export class Memory {
  readonly #buffers = new PerBuffer<Stretch[]>(({ rank, buffer }) => [
    { of: { rank, buffer }, at: 0, length: Number.POSITIVE_INFINITY, start: 0 },
  ]);

  read(place: BufferPlace, length: number): Run[] {
    const stretches = this.#buffers.at(place);
    const end = place.offset + length;
    const runs: Run[] = [];
    for (let [i, at] = [indexAt(stretches, place.offset), place.offset]; at < end; i++) {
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
    const written = head.start < place.offset ? [{ ...head, length: place.offset - head.start }] : [];
    let end = place.offset;
    for (const { of, at, length } of runs) {
      written.push({ of, at, length, start: end });
      end += length;
    }
    const last = indexAt(stretches, end);
    const tail = stretches[last]!;
    written.push({ ...advance(tail, end - tail.start, tail.start + tail.length - end), start: end });
    stretches.splice(first, last - first + 1, ...written);
  }
}

function indexAt(stretches: readonly Stretch[], offset: number): number {
  let [low, high] = [0, stretches.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (stretches[middle]!.start <= offset) low = middle;
    else high = middle - 1;
  }
  return low;
}

/** Cuts ranges of one length wherever any of them changes, and gives the runs that lie side by side. */
export function* alongside(ranges: readonly (readonly Run[])[]): Generator<Run[]> {
  const cursors = ranges.map((runs) => ({ runs, index: 0, used: 0 }));
  while (cursors[0]!.index < ranges[0]!.length) {
    const length = cursors.reduce(
      (least, { runs, index, used }) => Math.min(least, runs[index]!.length - used),
      Infinity,
    );
    yield cursors.map(({ runs, index, used }) => advance(runs[index]!, used, length));
    for (const cursor of cursors) {
      cursor.used += length;
      if (cursor.used === cursor.runs[cursor.index]!.length) [cursor.index, cursor.used] = [cursor.index + 1, 0];
    }
  }
}

export function combine(ranges: readonly (readonly Run[])[], op: string, completes: number | undefined): Run[] {
  return Array.from(alongside(ranges), (operands) => ({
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

/** Numbers values, so that two get the same number exactly when they are equal. */
export class Numbering {
  readonly #numbers = new Map<string, number>();
  readonly #known = new Map<Expression, Map<number, number>>();
  readonly #exact: boolean;

  /** If `exact`, equal means the same bits: the order and grouping of operands count. */
  constructor(exact: boolean) {
    this.#exact = exact;
  }

  of(value: Value): number {
    const known = this.#known.getOrInsertComputed(value.of, () => new Map());
    return known.getOrInsertComputed(value.at, () => this.#numbers.getOrInsert(this.#spell(value), this.#numbers.size));
  }

  #spell({ of, at }: Value): string {
    if (!("op" in of)) return `${of.rank} ${at} ${of.buffer}`;
    const operands = this.#exact
      ? of.operands.map((operand) => this.of({ of: operand.of, at: operand.at + at }))
      : termsOf({ of, at }, of.completes ?? 0)
          .map((term) => this.of(term))
          .sort((a, b) => a - b);
    return `${of.op}/${of.completes}(${operands})`;
  }
}
