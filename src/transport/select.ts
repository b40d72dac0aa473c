// Which way GPU buffers go between some ranks. Every rank works it out from the same facts, so all choose alike.

import { hostname } from "node:os";
import { libnccl } from "../../ffi/nccl";
import { BuncclError, showRanks } from "../core/error";
import type { TransportName } from "../core/transports";
import { LIMITS } from "../cuda/builtin";
import { canAccess, Device, uuidOf } from "../cuda/device";
import { checkArchitecture, compilesFor } from "../cuda/nvrtc";
import { pidNamespace } from "../host/process";
import { isCudaAware } from "../mpi/runtime";
import { ncclUsesBrokenLinks, objectionToLateness } from "../nccl/environment";
import { isSharingOff, objectionToAge, objectionToSharing } from "../nccl/limits";
import { ncclVersion } from "../nccl/status";

export type Route = "nccl" | "ipc" | "mpi" | "staged";

/** What one rank knows of its GPU and libraries. It is short enough for a control message. */
export interface GpuFacts {
  readonly rank: number;
  /** Stands for the GPU's UUID, which unlike its number is the same in every process. */
  readonly gpu: number;
  /** The GPUs that it can see, and those of them that it cannot reach. */
  readonly visible: readonly number[];
  readonly unreachable: readonly number[];
  /** NCCL takes ranks with different `NCCL_HOSTID`s, or else host names, to be on different machines. */
  readonly ncclHost: number;
  /** CUDA often refuses a handle that comes from another. */
  readonly pidNamespace: number;
  readonly nccl: { readonly code: number; readonly text: string } | null;
  /** Whether its NCCL would use a link that has failed its test. */
  readonly ncclIsUnsafe: boolean;
  readonly sharingIsOff: boolean;
  readonly compiles: boolean;
  readonly mpiTakesGpu: boolean;
}

/** How many of a process's GPUs are described. */
const MAX_LISTED = 32;

export function factsOf(device: Device, rank: number, wanted: TransportName, hasMpi: boolean): GpuFacts {
  const ordinals = [...Array(Math.min(MAX_LISTED, Device.count())).keys()];
  const idOf = (ordinal: number): number => Bun.hash.crc32(uuidOf(ordinal));
  // These throw for a transport that was asked for by name, and say what is missing.
  if (wanted === "nccl") libnccl.load();
  if (wanted === "ipc") checkArchitecture(device.architecture);
  return {
    rank,
    gpu: idOf(device.ordinal),
    unreachable: ordinals.filter((ordinal) => !canAccess(device.ordinal, ordinal)).map(idOf),
    visible: ordinals.map(idOf),
    ncclHost: Bun.hash.crc32(process.env.NCCL_HOSTID ?? hostname()),
    pidNamespace: pidNamespace(),
    nccl: wanted !== "ipc" && libnccl.isInstalled() ? ncclVersion() : null,
    ncclIsUnsafe: ncclUsesBrokenLinks(),
    sharingIsOff: isSharingOff(),
    compiles: compilesFor(device.architecture),
    mpiTakesGpu: hasMpi && isCudaAware(),
  };
}

export interface RouteRequest {
  readonly wanted: TransportName;
  /** A number for each rank's machine. */
  machineOf(rank: number): number;
  /** Whether host memory can get between these ranks without NCCL. */
  readonly hasHostPath: boolean;
  /** For a plan's own hop, which must cross the link that the plan names. */
  readonly prefersIpc?: boolean;
}

/** The first group of ranks that are on one GPU, as `hostOf` tells machines apart. */
export function sharers(all: readonly GpuFacts[], hostOf: (facts: GpuFacts) => unknown): number[] | undefined {
  const groups = Map.groupBy(all, (facts) => `${hostOf(facts)} ${facts.gpu}`).values();
  return groups.find(({ length }) => length > 1)?.map(({ rank }) => rank);
}

/** Throws `unavailable` if there is no way. */
export function chooseRoute(
  all: readonly GpuFacts[],
  { wanted, machineOf, hasHostPath, prefersIpc }: RouteRequest,
): Route {
  const throughHost = all.every(({ mpiTakesGpu }) => mpiTakesGpu) && wanted !== "staged" ? "mpi" : "staged";
  const notNccl = objectionToNccl(all, machineOf);
  const notIpc = objectionToIpc(all, machineOf, wanted === "ipc");
  if (wanted === "nccl" && notNccl) throw notNccl;
  if (wanted === "ipc" && notIpc) throw notIpc;
  if (wanted === "nccl" || wanted === "ipc") return wanted;
  if (wanted !== "auto" && !hasHostPath)
    throw new BuncclError("unavailable", `The ${wanted} transport needs mpirun to leave a machine.`);
  if (wanted !== "auto") return throughHost;

  if (!notIpc && (prefersIpc || notNccl || sharers(all, ({ rank }) => machineOf(rank)))) return "ipc";
  if (!notNccl) return "nccl";
  if (hasHostPath) return throughHost;
  throw new BuncclError(
    "unavailable",
    `Data moves between machines through NCCL or MPI, and this job has neither. ${notNccl.message} Or start the job with mpirun.`,
    { ranks: notNccl.ranks },
  );
}

function objectionToNccl(all: readonly GpuFacts[], machineOf: (rank: number) => number): BuncclError | undefined {
  const lacking = all.filter(({ nccl }) => !nccl).map(({ rank }) => rank);
  if (lacking.length > 0) {
    return new BuncclError(
      "unavailable",
      `NCCL is not installed for ${showRanks(lacking)}: install it, or set NCCL_HOME.`,
      { ranks: lacking },
    );
  }
  const unsafe = all.filter(({ ncclIsUnsafe }) => ncclIsUnsafe).map(({ rank }) => rank);
  if (unsafe.length > 0) return objectionToLateness(unsafe);
  const first = all[0]!;
  const odd = all.find(({ nccl }) => nccl!.code !== first.nccl!.code);
  if (odd) {
    const versions = `Rank ${first.rank} has NCCL ${first.nccl!.text}, but rank ${odd.rank} has ${odd.nccl!.text}.`;
    return new BuncclError("unavailable", `${versions} Give all the same, with NCCL_HOME or BUNCCL_LIBNCCL.`, {
      ranks: [first.rank, odd.rank],
    });
  }
  const sharing = sharers(all, ({ rank, ncclHost }) => `${machineOf(rank)} ${ncclHost}`);
  const isOff = all.some(({ sharingIsOff }) => sharingIsOff);
  return objectionToAge(first.nccl!) ?? (sharing && objectionToSharing(first.nccl!, sharing, isOff));
}

/** A GPU that is hidden from a rank, or a rank in another container, may still be reachable, which is worth a try only if ipc was asked for. */
function objectionToIpc(
  all: readonly GpuFacts[],
  machineOf: (rank: number) => number,
  insists: boolean,
): BuncclError | undefined {
  const refuse = (reason: string, ranks: number[] = []): BuncclError =>
    new BuncclError("unavailable", `The ipc transport ${reason}.`, { ranks });
  if (all.some(({ rank }) => machineOf(rank) !== machineOf(all[0]!.rank)))
    return refuse("works only within one machine");
  if (!insists && all.some(({ pidNamespace }) => pidNamespace !== all[0]!.pidNamespace))
    return refuse("is not sure to work between PID namespaces");
  if (all.length > LIMITS.MAX_RANKS) return refuse(`takes up to ${LIMITS.MAX_RANKS} ranks, not ${all.length}`);
  for (const { rank, gpu, compiles, unreachable, visible } of all) {
    if (!compiles) return refuse(`needs an NVRTC that knows rank ${rank}'s GPU`, [rank]);
    const cut = all.find(
      (peer) => peer.gpu !== gpu && (unreachable.includes(peer.gpu) || !(insists || visible.includes(peer.gpu))),
    );
    if (cut)
      return refuse(
        `needs peer access, which rank ${rank}'s GPU lacks to rank ${cut.rank}'s. See \`nvidia-smi topo -p2p r\``,
        [rank, cut.rank],
      );
  }
  return undefined;
}
