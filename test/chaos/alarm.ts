import { dlopen } from "bun:ffi";
import assert from "node:assert/strict";
import { constants } from "node:os";

const CLOCK_MONOTONIC = 1;

/** Readies a timer in the kernel, which unlike one of Bun's can send its signal in the middle of a blocking call. */
export function newAlarm(signal) {
  const { timer_create, timer_settime } = dlopen("libc.so.6", {
    timer_create: { args: ["i32", "ptr", "ptr"], returns: "i32" },
    timer_settime: { args: ["u64", "i32", "ptr", "ptr"], returns: "i32" },
  }).symbols;
  // A struct sigevent, whose third word is sigev_signo. Zero elsewhere means SIGEV_SIGNAL.
  const event = new Int32Array(16);
  event[2] = constants.signals[signal];
  const timer = new BigUint64Array(1);
  assert.equal(timer_create(CLOCK_MONOTONIC, event, timer), 0);
  return (microseconds) =>
    assert.equal(timer_settime(timer[0], 0, BigInt64Array.of(0n, 0n, 0n, BigInt(1000 * microseconds)), null), 0);
}
