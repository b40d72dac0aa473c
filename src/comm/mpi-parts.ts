// What a communicator loads in a job that has MPI.
export { lightFuse } from "../job/bootstrap/kill-timer";
export { MpiHandle } from "../mpi/handle";
export { isCudaAware } from "../mpi/runtime";
export { MpiTransport } from "../transport/mpi/collectives";
export { MachinesTransport } from "../transport/mpi/hierarchical";
