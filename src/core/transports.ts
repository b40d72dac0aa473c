export const TRANSPORTS = ["auto", "shm", "mpi", "nccl", "ipc", "staged"] as const;
export type TransportName = (typeof TRANSPORTS)[number];

export const ALGORITHMS = ["auto", "direct", "planned"] as const;
