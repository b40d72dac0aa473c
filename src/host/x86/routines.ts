// The host kernels as x86-64 routines. `width` is the size of a vector register: 32 for AVX2, 64 for AVX-512.
import { LIBC } from "../../../ffi/libc";
import type { ElementType } from "../../core/element";
import type { OpName } from "../../core/operator";
import type { Asm, Routine } from "./assembler";
import { INPUT_COUNT, Lanes, loadElement, store } from "./lanes";
import type { Register } from "./operands";
import { at, label, type MemoryOperand, r8, r9, r10, r11, rax, rcx, rdi, rdx, rsi, sized, vector } from "./operands";

const LINE = 64;
const UNROLL = 4;
/** The hardware's prefetcher stops at each page, and follows few streams. This is how far ahead we ask. */
const AHEAD = 1024;

const YIELD_CYCLES = 100_000;

/** Every routine takes its size in rcx, and counts the bytes that it has done in r9. */
const [BYTES, DONE] = [rcx, r9];

/** One turn of a loop handles `registers.length` pieces of `bytes` each. */
interface Turn {
  readonly registers: readonly Register[];
  readonly bytes: number;
  /** Where piece `i` is, in the buffer that `base` points to. */
  piece(base: Register, i: number): MemoryOperand;
  prefetch(kind: "prefetcht0" | "prefetchw", base: Register): void;
}

/**
 * Covers the buffer with unrolled vectors, then single ymm vectors, then elements. `pack` is memory per register.
 * Prefetching stops short of the end, where it would take lines from the core that is writing them.
 */
function cover(asm: Asm, width: number, pack: number, elementBytes: number, body: (turn: Turn) => void): void {
  asm("xor", DONE, DONE);
  for (const [count, registerBytes, bytes, ahead] of [
    [UNROLL, width, width * pack, AHEAD],
    [UNROLL, width, width * pack, 0],
    [1, 32, 32 * pack, 0],
    [1, 16, elementBytes, 0],
  ] as const) {
    const [top, end] = [label(), label()];
    asm(top);
    asm("lea", rax, at(DONE, count * bytes + ahead));
    asm("cmp", rax, BYTES);
    asm("ja", end);
    body({
      registers: Array.from({ length: count }, (_, i) => vector(i, registerBytes)),
      bytes,
      piece: (base, i) => at(base, i * bytes, DONE),
      prefetch: (kind, base) => {
        if (ahead > 0) for (let i = 0; i < count * bytes; i += LINE) asm(kind, at(base, ahead + i, DONE));
      },
    });
    asm("add", DONE, count * bytes);
    asm("jmp", top);
    asm(end);
  }
  asm("vzeroupper");
}

/** The second register that each piece may use. */
function partner(x: Register): Register {
  return vector(x.number + UNROLL, x.bytes);
}

function loadBytes(asm: Asm, x: Register, from: MemoryOperand, bytes: number): void {
  if (bytes === x.bytes) asm("vmovups", x, from);
  else loadElement(asm, x, from, bytes);
}

/**
 * `(table, inputs, outputs, bytes)`. The table holds the addresses of two or more inputs, then of the outputs.
 * All inputs of a piece are read before any output is written, so an output may be one of the inputs.
 */
export function reduceRoutine(type: ElementType, op: OpName, width: number, claims = false): Routine {
  const hint = claims ? "prefetchw" : "prefetcht0";
  return (asm) => {
    const [table, entries, buffer, entry] = [rdi, r8, r10, r11];
    const lanes = new Lanes(asm, type, op);
    /** Runs `body` on each table entry from the current one up to `end`. */
    const eachBuffer = (end: Register, body: () => void): void => {
      const next = label();
      asm(next);
      asm("vcvttsd2si", buffer, at(table, 0, entry, 8));
      body();
      asm("add", entry, 1);
      asm("cmp", entry, end);
      asm("jb", next);
    };

    asm("lea", entries, at(INPUT_COUNT, 0, rdx));
    lanes.prepare(width);
    cover(asm, width, type.bytes / lanes.laneBytes, type.bytes, ({ registers, bytes, piece, prefetch }) => {
      asm("vcvttsd2si", buffer, at(table));
      prefetch(hint, buffer);
      for (const [i, x] of registers.entries()) lanes.load(x, piece(buffer, i), bytes);
      asm("mov", entry, 1);
      eachBuffer(INPUT_COUNT, () => {
        prefetch(hint, buffer);
        for (const [i, x] of registers.entries()) {
          lanes.load(partner(x), piece(buffer, i), bytes);
          lanes.combine(x, partner(x));
        }
      });
      for (const x of registers) lanes.divide(x);
      if (lanes.mayOverflow) {
        const areFinite = label();
        lanes.testFinite(registers);
        asm("je", areFinite);
        for (const x of registers) asm("vxorps", partner(x), partner(x), partner(x));
        asm("xor", entry, entry);
        eachBuffer(INPUT_COUNT, () => {
          for (const [i, x] of registers.entries()) lanes.addScaled(partner(x), piece(buffer, i), bytes);
        });
        for (const x of registers) lanes.replaceNotFinite(x, partner(x));
        asm(areFinite);
      }
      const results = registers.map((x) => lanes.finish(x, bytes));
      eachBuffer(entries, () => {
        for (const [i, x] of results.entries()) store(asm, piece(buffer, i), x, bytes);
      });
    });
    asm("ret");
  };
}

/** `(to, terms, from, bytes, factor)` is one half of a `Converter`. `factor` points to 64 bits of lanes. */
export function convertRoutine(type: ElementType, finishes: boolean, width: number): Routine {
  return (asm) => {
    const [to, from, factor] = [rdi, r10, r8];
    const lanes = new Lanes(asm, type, "avg");
    const [widening, isFloat] = [lanes.laneBytes / type.bytes, type.kind === "float"];
    asm("mov", from, rdx);
    asm("mov", factor, at(factor));
    lanes.prepare(width);
    if (isFloat) lanes.useScale(factor, width);
    cover(asm, width, 1 / widening, type.bytes, ({ registers, bytes, piece }) => {
      const wide = (base: Register, i: number): MemoryOperand =>
        at(base, i * bytes * widening, DONE, widening as 1 | 2 | 4);
      for (const [i, x] of registers.entries()) {
        if (finishes) {
          loadBytes(asm, x, wide(from, i), bytes * widening);
          lanes.divide(x);
          store(asm, piece(to, i), lanes.finish(x, bytes), bytes);
        } else {
          lanes.load(x, piece(from, i), bytes);
          if (isFloat) lanes.scale(x);
          store(asm, wide(to, i), x, bytes * widening);
        }
      }
    });
    asm("ret");
  };
}

/** `(to, from, bytes)`. With `streaming`, it writes past the caches, and `to` must start a cache line. */
export function copyRoutine(width: number, streaming: boolean): Routine {
  return (asm) => {
    const [to, from] = [rdi, rsi];
    asm("mov", BYTES, rdx);
    cover(asm, width, 1, 1, ({ registers, bytes, piece, prefetch }) => {
      if (!streaming) prefetch("prefetchw", to);
      for (const [i, x] of registers.entries()) loadBytes(asm, x, piece(from, i), bytes);
      for (const [i, x] of registers.entries()) {
        if (streaming && bytes === x.bytes) asm("vmovntps", piece(to, i), x);
        else store(asm, piece(to, i), x, bytes);
      }
    });
    if (streaming) asm("sfence");
    asm("ret");
  };
}

/** `(to, through, from, bytes)` moves `through` to `to` and refills it from `from`, in one visit to each line. */
export function relayRoutine(width: number): Routine {
  return (asm) => {
    const [to, through, from] = [rdi, rsi, rdx];
    cover(asm, width, 1, 1, ({ registers, bytes, piece, prefetch }) => {
      prefetch("prefetchw", through);
      prefetch("prefetcht0", from);
      for (const [i, x] of registers.entries()) loadBytes(asm, x, piece(through, i), bytes);
      for (const [i, x] of registers.entries()) loadBytes(asm, partner(x), piece(from, i), bytes);
      for (const [i, x] of registers.entries()) store(asm, piece(to, i), x, bytes);
      for (const [i, x] of registers.entries()) store(asm, piece(through, i), partner(x), bytes);
    });
    asm("ret");
  };
}

/** `(address, bytes)` asks for the lines, and does not wait. */
export function prefetchRoutine(kind: "prefetcht0" | "prefetchw"): Routine {
  return (asm) => {
    const top = label();
    asm(top);
    asm(kind, at(rdi));
    asm("add", rdi, LINE);
    asm("sub", rsi, LINE);
    asm("ja", top);
    asm("ret");
  };
}

// On x86-64 a plain store releases and a plain load acquires. Bun's Atomics.load is a locked write, which
// would pull the line away from its writer on every poll.

/** `(words, index, value, next)` */
export const publishRoutine: Routine = (asm) => {
  asm("mov", at(rdi, 0, rsi, 4), sized(rdx, 4));
  for (const offset of [0, LINE]) asm("prefetchw", at(rdi, offset, rcx, 4));
  asm("ret");
};

/** `(words, index, value, spins)` returns 1 once the word holds `value`, or 0 after `spins` pauses. */
export const pollRoutine: Routine = (asm) => {
  const [top, seen, gaveUp] = [label(), label(), label()];
  asm(top);
  // What was published may run on into the next line, and both misses should be in flight together.
  asm("prefetcht0", at(rdi, LINE, rsi, 4));
  asm("cmp", sized(rdx, 4), at(rdi, 0, rsi, 4));
  asm("je", seen);
  asm("sub", sized(rcx, 4), 1);
  asm("jb", gaveUp);
  asm("pause");
  asm("jmp", top);
  asm(seen);
  asm("mov", rax, 1);
  asm("ret");
  asm(gaveUp);
  asm("xor", rax, rax);
  asm("ret");
};

/** `(words, index, value)` */
export const yieldRoutine: Routine = (asm) => {
  const [top, end] = [label(), label()];
  const [value, start, eax] = [sized(r8, 4), sized(r9, 4), sized(rax, 4)];
  asm("mov", r8, rdx);
  asm("rdtsc");
  asm("mov", start, eax);
  asm(top);
  asm("mov", rax, LIBC.SYS_sched_yield);
  asm("syscall");
  asm("mov", eax, at(rdi, 0, rsi, 4));
  asm("sub", eax, value);
  asm("cmp", eax, 0);
  asm("jge", end);
  asm("rdtsc");
  asm("sub", eax, start);
  asm("cmp", eax, YIELD_CYCLES);
  asm("jb", top);
  asm(end);
  asm("ret");
};

/** `(words, index)` */
export const loadRoutine: Routine = (asm) => {
  asm("movsxd", rax, at(rdi, 0, rsi, 4));
  asm("ret");
};

/** `(address)` wakes all who sleep on the word. */
export const wakeRoutine: Routine = (asm) => {
  asm("mov", rax, LIBC.SYS_futex);
  asm("mov", rsi, LIBC.FUTEX_WAKE);
  asm("mov", rdx, 2 ** 31 - 1);
  asm("syscall");
  asm("ret");
};

/** `(array)` returns its address as a double, which is many times faster than bun:ffi's `ptr`. */
export const addressRoutine: Routine = (asm) => {
  const result = vector(0, 16);
  asm("vxorps", result, result, result);
  asm("vcvtsi2sd", result, result, rdi);
  asm("ret");
};
