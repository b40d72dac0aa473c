import type { TransportName } from "../core/transports";
import { canAccess, Device, uuidOf } from "../cuda/internal";
import { pidNamespace } from "../host/process";
import type { Members } from "../job/control/members";
import type { GpuRoute } from "./select-gpu";
import type { RankContext } from "./transport";

/** What one rank knows of its GPU. It is short enough for a control message. */
export interface GpuFacts {
  readonly rank: number;
  /** Its machine's first member. */
  readonly machine: number;
  /** The same for the threads of one process, and for no other ranks. */
  readonly process: string;
  readonly vendor: Device["vendor"];
  /** Stands for the GPU's UUID, which unlike its number is the same in every process. */
  readonly gpu: number;
  /** The GPUs that it can see, and those of them that it cannot reach. */
  readonly visible: readonly number[];
  readonly unreachable: readonly number[];
  /** Whether our kernels can be compiled for it. */
  readonly compiles: boolean;
  /** What each transport's `probe` gave there. */
  readonly probes: { readonly [N in TransportName]?: unknown };
}

/** How many of a process's GPUs are described. */
const MAX_LISTED = 32;

export function factsOf(device: Device, { rank, locals }: Members): GpuFacts {
  const ordinals = [...Array(Math.min(MAX_LISTED, Device.count())).keys()];
  const idOf = (ordinal: number): number => Bun.hash.crc32(uuidOf(ordinal));
  return {
    rank,
    machine: locals[0]!,
    process: `${locals[0]} ${pidNamespace()} ${process.pid}`,
    vendor: device.vendor,
    gpu: idOf(device.ordinal),
    unreachable: ordinals.filter((ordinal) => !canAccess(device.ordinal, ordinal)).map(idOf),
    visible: ordinals.map(idOf),
    compiles: device.canCompile,
    probes: {},
  };
}

/** The first group of ranks that are on one GPU, as `hostOf` tells machines apart. */
export function sharers(all: readonly GpuFacts[], hostOf: (facts: GpuFacts) => unknown): number[] | undefined {
  const groups = Map.groupBy(all, (facts) => `${hostOf(facts)} ${facts.gpu}`).values();
  return groups.find(({ length }) => length > 1)?.map(({ rank }) => rank);
}

/**
 * Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free. Threads
 * that share a GPU leave room for the job's other ranks too, which may be in the middle of another communicator's call.
 */
export function roomFor({ gpu, job }: RankContext, { sharesGpus, areThreads }: GpuRoute): number {
  return Math.max(
    1,
    Math.floor(gpu.device.multiprocessors / (sharesGpus && areThreads ? job.members.locals.length : 1)),
  );
}
