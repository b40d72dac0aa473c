// Which of a machine's network interfaces a job uses.
import { networkInterfaces } from "node:os";
import { BuncclError, show } from "../../../core/error";

/** Each interface's addresses, by its name. */
type Interfaces = Readonly<Record<string, readonly string[]>>;

export function ownInterfaces(): Interfaces {
  const entries = Object.entries(networkInterfaces()).map(([name, all = []]) => [
    name,
    all.map(({ address }) => address),
  ]);
  return Object.fromEntries(entries);
}

/** Without the form that IPv4 takes on an IPv6 socket, and without a zone. */
export function plainAddress(address: string): string {
  return address.replace(/^::ffff:(?=\d+\.)|%.*$/g, "");
}

export function isLoopback(address: string): boolean {
  return address.startsWith("127.") || address === "::1";
}

/** An interface that nobody has configured may still have a link-local address. */
export const isRouted = (address: string): boolean => !/^(fe80:|169\.254\.)/i.test(address);

export function interfaceWith(address: string, interfaces: Interfaces = ownInterfaces()): string | undefined {
  return Object.keys(interfaces).find((name) => interfaces[name]!.includes(plainAddress(address)));
}

/**
 * The interfaces that a filter in NCCL's syntax allows: prefixes parted by commas, after `^` to exclude them or `=`
 * for whole names. Excluding never lets loopback in, which no other machine can reach.
 */
export function filterInterfaces(filter: string, interfaces: Interfaces): string[] {
  const [, excludes, exact, list] = /^\s*(\^?)(=?)(.*)$/s.exec(filter)!;
  const wanted = list!.split(",").flatMap((entry) => entry.trim().split(":")[0] || []);
  const matches = (name: string): boolean => wanted.some((entry) => (exact ? name === entry : name.startsWith(entry)));
  const allowed = Object.keys(interfaces).filter((name) =>
    excludes ? !matches(name) && !interfaces[name]!.some(isLoopback) : matches(name),
  );
  if (allowed.length > 0) return allowed;
  const listed = Object.entries(interfaces).map(([name, addresses]) => `${name} (${addresses[0]})`);
  throw new BuncclError(
    "unavailable",
    `NCCL_SOCKET_IFNAME is ${show(filter)}, which allows no interface of this machine. It has: ${listed.join(", ")}.`,
  );
}

/**
 * The filter that NCCL should use between machines, if it should be changed. Left alone, NCCL takes InfiniBand's
 * interfaces, or else the first that it likes, often a container bridge. `knownGood` is an address that another machine has talked to.
 */
export function filterForNccl(
  filter: string | undefined,
  knownGood: string | undefined,
  interfaces: Interfaces,
): string | undefined {
  const allowed = filter?.trim() ? filterInterfaces(filter, interfaces) : undefined;
  const proven = knownGood && !isLoopback(knownGood) ? interfaceWith(knownGood, interfaces) : undefined;
  const infiniBand = Object.keys(interfaces).filter(
    (name) => name.startsWith("ib") && interfaces[name]!.some(isRouted),
  );
  if (!allowed) return infiniBand.length > 0 ? undefined : proven && `=${proven}`;
  if (!filter!.trim().startsWith("^")) return undefined;
  // NCCL dials the first match, and its own reading of an exclusion would let loopback in.
  const choices = [infiniBand, [proven], allowed].map((names) => allowed.filter((name) => names.includes(name)));
  return `=${choices.find(({ length }) => length > 0)!.join(",")}`;
}
