import { show, usageError } from "../../../core/error";

/** Where a job's ranks meet. */
export interface Rendezvous {
  readonly host: string;
  /** The server listens on the first of these that is free, and clients try them all. */
  readonly ports: readonly number[];
  /** Tells this job from others that meet on the same host. */
  readonly job: string;
}

/** Reads `HOST:PORT`, with an IPv6 address in brackets. */
export function parseAddress(text: string, what: string): { host: string; ports: number[] } {
  const [, bracketed, plain, port] = /^(?:\[([^\]\s]+)\]|([^:/\s]+)):(\d{1,5})$/.exec(text.trim()) ?? [];
  if (Number(port) >= 1 && Number(port) <= 65535) return { host: (bracketed ?? plain)!, ports: [Number(port)] };
  throw usageError(`${what} must be HOST:PORT, such as node1:29400 or [fd00::1]:29400, but got ${show(text)}.`);
}

export function showAddress(host: string, ports: readonly number[]): string {
  return `${host.includes(":") ? `[${host}]` : host}:${ports.length > 1 ? `${ports[0]}-${ports.at(-1)}` : ports[0]}`;
}

/** Ports that every rank can work out from the job's name. They lie below the system's own, and torchrun's. */
export function portsFor(job: string): number[] {
  const first = 20_000 + (Bun.hash.crc32(job) % 9000);
  return Array.from({ length: 8 }, (_, i) => first + i);
}
