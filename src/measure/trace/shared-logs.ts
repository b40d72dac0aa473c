// The logs of a machine's ranks, in memory that their launcher holds.
import { collectedViewOf, mapShared, wholePages } from "../../host/memory";
import type { SharedFile } from "../../host/shared-file";
import { Log } from "./log";
import type { TraceOptions } from "./options";

/** What a launcher tells its ranks, as JSON in `BUNCCL_TRACE`. */
export interface TraceOrder {
  readonly pid: number;
  readonly fd: number;
  readonly options: Required<TraceOptions>;
}

export function slotBytes(limit: number): number {
  return wholePages(Log.bytesFor(limit));
}

export function mapLog(file: SharedFile, localRank: number, limit: number): Log {
  const bytes = slotBytes(limit);
  return new Log(collectedViewOf(mapShared(0, bytes, file.fd, localRank * bytes), bytes, bytes), limit);
}
