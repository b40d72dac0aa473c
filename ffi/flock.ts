import { Library } from "./library";
import { fn } from "./signature";

/** File locks in glibc. Unlike node:fs's descriptors, these outlast the Worker that opened them. */
export const locks = new Library({
  name: "libc",
  functions: { open: { ...fn("int", "const char*", "int"), fixed: 2 }, flock: fn("int", "int", "int") },
});

export const LOCKS = { O_CLOEXEC: 0x80000, LOCK_SH: 1, LOCK_EX: 2, LOCK_NB: 4 } as const;
