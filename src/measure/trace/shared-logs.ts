// The logs of a machine's ranks, in memory that their launcher holds.
import { collectedViewOf, mapShared, wholePages } from "../../host/memory";
import type { FilePlace, SharedFile } from "../../host/shared-file";
import { Log } from "./log";
import type { TraceOptions } from "./options";

/** What a launcher tells its ranks, as JSON in `BUNCCL_TRACE`. */
export interface TraceOrder extends FilePlace {
  readonly options: Required<TraceOptions>;
}

/** A rank's slot holds its log, and ends with a word that says whether that has a writer. */
export function slotBytes(limit: number): number {
  return wholePages(Log.bytesFor(limit) + 4);
}

function mapSlot(file: SharedFile, localRank: number, limit: number): ArrayBuffer {
  const bytes = slotBytes(limit);
  return collectedViewOf(mapShared(0, bytes, file.fd, localRank * bytes), bytes, bytes);
}

export function mapLog(file: SharedFile, localRank: number, limit: number): Log {
  return new Log(mapSlot(file, localRank, limit), limit);
}

/** Only the first to ask gets it, since a rank's children inherit the order to record. */
export function claimLog(file: SharedFile, localRank: number, limit: number): Log | undefined {
  const slot = mapSlot(file, localRank, limit);
  return Atomics.exchange(new Int32Array(slot, slot.byteLength - 4), 0, 1) === 0 ? new Log(slot, limit) : undefined;
}
