// Which way GPU buffers go between some ranks. Every rank works it out from the same facts, so all choose alike.
import { BuncclError, hasCode, showRanks } from "../core/error";
import type { Steps } from "../core/operation";
import {
  carrying,
  infoOf,
  STREAM_TRANSPORTS,
  TRANSPORT_INFO,
  type TransportChoice,
  type TransportName,
} from "../core/transports";
import { Device, vendor } from "../cuda/internal";
import { isSurvivable, survivable } from "../job/health/failure";
import { installedNccl } from "../nccl/status";
import { factsOf, type GpuFacts, sharers } from "./gpu-facts";
import { testRankPeers } from "./peer-test";
import { moduleOf } from "./registry";
import { chooseHostRoute, MOST_DIRECT, reaches } from "./select";
import type { RankContext } from "./transport";

/** The ranks that choose a route together: all of a communicator's, or the two ends of a transfer. */
export interface RouteRanks {
  readonly hasMpi: boolean;
  /** Each tries `action`, and all get every result, or the same error. */
  allGatherResults<T>(action: () => T): Steps<T[]>;
  /** Starts MPI for these ranks, in a job that starts it on demand. */
  openMpi(): Steps;
}

/** What a transport's `check` goes by. Its ranks have the numbers by which errors name them. */
export interface RouteRequest {
  readonly facts: readonly GpuFacts[];
  readonly isNamed: boolean;
}

export interface GpuRoute {
  readonly name: TransportName;
  readonly facts: readonly GpuFacts[];
  readonly sharesGpus: boolean;
  /** Whether they are several, and all in one process. */
  readonly areThreads: boolean;
}

/** All the ranks run it, and get each other's facts, with the peer access that they claim put to the test. */
export function* gatherFacts(
  context: RankContext,
  ranks: Pick<RouteRanks, "allGatherResults">,
  wanted = context.wanted,
): Steps<GpuFacts[]> {
  const claimed = yield* ranks.allGatherResults(() => factsOf(context.gpu.device, context.control.members));
  const tested = yield* testRankPeers(context.gpu, claimed, (action) => ranks.allGatherResults(action));
  const names = infoOf(wanted)?.onStream ? [wanted as TransportName] : carrying("gpu");
  const probe = (name: TransportName): [string, unknown] => [
    name,
    moduleOf(name).gpu!.probe?.(context, name === wanted),
  ];
  const probes = yield* ranks.allGatherResults(() => Object.fromEntries(names.map(probe)));
  return tested.map((facts, i) => ({ ...facts, probes: probes[i]! }));
}

/** The route between the ranks that the facts came from. All of them get the same, or the same `unavailable`. */
export function chooseGpuRoute(
  context: RankContext,
  facts: readonly GpuFacts[],
  { wanted, hasMpi, isHop = false }: { wanted: TransportChoice; hasMpi: boolean; isHop?: boolean },
): GpuRoute {
  const site = { isLocal: facts.every(({ machine }) => machine === facts[0]!.machine), hasMpi, hasUcx: context.hasUcx };
  const sharesGpus = sharers(facts, ({ machine }) => machine) !== undefined;
  const [info, host] = [infoOf(wanted), chooseHostRoute(wanted, site)?.name];
  // Ranks that share a GPU, and a plan's hop, which must cross the link that the plan names, are best served directly.
  const isDirect = sharesGpus || (isHop && vendor.isProven);
  const onStream = isDirect ? [...new Set([MOST_DIRECT, ...STREAM_TRANSPORTS])] : STREAM_TRANSPORTS;
  const throughHost = carrying("gpu").filter((name) =>
    TRANSPORT_INFO[name].stagesThrough ? host : name === host && !info?.stagesThrough,
  );
  const processes = new Set(facts.map(({ process }) => process)).size;
  const areThreads = processes === 1 && facts.length > 1;
  // A thread that frees memory waits for its whole GPU, where another thread's kernel could be waiting for it. Ranks
  // keep in step to prevent that only if all are threads of one process.
  const mayWaitOnGpu = !info && (areThreads || !sharers(facts, ({ process }) => process));
  const names = info?.onStream ? [wanted as TransportName] : [...(mayWaitOnGpu ? onStream : []), ...throughHost];

  let objection: BuncclError | undefined;
  for (const name of names.filter((each) => reaches(each, site))) {
    try {
      checkRoute(context, name, facts, name === wanted);
      return { name, facts, sharesGpus, areThreads };
    } catch (error) {
      objection ??= error as BuncclError;
    }
  }
  const limit = info?.reach === "machine" ? "works only within one machine" : "needs MPI or UCX to leave a machine";
  if (info) throw objection ?? survivable(new BuncclError("unavailable", `The ${wanted} transport ${limit}.`));
  const message = `Data moves between machines through NCCL, MPI or UCX, and this job has none. ${objection!.message} Or install UCX, or start the job with mpirun.`;
  throw survivable(new BuncclError("unavailable", message, { ranks: objection!.ranks }));
}

/** Throws the same `unavailable` on all the ranks, unless the transport can join them. */
export function checkRoute(
  { control }: RankContext,
  name: TransportName,
  all: readonly GpuFacts[],
  isNamed: boolean,
): void {
  const facts = all.map((each) => ({ ...each, rank: control.watchdog.nameOf(each.rank) }));
  const odd = facts.find((each) => each.vendor !== facts[0]!.vendor);
  try {
    if (odd && TRANSPORT_INFO[name].onStream) {
      const ranks = [facts[0]!.rank, odd.rank];
      const message = `The ${name} transport cannot join NVIDIA's GPUs with AMD's, as ${showRanks(ranks)} have. Use staged.`;
      throw new BuncclError("unavailable", message, { ranks });
    }
    moduleOf(name).gpu!.check({ facts, isNamed });
  } catch (error) {
    throw survivable(error as BuncclError);
  }
}

/**
 * All the ranks run it: for GPU buffers or, with `canUseGpu`, for host arrays that have no other way. If there is no route
 * and the job can start MPI, it does so. Host arrays then need none.
 */
export function* findGpuRoute(
  context: RankContext,
  ranks: RouteRanks,
  wanted = context.wanted,
  canUseGpu?: () => boolean,
): Steps<GpuRoute | undefined> {
  const { job, control } = context;
  try {
    if (canUseGpu) yield* ranks.allGatherResults(() => checkCanStage(context, canUseGpu));
    return chooseGpuRoute(context, yield* gatherFacts(context, ranks, wanted), { wanted, hasMpi: ranks.hasMpi });
  } catch (error) {
    const hasNoRoute = isSurvivable(error) && hasCode(error, "unavailable") && control.members.spansMachines;
    if (!hasNoRoute || ranks.hasMpi || !job.mpiOnDemand || !(canUseGpu || wanted === "auto")) throw error;
  }
  yield* ranks.openMpi();
  return canUseGpu ? undefined : yield* findGpuRoute(context, ranks, wanted);
}

/** MPI is quicker for host arrays, and opens no context on a GPU that the script never asked for. */
function checkCanStage({ job }: RankContext, mayUseGpu: () => boolean): void {
  const lack = !installedNccl() ? `${vendor.collectives} is not installed` : Device.count() === 0 && "there is no GPU";
  if (lack) {
    throw new BuncclError(
      "unavailable",
      `Host arrays move between machines through MPI, UCX or NCCL. This job has no MPI, and ${lack}. Barriers, values, and ` +
        `communicators split by machine need none. ${job.ucx.problem?.message ?? "Start the job with mpirun."}`,
    );
  }
  if (!mayUseGpu()) throw new BuncclError("unavailable", "Host arrays go through MPI.");
}
