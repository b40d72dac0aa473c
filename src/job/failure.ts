// What ranks say when a collective cannot finish, and how they pass it to each other.
import { BuncclError, type ErrorCode, type NativeFailure, showRanks } from "../core/error";

/** Room for an error in shared memory. */
export const FAILURE_BYTES = 8192;

const MESSAGE_CHARS = 800;

export function writeFailure(to: Uint8Array, { code, message, ranks, native }: BuncclError): void {
  const text = JSON.stringify({ code, ranks, native, message: message.slice(0, MESSAGE_CHARS) });
  new TextEncoder().encodeInto(`${text}\0`, to);
}

export function readFailure(from: Uint8Array): BuncclError {
  const text = new TextDecoder().decode(from.subarray(0, from.indexOf(0)));
  const sent = JSON.parse(text) as { code: ErrorCode; message: string; ranks: number[]; native?: NativeFailure };
  return new BuncclError(sent.code, sent.message, { ranks: sent.ranks, native: sent.native });
}

/** `calls` has what each rank passed. Those outside the one largest group are at fault; in a tie, all are. */
export function mismatchError(callNumber: number, calls: ReadonlyMap<number, string>): BuncclError {
  const ranks = [...calls.keys()];
  const groups = [...Map.groupBy(ranks, (rank) => calls.get(rank))].sort(([, a], [, b]) => b.length - a.length);
  const majority = groups[0]![1].length > groups[1]![1].length ? groups[0]![1] : [];
  const passed = groups.map(([call, members]) => `${showRanks(members)} called ${call}`).join("; ");
  return new BuncclError(
    "mismatch",
    `Ranks disagree on call ${callNumber}: ${passed}. Every rank must make the same calls in the same order.`,
    { ranks: ranks.filter((rank) => !majority.includes(rank)) },
  );
}

export function peerLostError(rank: number, fate: string, call: string): BuncclError {
  return new BuncclError(
    "peer-lost",
    `Lost rank ${rank}: it ${fate} while others waited for it in ${call}. Look at that rank's output for the cause.`,
    { ranks: [rank] },
  );
}

export function timeoutError(ranks: readonly number[], timeout: number, call: string): BuncclError {
  return new BuncclError(
    "timeout",
    `Waited ${timeout} ms for ${showRanks(ranks)} in ${call}. ` +
      "If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
    { ranks },
  );
}
