// What the kernels that wait for other GPUs share, as in peers.cuh.
import { DeviceArray } from "../array";
import type { Device } from "../device";
import { heartbeatOn, heartbeatTimeout } from "../heartbeat";
import type { ParameterBlock } from "../module";
import { LIMITS } from "./builtin";

export const { MAX_RANKS } = LIMITS;
/** The layout of `Status`. */
export const STATUS = { abort: 0, late: 1, started: 1 + MAX_RANKS, words: 2 + MAX_RANKS } as const;

/** With the addresses that one device sees. */
export interface Deadline {
  readonly status: number;
  readonly clock: number;
  readonly timeout: number;
  /** Unless it is 0, the next kernel writes it to `started`. */
  ticket: number;
  /** Whether that kernel is launched as a graph. */
  isGraph: boolean;
}

export const DEADLINE_SLOTS = 4;

export function deadlineOn(device: Device, status: number, timeout: number): Deadline {
  return { status, clock: heartbeatOn(device), timeout: heartbeatTimeout(timeout), ticket: 0, isGraph: false };
}

export function setDeadline(
  parameters: ParameterBlock,
  slot: number,
  { status, clock, timeout, ticket }: Deadline,
): void {
  parameters.set(slot, status);
  parameters.set(slot + 1, clock);
  parameters.set(slot + 2, timeout);
  parameters.values[2 * (slot + 3)] = ticket;
}

/** Memory for flags, which is zero by the time this returns, also during a capture. */
export function zeroed(device: Device, bytes: number): DeviceArray {
  const { capturing } = device;
  const memory = DeviceArray.polled(device, bytes);
  using stream = device.createStream();
  device.capturing = undefined;
  try {
    memory.fillBytes(0, { stream });
    stream.synchronize();
  } finally {
    device.capturing = capturing;
  }
  return memory;
}
