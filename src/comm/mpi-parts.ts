// What a communicator loads in a job that has MPI.
export { lightFuse } from "../job/fuse";
export { MpiHandle } from "../mpi/handle";
export { isCudaAware } from "../mpi/runtime";
export { MachinesTransport } from "../transport/machines";
export { MpiTransport } from "../transport/mpi";
