// One clock for all of a machine's processes, and how far another machine's is from it.
import { existsSync, readFileSync } from "node:fs";
import { hostname } from "node:os";
import { LIBC, libc } from "../../../ffi/libc";

const timespec = new Uint32Array(4);

/** In nanoseconds. Bun's own clocks start with the process. */
export function now(): number {
  libc.raw.clock_gettime(LIBC.CLOCK_MONOTONIC, timespec);
  return timespec[0]! * 1e9 + timespec[2]!;
}

/** The same text in all processes whose `now` is the same clock, containers included. */
export function clockName(): string {
  const read = (path: string): string => (existsSync(path) ? readFileSync(path, "utf8") : "");
  return (read("/proc/sys/kernel/random/boot_id") || hostname()) + read("/proc/self/timens_offsets");
}

/** How many times two clocks are compared. */
export const ROUNDS = 32;

/** The times on one clock between which something happened. */
export type Interval = readonly [start: number, end: number];

/** What to add to another clock's times, and how wrong that can be. */
export interface Alignment {
  readonly shift: number;
  readonly error: number;
}

export const SAME_CLOCK: Alignment = { shift: 0, error: 0 };

/** Each of `ours` has a moment in common with the same one of `theirs`, which bounds the shift from both sides. */
export function align(ours: readonly Interval[], theirs: readonly Interval[]): Alignment {
  const least = Math.max(...ours.map(([start], i) => start - theirs[i]![1]));
  const most = Math.min(...ours.map(([, end], i) => end - theirs[i]![0]));
  return { shift: (least + most) / 2, error: Math.abs(most - least) / 2 };
}
