// A GPU runs on while its process is suspended, so a kernel times its waits by a clock that a thread of the process keeps.
import { LONGEST_GAP_MS } from "../core/wait-clock";
import { mapPrivate, wholePages } from "../host/memory";
import { startThread } from "../host/thread";
import type { Device } from "./device";
import { pin, pinnedAddressOn } from "./pinned";

const TICK_MS = 50;

const TICK = `
  const clock = new Uint32Array(require("bun:ffi").toArrayBuffer(shared.address, 0, 4));
  clock[0] = 1;
  ready();
  for (let last = performance.now(); ; ) {
    Bun.sleepSync(${TICK_MS});
    const now = performance.now();
    Atomics.add(clock, 0, Math.min(now - last, ${LONGEST_GAP_MS}));
    last = now;
  }`;

let address = 0;

/** Where a device's kernels find that clock: milliseconds in 32 bits, which wrap. It lasts as long as the process. */
export function heartbeatOn(device: Device): number {
  if (address === 0) {
    const page = mapPrivate(wholePages(1));
    device.activate();
    pin(page, wholePages(1));
    startThread(TICK, { address: page });
    address = page;
  }
  return pinnedAddressOn(device, address);
}

/** A deadline on that clock. A wait may start just before a tick. */
export const heartbeatTimeout = (timeout: number): number => Math.min(Math.ceil(timeout) + TICK_MS, 2 ** 32);
