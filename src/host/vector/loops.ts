// The host kernels' loops, for any instruction set.
import type { ElementType } from "../../core/element";
import type { OpName } from "../../core/operator";
import { Lanes } from "./lanes";
import { at, label, type MemoryOperand, type Register } from "./operands";
import type { Emitter, Intent } from "./target";

export const LINE = 64;
/** The hardware's prefetcher stops at each page, and follows few streams. This is how far ahead we ask. */
const AHEAD = 1024;

/** A whole routine. */
export type Loop = (emit: Emitter) => void;

/** A turn's part of one buffer. */
interface Span {
  piece(i: number): MemoryOperand;
  prefetch(intent: Intent): void;
}

/** One turn of a loop handles `registers.length` pieces of `bytes` each. */
interface Turn {
  readonly registers: readonly Register[];
  /** The second register that each piece may use. */
  readonly partners: readonly Register[];
  readonly bytes: number;
  /** `base` points to the buffer, whose pieces are `widening` times as long. */
  spanOf(base: Register, widening?: 1 | 2 | 4): Span;
}

/**
 * Covers the buffer with unrolled vectors, then single vectors, then elements. `pack` is memory per register. The size is
 * the fourth argument, and the first local counts the bytes that are done.
 * Prefetching stops short of the end, where it would take lines from the core that is writing them.
 */
function cover(emit: Emitter, pack: number, elementBytes: number, body: (turn: Turn) => void): void {
  const { width, leastWidth, unroll } = emit;
  const [size, done] = [emit.args[3], emit.locals[0]];
  emit.set(done, 0);
  for (const [count, registerBytes, bytes, ahead] of [
    [unroll, width, width * pack, AHEAD],
    [unroll, width, width * pack, 0],
    [1, leastWidth, leastWidth * pack, 0],
    [1, 16, elementBytes, 0],
  ] as const) {
    const [top, end] = [label(), label()];
    const registersFrom = (first: number): Register[] =>
      Array.from({ length: count }, (_, i) => emit.vector(first + i, registerBytes));
    const spanOf = (base: Register, widening: 1 | 2 | 4 = 1): Span => {
      const start = emit.locate(base, done, widening);
      return {
        piece: (i) => ({ ...start, offset: i * bytes * widening }),
        prefetch(intent) {
          if (ahead === 0) return;
          for (let i = 0; i < count * bytes; i += LINE) emit.prefetch(intent, { ...start, offset: ahead + i });
        },
      };
    };
    emit.place(top);
    emit.jumpIfPast(done, count * bytes + ahead, size, end);
    body({ registers: registersFrom(0), partners: registersFrom(unroll), bytes, spanOf });
    emit.sum(done, done, count * bytes);
    emit.jump(top);
    emit.place(end);
  }
}

/**
 * `(table, inputs, outputs, bytes)`. The table holds the addresses of two or more inputs, then of the outputs.
 * All inputs of a piece are read before any output is written, so an output may be one of the inputs.
 */
export function reduceLoop(type: ElementType, op: OpName, claims = false): Loop {
  const intent = claims ? "write" : "read";
  return (emit) => {
    const [table, inputs, outputs, , entries] = emit.args;
    const [, buffer, entry] = emit.locals;
    emit.sum(entries, inputs, outputs);
    const lanes = new Lanes(emit, type, op, inputs);
    cover(emit, type.bytes / lanes.laneBytes, type.bytes, ({ registers, partners, bytes, spanOf }) => {
      /** Runs `body` on each table entry from the current one up to `end`. */
      const eachBuffer = (end: Register, body: (span: Span) => void): void => {
        const next = label();
        emit.place(next);
        emit.loadAddress(buffer, table, entry);
        body(spanOf(buffer));
        emit.sum(entry, entry, 1);
        emit.jumpIfBelow(entry, end, next);
      };

      emit.loadAddress(buffer, table);
      const first = spanOf(buffer);
      first.prefetch(intent);
      for (const [i, x] of registers.entries()) lanes.load(x, first.piece(i), bytes);
      emit.set(entry, 1);
      eachBuffer(inputs, ({ piece, prefetch }) => {
        prefetch(intent);
        for (const [i, x] of registers.entries()) {
          lanes.load(partners[i]!, piece(i), bytes);
          lanes.combine(x, partners[i]!);
        }
      });
      for (const x of registers) lanes.divide(x);
      if (lanes.mayOverflow) {
        const areFinite = label();
        lanes.jumpIfFinite(registers, areFinite);
        for (const sum of partners) emit.bitwise("xor", sum, sum, sum);
        emit.set(entry, 0);
        eachBuffer(inputs, ({ piece }) => {
          for (const [i, sum] of partners.entries()) lanes.addScaled(sum, piece(i), bytes);
        });
        for (const [i, x] of registers.entries()) lanes.replaceNotFinite(x, partners[i]!);
        emit.place(areFinite);
      }
      const results = registers.map((x) => lanes.finish(x, bytes));
      eachBuffer(entries, ({ piece }) => {
        for (const [i, x] of results.entries()) emit.store(piece(i), x, bytes);
      });
    });
    emit.leave(false);
  };
}

/** `(to, terms, from, bytes, factor)` is one half of a `Converter`. `factor` points to 64 bits of lanes. */
export function convertLoop(type: ElementType, finishes: boolean): Loop {
  return (emit) => {
    const [to, terms, fleetingFrom, , factor] = emit.args;
    const [, from] = emit.locals;
    emit.set(from, fleetingFrom);
    emit.set(factor, at(factor));
    const lanes = new Lanes(emit, type, "avg", terms);
    const [widening, isFloat] = [(lanes.laneBytes / type.bytes) as 1 | 2 | 4, type.kind === "float"];
    if (isFloat) lanes.useScale(factor);
    cover(emit, 1 / widening, type.bytes, ({ registers, bytes, spanOf }) => {
      const [narrow, wide] = [spanOf(finishes ? to : from), spanOf(finishes ? from : to, widening)];
      for (const [i, x] of registers.entries()) {
        if (finishes) {
          emit.load(x, wide.piece(i), bytes * widening);
          lanes.divide(x);
          emit.store(narrow.piece(i), lanes.finish(x, bytes), bytes);
        } else {
          lanes.load(x, narrow.piece(i), bytes);
          if (isFloat) lanes.scale(x);
          emit.store(wide.piece(i), x, bytes * widening);
        }
      }
    });
    emit.leave(false);
  };
}

/** `(to, from, bytes)`. With `streaming`, it writes past the caches, and `to` must start a cache line. */
export function copyLoop(streaming: boolean): Loop {
  return (emit) => {
    emit.set(emit.args[3], emit.args[2]);
    cover(emit, 1, 1, ({ registers, bytes, spanOf }) => {
      const [to, from] = [spanOf(emit.args[0]), spanOf(emit.args[1])];
      if (!streaming) to.prefetch("write");
      for (const [i, x] of registers.entries()) emit.load(x, from.piece(i), bytes);
      for (const [i, x] of registers.entries()) {
        if (streaming && bytes === x.bytes) emit.stream(to.piece(i), x);
        else emit.store(to.piece(i), x, bytes);
      }
    });
    emit.leave(streaming);
  };
}

/** `(to, through, from, bytes)` moves `through` to `to` and refills it from `from`, in one visit to each line. */
export const relayLoop: Loop = (emit) => {
  cover(emit, 1, 1, ({ registers, partners, bytes, spanOf }) => {
    const [to, through, from] = [spanOf(emit.args[0]), spanOf(emit.args[1]), spanOf(emit.args[2])];
    through.prefetch("write");
    from.prefetch("read");
    for (const [i, x] of registers.entries()) emit.load(x, through.piece(i), bytes);
    for (const [i, x] of partners.entries()) emit.load(x, from.piece(i), bytes);
    for (const [i, x] of registers.entries()) emit.store(to.piece(i), x, bytes);
    for (const [i, x] of partners.entries()) emit.store(through.piece(i), x, bytes);
  });
  emit.leave(false);
};
