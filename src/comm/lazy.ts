// Bun takes about a third of a millisecond to load a module. These load when they are first used, so that importing
// bunccl is quick, and a job on host arrays never pays for GPUs, MPI or plans. Keep them off hot paths.
export const lazy = {
  get engine(): typeof import("./rank/engine") {
    return require("./rank/engine");
  },
  get control(): typeof import("../job/control/control-plane") {
    return require("../job/control/control-plane");
  },
  get shrink(): typeof import("./rank/shrink") {
    return require("./rank/shrink");
  },
  get composition(): typeof import("./composed/composition") {
    return require("./composed/composition");
  },
  get chooser(): typeof import("./select/chooser") {
    return require("./select/chooser");
  },
  get planned(): typeof import("./rank/planned") {
    return require("./rank/planned");
  },
  get subset(): typeof import("./rank/subset") {
    return require("./rank/subset");
  },
  get helper(): typeof import("./rank/helper") {
    return require("./rank/helper");
  },
  get fused(): typeof import("./fused/rank") {
    return require("./fused/rank");
  },
  get sparse(): typeof import("./sparse/sparse") {
    return require("./sparse/sparse");
  },
  get group(): typeof import("./group-parts") {
    return require("./group-parts");
  },
  get gpu(): typeof import("./gpu-parts") {
    return require("./gpu-parts");
  },
  get mpi(): typeof import("./mpi-parts") {
    return require("./mpi-parts");
  },
  get peerConnection(): typeof import("../transport/p2p/peer-connection") {
    return require("../transport/p2p/peer-connection");
  },
  get tuningFile(): typeof import("./select/cache") {
    return require("./select/cache");
  },
  get tuningKey(): typeof import("./select/tuning-key") {
    return require("./select/tuning-key");
  },
};
