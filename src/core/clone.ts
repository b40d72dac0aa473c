// Values as `structuredClone` copies them.
import { serialize } from "node:v8";
import { attempt, BuncclError, reasonOf, show } from "./error";

/** Whether a clone of it is just a clone of what it holds. */
export function isContainer(value: unknown): value is object {
  if (typeof value !== "object" || value === null) return false;
  const isList = Array.isArray(value) || value instanceof Map || value instanceof Set;
  return isList || Object.prototype.toString.call(value) === "[object Object]";
}

/** A key as it follows its object in a script. */
export function accessorOf(key: string, container: object): string {
  if (Array.isArray(container) && /^\d+$/.test(key)) return `[${key}]`;
  return /^[A-Za-z_$][\w$]*$/.test(key) ? `.${key}` : `[${JSON.stringify(key)}]`;
}

/** The bytes of `sent`, which is the caller's `value` or is made from it. The error says which part of that is at fault. */
export function cloneToBytes(value: unknown, sent: () => unknown = () => value): Uint8Array {
  try {
    return serialize(sent());
  } catch (cause) {
    const reason = attempt(() => findUncloneable(value)) ?? reasonOf(cause);
    throw new BuncclError("usage", `The value cannot be cloned, so it cannot be sent: ${reason}`, { cause });
  }
}

function findUncloneable(root: unknown): string | undefined {
  const paths = new Map([[root, "value"]]);
  for (const [value, path] of paths) {
    if ((require("node:util/types") as typeof import("node:util/types")).isProxy(value)) return `${path} is a Proxy.`;
    if (!isContainer(value)) {
      const buffer = ArrayBuffer.isView(value) ? value.buffer : value;
      if (buffer instanceof ArrayBuffer && buffer.detached) return `${path} has a detached buffer.`;
      if (!ArrayBuffer.isView(value) && !attempt(() => serialize(value))) return `${path} is ${show(value)}.`;
      continue;
    }
    for (const [step, child] of childrenOf(value))
      if (/object|function|symbol/.test(typeof child)) paths.getOrInsert(child, path + step);
  }
  return undefined;
}

function* childrenOf(container: object): Generator<[step: string, child: unknown]> {
  if (container instanceof Map || container instanceof Set) {
    for (const [key, value] of container.entries()) {
      yield [container instanceof Map ? "'s key" : "'s member", key];
      yield [`.get(${show(key)})`, value];
    }
  } else {
    for (const [key, value] of Object.entries(container)) yield [accessorOf(key, container), value];
  }
}
