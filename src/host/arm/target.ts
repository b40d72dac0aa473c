// arm64 as a target of the host kernels, with the routines that are not loops over data.
import { LIBC } from "../../../ffi/libc";
import { LINE } from "../vector/loops";
import { at, label, sized, vector } from "../vector/operands";
import type { Target } from "../vector/target";
import type { Asm, Routine } from "./assembler";
import { moveImmediate, NeonEmitter } from "./emitter";
import { makeCallable } from "./executable";
import { lsl, x0, x1, x2, x3, x4, x5, x6, x8 } from "./operands";

/** A yield lasts a second over 2 to this, which is 31 µs. */
const YIELD_SHIFT = 15;

const [w0, w2, w3] = [sized(x0, 4), sized(x2, 4), sized(x3, 4)];
/** The routines that take `(words, index)` keep that word's address here. */
const word = x4;

function prefetchRoutine(hint: "pldl1keep" | "pstl1keep"): Routine {
  return (asm) => {
    const top = label();
    asm(top);
    asm("prfm", hint, at(x0));
    asm("add", x0, x0, LINE);
    asm("subs", x1, x1, LINE);
    asm("b.hi", top);
    asm("ret");
  };
}

const publish: Routine = (asm) => {
  asm("add", word, x0, x1, lsl(2));
  asm("stlr", w2, at(word));
  // A release lets later accesses overtake it. A channel's next `want` must not, and the look for sleepers had better not.
  asm("dmb", "ish");
  asm("add", x3, x0, x3, lsl(2));
  for (const offset of [0, LINE]) asm("prfm", "pstl1keep", at(x3, offset));
  asm("ret");
};

const poll: Routine = (asm) => {
  const [top, seen, gaveUp] = [label(), label(), label()];
  asm("add", word, x0, x1, lsl(2));
  asm(top);
  // What was published may run on into the next line, and both misses should be in flight together.
  asm("prfm", "pldl1keep", at(word, LINE));
  asm("ldar", w0, at(word));
  asm("cmp", w0, w2);
  asm("b.eq", seen);
  asm("subs", w3, w3, 1);
  asm("b.lo", gaveUp);
  // `yield` takes no time on a core with one thread, and this takes about as long as x86's `pause`.
  asm("isb");
  asm("b", top);
  asm(seen);
  asm("mov", w0, 1);
  asm("ret");
  asm(gaveUp);
  asm("mov", w0, 0);
  asm("ret");
};

const yieldFor: Routine = (asm) => {
  const [top, end] = [label(), label()];
  const [start, ticks] = [x5, x6];
  asm("add", word, x0, x1, lsl(2));
  asm("mrs", ticks, "cntfrq_el0");
  asm("ubfx", ticks, ticks, YIELD_SHIFT, 32 - YIELD_SHIFT);
  asm("mrs", start, "cntvct_el0");
  asm(top);
  asm("mov", x8, LIBC.SYS_sched_yield);
  asm("svc", 0);
  // This only ends the wait. The caller polls before it reads any data.
  asm("ldr", w0, at(word));
  asm("cmp", w0, w2);
  asm("b.pl", end);
  asm("mrs", x0, "cntvct_el0");
  asm("sub", x0, x0, start);
  asm("cmp", x0, ticks);
  asm("b.lo", top);
  asm(end);
  asm("ret");
};

const load: Routine = (asm) => {
  asm("add", word, x0, x1, lsl(2));
  // An acquire holds back only what follows it.
  asm("dmb", "ishld");
  asm("ldar", w0, at(word));
  asm("ret");
};

const wake: Routine = (asm) => {
  asm("mov", x8, LIBC.SYS_futex);
  asm("mov", x1, LIBC.FUTEX_WAKE);
  moveImmediate(asm, x2, 2n ** 31n - 1n);
  asm("svc", 0);
  asm("ret");
};

const addressOf: Routine = (asm) => {
  asm("ucvtf", vector(0, 8), x0);
  asm("ret");
};

export const ARM_TARGET: Target<Asm> = {
  emitter: (asm) => new NeonEmitter(asm),
  makeCallable,
  routines: {
    fetch: prefetchRoutine("pldl1keep"),
    claim: prefetchRoutine("pstl1keep"),
    publish,
    poll,
    yieldFor,
    load,
    wake,
    addressOf,
  },
};
