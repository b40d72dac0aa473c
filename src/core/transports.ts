// What each transport can carry, and where. It is plain data, so the planner, the commands and the schemas load nothing for it.

export type MemorySpace = "host" | "gpu";

interface TransportInfo {
  /** The commands take the first for a run that names only the transport. */
  readonly memory: readonly MemorySpace[];
  readonly reach: "machine" | "job";
  /** It works only in a job that has MPI. */
  readonly needsMpi?: true;
  /** It works only among ranks that have connected through UCX. */
  readonly needsUcx?: true;
  /** Its own steps compare the ranks' calls. Any other gets a call only once all ranks have made the same. */
  readonly matchesCalls?: true;
  /** Its work runs on a GPU's stream with no help from the host, so it can be part of a graph, and serve a DeviceGroup. */
  readonly onStream?: true;
  /** It takes GPU buffers through the transport for host arrays. Naming it makes this one the first choice for those. */
  readonly stagesThrough?: string;
}

/** `auto` takes the first that can join the ranks. Each has a folder in src/transport, and a line in its registry. */
const TABLE = {
  shm: { memory: ["host"], reach: "machine", matchesCalls: true },
  mpi: { memory: ["host", "gpu"], reach: "job", needsMpi: true },
  ucx: { memory: ["host"], reach: "job", needsUcx: true },
  nccl: { memory: ["gpu"], reach: "job", onStream: true },
  ipc: { memory: ["gpu"], reach: "machine", matchesCalls: true, onStream: true },
  staged: { memory: ["gpu"], reach: "job", stagesThrough: "mpi" },
} as const satisfies Record<string, TransportInfo>;

export type TransportName = keyof typeof TABLE;
/** What a caller may ask for. */
export type TransportChoice = "auto" | TransportName;
export type StreamTransportName = {
  [N in TransportName]: (typeof TABLE)[N] extends { onStream: true } ? N : never;
}[TransportName];

export const TRANSPORT_INFO: Readonly<Record<TransportName, TransportInfo>> = TABLE;
export const TRANSPORT_NAMES = Object.keys(TABLE) as TransportName[];
export const TRANSPORTS: readonly TransportChoice[] = ["auto", ...TRANSPORT_NAMES];
export const STREAM_TRANSPORTS = TRANSPORT_NAMES.filter(
  (name) => TRANSPORT_INFO[name].onStream,
) as StreamTransportName[];

/** Any name that is not a transport's, such as `auto`, has no entry. */
export const infoOf = (name: string | undefined): TransportInfo | undefined => TRANSPORT_INFO[name as TransportName];

export const carrying = (memory: MemorySpace): TransportName[] =>
  TRANSPORT_NAMES.filter((name) => TRANSPORT_INFO[name].memory.includes(memory));

/** Whether it is a transport, and one that cannot take this memory. */
export const cannotCarry = (name: string | undefined, memory: MemorySpace): boolean =>
  infoOf(name)?.memory.includes(memory) === false;

/** Whether `auto` has several ways for host arrays, so that `bunccl tune` can choose among them. */
export const hostHasChoice = (hasMpi: boolean): boolean =>
  hasMpi || carrying("host").filter((name) => !asksForMpi(name) && !TRANSPORT_INFO[name].needsUcx).length > 1;

/** Whether a communicator that names it starts MPI, if its job can. */
export function asksForMpi(name: string): boolean {
  const info = infoOf(name);
  return (info?.needsMpi ?? infoOf(info?.stagesThrough)?.needsMpi) === true;
}

/** What NCCL's reductions of 16-bit floats accumulate in. */
export const ACCUMULATIONS = ["float32", "native"] as const;
export type Accumulation = (typeof ACCUMULATIONS)[number];

export const ALGORITHMS = ["auto", "direct", "planned"] as const;
