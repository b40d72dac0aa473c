export const TRANSPORTS = ["auto", "shm", "mpi", "nccl", "ipc", "staged"] as const;
export type TransportName = (typeof TRANSPORTS)[number];
