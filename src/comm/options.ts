import * as z from "zod/mini";
import { oneOf, parse, resolveTimeout, timeoutSchema, wholeNumber } from "../core/settings";
import { Device } from "../cuda/device";
import { TRANSPORTS, type TransportName } from "../transport/route";

const common = { algorithm: z.optional(oneOf(["auto", "direct"])), timeout: z.optional(timeoutSchema) };

const isDevice = (value: unknown): boolean =>
  value instanceof Device || (Number.isInteger(value) && (value as number) >= 0);

const initSchema = z.strictObject({
  ...common,
  transport: z.optional(oneOf(TRANSPORTS)),
  device: z.optional(z.custom<Device | number>(isDevice, "must be a GPU's number, or a Device")),
});
const groupSchema = z.strictObject({ ...common, transport: z.optional(oneOf(["auto", "nccl", "ipc"])) });
const membersSchema = z
  .array(wholeNumber(0), "must be an array of GPU numbers")
  .check(z.minLength(1, "must name at least one GPU"));

export function parseInitOptions(options: unknown = {}): {
  transport: TransportName;
  timeout: number;
  device?: Device | number;
} {
  const { transport = "auto", timeout, device } = parse(initSchema, options, "init()");
  return { transport, timeout: resolveTimeout(timeout), device };
}

export function parseGroupOptions(
  members: unknown,
  options: unknown = {},
): { ordinals: number[]; transport: "auto" | "nccl" | "ipc"; timeout: number } {
  const ordinals = parse(membersSchema, members, "DeviceGroup.open()'s list of members");
  const { transport = "auto", timeout } = parse(groupSchema, options, "DeviceGroup.open()");
  return { ordinals, transport, timeout: resolveTimeout(timeout) };
}
