// What ranks say when a collective cannot finish, and how they pass it to each other.
import { BuncclError, type ErrorCode, type NativeFailure, showRanks } from "../../core/error";

/** Room for an error in shared memory. */
export const FAILURE_BYTES = 12_288;

const MESSAGE_CHARS = 800;

/** Ranks past this many are left out of a record, so that it fits. */
const LISTED_RANKS = 512;

export function encodeFailure({ code, message, ranks, native }: BuncclError): Uint8Array {
  const brief = native && { ...native, text: native.text.slice(0, MESSAGE_CHARS / 4) };
  const sent = { code, ranks: ranks.slice(0, LISTED_RANKS), native: brief, message: message.slice(0, MESSAGE_CHARS) };
  return new TextEncoder().encode(`${JSON.stringify(sent)}\0`);
}

export function decodeFailure(from: Uint8Array): BuncclError {
  const text = new TextDecoder().decode(from.subarray(0, from.indexOf(0)));
  const sent = JSON.parse(text) as { code: ErrorCode; message: string; ranks: number[]; native?: NativeFailure };
  return new BuncclError(sent.code, sent.message, { ranks: sent.ranks, native: sent.native });
}

/** An error that only `rank` has seen, as its peers should hear of it. */
export function attributed(error: unknown, rank: number): BuncclError {
  if (error instanceof BuncclError && error.ranks.length > 0) return error;
  const { code = "native", native } = error instanceof BuncclError ? error : {};
  return new BuncclError(code, `Rank ${rank}: ${(error as Error).message}`, { ranks: [rank], native, cause: error });
}

const harmless = new WeakSet<BuncclError>();

/** Marks an error that every rank concerned throws at the same point, so that the communicator still works. */
export function survivable(error: BuncclError): BuncclError {
  harmless.add(error);
  return error;
}

export function isSurvivable(error: unknown): boolean {
  return harmless.has(error as BuncclError);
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

export function peerLostError(rank: number, exitReason: string, call: string, hint = ""): BuncclError {
  return new BuncclError(
    "peer-lost",
    `Lost rank ${rank}: it ${exitReason} while others waited for it in ${call}. ${hint}Look at that rank's output for the cause.`,
    { ranks: [rank] },
  );
}

export function closedError(): BuncclError {
  return new BuncclError("usage", "The communicator was closed before this call had finished. Await it first.");
}

export function timeoutError(ranks: readonly number[], timeout: number, call: string, hint = ""): BuncclError {
  return new BuncclError(
    "timeout",
    `Waited ${timeout} ms ${ranks.length > 0 ? `for ${showRanks(ranks)} ` : ""}in ${call}. ${hint}` +
      "If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
    { ranks },
  );
}
