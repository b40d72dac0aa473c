// x86-64 as a target of the host kernels, with the routines that are not loops over data.
import { LIBC } from "../../../ffi/libc";
import { LINE } from "../vector/loops";
import type { Target } from "../vector/target";
import { type Asm, makeCallable, type Routine } from "./assembler";
import { AvxEmitter } from "./emitter";
import { at, label, r8, r9, rax, rcx, rdi, rdx, rsi, sized, vector } from "./operands";

const YIELD_CYCLES = 100_000;

/** `width` is the size of a vector register: 32 for AVX2, 64 for AVX-512. */
export function x86Target(width: number): Target<Asm> {
  return {
    emitter: (asm) => new AvxEmitter(asm, width),
    makeCallable,
    routines: {
      fetch: prefetchRoutine("prefetcht0"),
      claim: prefetchRoutine("prefetchw"),
      publish: publishRoutine,
      poll: pollRoutine,
      yieldFor: yieldRoutine,
      load: loadRoutine,
      wake: wakeRoutine,
      addressOf: addressRoutine,
    },
  };
}

function prefetchRoutine(kind: "prefetcht0" | "prefetchw"): Routine {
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

const publishRoutine: Routine = (asm) => {
  asm("mov", at(rdi, 0, rsi, 4), sized(rdx, 4));
  for (const offset of [0, LINE]) asm("prefetchw", at(rdi, offset, rcx, 4));
  asm("ret");
};

const pollRoutine: Routine = (asm) => {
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

const yieldRoutine: Routine = (asm) => {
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

const loadRoutine: Routine = (asm) => {
  asm("movsxd", rax, at(rdi, 0, rsi, 4));
  asm("ret");
};

const wakeRoutine: Routine = (asm) => {
  asm("mov", rax, LIBC.SYS_futex);
  asm("mov", rsi, LIBC.FUTEX_WAKE);
  asm("mov", rdx, 2 ** 31 - 1);
  asm("syscall");
  asm("ret");
};

/** This is many times faster than bun:ffi's `ptr`. */
const addressRoutine: Routine = (asm) => {
  const result = vector(0, 16);
  asm("vxorps", result, result, result);
  asm("vcvtsi2sd", result, result, rdi);
  asm("ret");
};
