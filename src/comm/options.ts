import * as z from "zod/mini";
import { oneOf, parse, resolveTimeout, timeoutSchema, wholeNumber } from "../core/settings";

const common = { algorithm: z.optional(oneOf(["auto", "direct"])), timeout: z.optional(timeoutSchema) };

const initSchema = z.strictObject({ ...common, transport: z.optional(oneOf(["auto", "shm"])) });
const groupSchema = z.strictObject({ ...common, transport: z.optional(oneOf(["auto", "nccl", "ipc"])) });
const membersSchema = z
  .array(wholeNumber(0), "must be an array of GPU numbers")
  .check(z.minLength(1, "must name at least one GPU"));

export function parseInitOptions(options: unknown = {}): { timeout: number } {
  return { timeout: resolveTimeout(parse(initSchema, options, "init()").timeout) };
}

export function parseGroupOptions(
  members: unknown,
  options: unknown = {},
): { ordinals: number[]; transport: "auto" | "nccl" | "ipc"; timeout: number } {
  const ordinals = parse(membersSchema, members, "DeviceGroup.open()'s list of members");
  const { transport = "auto", timeout } = parse(groupSchema, options, "DeviceGroup.open()");
  return { ordinals, transport, timeout: resolveTimeout(timeout) };
}
