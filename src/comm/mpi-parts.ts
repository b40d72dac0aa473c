// What a communicator loads in a job that has MPI.
export { armKillTimer } from "../job/bootstrap/kill-timer";
export { MpiHandle } from "../mpi/handle";
export { isCudaAware } from "../mpi/runtime";
export { MpiTransport } from "../transport/mpi/collectives";
export { HierarchicalTransport } from "../transport/mpi/hierarchical";
