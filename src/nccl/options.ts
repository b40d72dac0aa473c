import * as z from "zod/mini";
import { checkRank } from "../core/arguments";
import { resolveTimeout } from "../core/environment";
import { parse, timeoutSchema, wholeNumber } from "../core/settings";
import { Device } from "../cuda/internal";
import type { HandleOptions } from "./handle";

const deviceSchema = z.custom<Device>((value) => value instanceof Device, "must be a Device");
const openAllSchema = z.strictObject({ timeout: z.optional(timeoutSchema) });
const openSchema = z.extend(openAllSchema, {
  id: z.custom<Uint8Array>(
    (id) => id instanceof Uint8Array && id.length === 128,
    "must be the 128 bytes of uniqueId()",
  ),
  rank: wholeNumber(0),
  size: wholeNumber(1, 2 ** 31 - 1),
  blocking: z.optional(z.boolean()),
});

export function parseOpen(device: unknown, options: unknown): HandleOptions {
  parse(deviceSchema, device, "NcclCommunicator.open()'s first argument");
  const { id, rank, size, timeout, blocking = size === 1 } = parse(openSchema, options, "NcclCommunicator.open()");
  return { id, rank: checkRank("rank", rank, size), size, timeout: resolveTimeout(timeout), blocking };
}

/** Returns the timeout. */
export function parseOpenAll(devices: unknown, options: unknown = {}): number {
  parse(
    z.array(deviceSchema).check(z.minLength(1, "must not be empty")),
    devices,
    "NcclCommunicator.openAll()'s devices",
  );
  return resolveTimeout(parse(openAllSchema, options, "NcclCommunicator.openAll()").timeout);
}

/** Returns the timeout. */
export function parseJoinTorch(device: unknown, options: unknown = {}): number {
  parse(deviceSchema, device, "NcclCommunicator.joinTorch()'s first argument");
  return resolveTimeout(parse(openAllSchema, options, "NcclCommunicator.joinTorch()").timeout);
}
