// `bunccl run --trace` asks its ranks to record from their first import of bunccl on.
if (process.env.BUNCCL_TRACE && Bun.isMainThread) {
  const { traceRank } = require("./rank") as typeof import("./rank");
  traceRank(JSON.parse(process.env.BUNCCL_TRACE));
}
