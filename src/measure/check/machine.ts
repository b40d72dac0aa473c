// What the GPUs and libraries here allow. Nothing here makes a context on a GPU, which would stay while the paths run.
import { BuncclError, orError } from "../../core/error";
import { canAccess, checkCanCompile, checkOrdinal, Device } from "../../cuda/internal";
import { findMpirun } from "../../job/launch/mpirun";
import { objectionToAge, objectionToSharing } from "../../nccl/limits";
import { libnccl, ncclVersion } from "../../nccl/status";

/** Each `no…` says why something cannot work here, and is undefined if it can. */
export interface Machine {
  /** Their ordinals, each once. */
  readonly gpus: readonly number[];
  /** The GPU of each rank. A single GPU has two. */
  readonly ranks: readonly number[];
  /** Two members, and then the helpers that have peer access to both. Undefined if there are no such helpers. */
  readonly helped: readonly number[] | undefined;
  readonly noNccl: string | undefined;
  /** For NCCL's ranks on one GPU. */
  readonly noSharing: string | undefined;
  readonly noKernels: string | undefined;
  readonly noIpc: string | undefined;
  readonly noMpi: string | undefined;
}

const MAX_HELPERS = 6;

export function examineMachine(devices: readonly number[] | undefined): Machine {
  const noGpu = whyNot(() => checkOrdinal(0));
  if (noGpu) throw new BuncclError("unavailable", `There is no GPU to check. ${noGpu}`);
  const gpus = [...new Set(devices ?? Array(Device.count()).keys())];
  for (const gpu of gpus) checkOrdinal(gpu);

  const connects = (a: number, b: number): boolean => canAccess(a, b) && canAccess(b, a);
  const pairs = gpus.flatMap((a, i) => gpus.slice(i + 1).map((b) => [a, b] as const));
  const cut = pairs.find((pair) => !connects(...pair));
  const helpedSets = pairs
    .filter((pair) => connects(...pair))
    .map(([a, b]) => [a, b, ...gpus.filter((c) => c !== a && c !== b && connects(a, c) && connects(b, c))]);
  const noKernels = whyNot(() => gpus.forEach(checkCanCompile));
  const lacksNccl = whyNot(() => libnccl.load()) ?? objectionToAge(ncclVersion())?.message;
  const noSharing = lacksNccl ?? objectionToSharing(ncclVersion(), [0, 1])?.message;
  return {
    gpus,
    ranks: gpus.length > 1 ? gpus : [gpus[0]!, gpus[0]!],
    helped: helpedSets.find(({ length }) => length > 2)?.slice(0, 2 + MAX_HELPERS),
    noNccl: gpus.length > 1 ? lacksNccl : noSharing,
    noSharing,
    noKernels,
    noIpc: noKernels ?? (cut && `GPUs ${cut.join(" and ")} have no peer access to each other.`),
    noMpi: findMpirun() ? undefined : "There is no mpirun. Put it on PATH, or set MPI_HOME.",
  };
}

/** A missing library's error goes on to list where it was sought, which doctor's log has too. */
function whyNot(action: () => unknown): string | undefined {
  return orError(() => void action())?.message.split(/\sTried:/)[0];
}
