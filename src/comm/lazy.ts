// Bun takes about a third of a millisecond to load a module. These load when they are first used, so that importing
// bunccl is quick, and a job on host arrays never pays for GPUs, MPI or plans. Keep them off hot paths.
export const lazy = {
  get engine(): typeof import("./engine") {
    return require("./engine");
  },
  get control(): typeof import("../job/control") {
    return require("../job/control");
  },
  get shrink(): typeof import("./shrink") {
    return require("./shrink");
  },
  get composition(): typeof import("./composed/composition") {
    return require("./composed/composition");
  },
  get chooser(): typeof import("./planned/chooser") {
    return require("./planned/chooser");
  },
  get member(): typeof import("./planned/member") {
    return require("./planned/member");
  },
  get subset(): typeof import("./planned/subset") {
    return require("./planned/subset");
  },
  get helper(): typeof import("./planned/helper") {
    return require("./planned/helper");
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
  get link(): typeof import("../transport/transfer/link") {
    return require("../transport/transfer/link");
  },
  get tuningFile(): typeof import("./tuning/file") {
    return require("./tuning/file");
  },
  get circumstances(): typeof import("./tuning/circumstances") {
    return require("./tuning/circumstances");
  },
};
