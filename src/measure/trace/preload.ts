// Preloaded into every rank of `bunccl run --trace`.
import { atExit } from "../../core/exit";
import { SharedFile } from "../../host/shared-file";
import { Recorder } from "./recorder";
import { mapLog, type TraceOrder } from "./shared-logs";

const order: TraceOrder | null = JSON.parse(process.env.BUNCCL_TRACE ?? "null");

// A rank's own children and workers may inherit this preload, and its log has room for one writer.
if (order?.pid === process.ppid && Bun.isMainThread) {
  using file = SharedFile.open(order.pid, order.fd);
  const log = mapLog(file, Number(process.env.BUNCCL_LOCAL_RANK), order.options.limit);
  const recorder = new Recorder(log, order.options, true);
  atExit("connections", (status) => recorder.stop(status === 0));
}
