// Starts the trace in a rank of `bunccl run --trace`. The program's own copy of bunccl loads it, so a bundle is traced too.
import { hasCode, note } from "../../core/error";
import { atExit } from "../../core/exit";
import { SharedFile } from "../../host/shared-file";
import { Recorder } from "./recorder";
import { claimLog, type TraceOrder } from "./shared-logs";

export function traceRank({ options, ...place }: TraceOrder): void {
  try {
    using file = SharedFile.open(place);
    const log = claimLog(file, Number(process.env.BUNCCL_LOCAL_RANK), options.limit);
    const recorder = log && new Recorder(log, options, true);
    if (recorder) atExit("connections", (status) => recorder.stop(status === 0));
  } catch (error) {
    if (!hasCode(error, "unavailable")) throw error;
    note(`This process is not traced. ${error.message}`);
  }
}
