// bunccl/mpi: MPI itself, with checked buffers. Importing this loads no library.
export { MpiCommunicator } from "./communicator";
export { type MpiLibrary, mpiLibrary } from "./runtime";
export type { Received } from "./transfers";
