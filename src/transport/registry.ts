import type { TransportName } from "../core/transports";
import type { TransportModule } from "./transport";

/** A transport's code is loaded when it is first needed, so a job on host arrays never pays for GPUs or MPI. */
const MODULES: Record<TransportName, () => TransportModule> = {
  shm: () => require("./shm"),
  mpi: () => require("./mpi"),
  ucx: () => require("./ucx"),
  nccl: () => require("./nccl"),
  ipc: () => require("./ipc"),
  staged: () => require("./staged"),
};

export const moduleOf = (name: TransportName): TransportModule => MODULES[name]();
