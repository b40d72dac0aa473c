// bunccl/nccl: NCCL itself, with checked buffers. Importing this loads no library.
export { NcclCommunicator, type NcclOpenOptions } from "./communicator";
export { group } from "./group";
export { ncclVersion } from "./status";
