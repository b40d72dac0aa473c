// A communicator's side of its selectors: how its ranks open transports, and run plans.

import type { Call } from "../../core/call";
import { BuncclError, orError } from "../../core/error";
import { complete, type Operation, Procedure, type Steps } from "../../core/operation";
import { hostHasChoice, TRANSPORT_INFO, type TransportChoice, type TransportName } from "../../core/transports";
import { type Device, isOutOfMemory, vendor } from "../../cuda/internal";
import { isSurvivable, survivable } from "../../job/health/failure";
import type { Schedule } from "../../plan/schedule/format";
import type { GpuScans } from "../../transport/fold/gpu";
import type { KernelStatus } from "../../transport/ipc/status";
import { matched } from "../../transport/matched";
import { moduleOf } from "../../transport/registry";
import { chooseHostRoute, MOST_DIRECT, reaches } from "../../transport/select";
import type { GpuRoute } from "../../transport/select-gpu";
import type { RankBuffers, Transport } from "../../transport/transport";
import type { TuningKey } from "../select/cache";
import type { RunnablePlan } from "../select/plan-catalog";
import { NO_TOPOLOGY, type Policy } from "../select/policy";
import type { DefaultTransport, Ranks } from "../select/ranks";
import { Selector } from "../select/selector";
import type { Timings } from "../select/timings";
import { loadTimings, mayAutotune, onRanksGpus, unprovenKey, withPaths } from "../select/tuning-key";
import type { Collectives } from "./collectives";
import type { CommContext } from "./context";

const routes = (): typeof import("../../transport/select-gpu") => require("../../transport/select-gpu");

interface Stored {
  readonly timings: Timings | undefined;
  readonly mayTry: boolean;
}

abstract class CommRanks implements Ranks<RankBuffers> {
  readonly size: number;
  readonly wanted: TransportChoice;
  readonly isLeader: boolean;
  protected readonly context: CommContext;
  protected readonly collectives: Collectives;
  #scans: GpuScans | undefined;

  constructor(context: CommContext, collectives: Collectives) {
    this.size = context.control.members.size;
    this.wanted = context.wanted;
    this.isLeader = context.control.members.rank === 0;
    this.context = context;
    this.collectives = collectives;
  }

  abstract openDefault(): Steps<DefaultTransport<RankBuffers>>;
  abstract open(name: TransportName): Steps<Transport>;
  abstract transportsOf(schedule: Schedule): string | undefined;

  get devices(): ReadonlyMap<number, Device> {
    return new Map([[this.context.control.members.rank, this.context.gpu.device]]);
  }

  allGatherResults<T>(action: () => T): Steps<T[]> {
    return this.context.allGatherResults(action);
  }

  readonly isSurvivable = isSurvivable;
  readonly excusesPlans = (error: unknown): boolean => isSurvivable(error) && isOutOfMemory(error);

  get timeout(): number {
    return this.context.control.watchdog.timeout;
  }

  openTrial(status: KernelStatus): Steps<Transport> {
    return moduleOf(MOST_DIRECT).gpu!.openTrial!(this.context, this.context.gpuRoute!, status);
  }

  startTrial(transport: Transport, call: Call, [buffers]: readonly RankBuffers[]): Operation {
    this.context.gpu.watch(buffers!.stream);
    return transport.start(call, buffers!);
  }

  planned(plan: RunnablePlan): Transport {
    const start = (call: Call, buffers: RankBuffers): Procedure<void> =>
      new Procedure(this.collectives.planned.run(plan, call, buffers));
    return { name: "planned", start, close() {} };
  }

  planKey(direct: string): TuningKey {
    const { control, gpuRoute, hasMpi, accumulate } = this.context;
    return withPaths(onRanksGpus(control.members, gpuRoute!.facts, hasMpi, accumulate), [direct, this.wanted]);
  }

  *repeat(transport: Transport, call: Call, [buffers]: readonly RankBuffers[], calls: number): Steps {
    this.collectives.orderOnGpu(buffers!);
    for (let i = 0; i < calls; i++) yield* complete(transport.start(call, buffers!));
    yield* buffers!.stream.passed();
  }

  /** For a transport that works on GPU memory. */
  protected withScans(transport: Transport): Transport {
    const { GpuScans } = require("../../transport/fold/gpu") as typeof import("../../transport/fold/gpu");
    this.#scans ??= this.context.own(new GpuScans(this.devices));
    return this.#scans.around(transport);
  }

  /** Settles the way of GPU buffers. If that starts MPI for host arrays instead, there is none. */
  protected *findRoute(canUseGpu?: () => boolean): Steps<GpuRoute | undefined> {
    const { context } = this;
    context.gpuRoute ??= yield* routes().findGpuRoute(context, context, this.wanted, canUseGpu);
    return context.gpuRoute;
  }
}

class HostRanks extends CommRanks {
  *openDefault(): Steps<DefaultTransport<RankBuffers>> {
    const { context } = this;
    const { control } = context;
    const route = context.hostRoute ? undefined : yield* this.findRoute(() => context.canUseGpu);
    const only = (name: string): string | undefined =>
      hostHasChoice(context.hasMpi) ? undefined : `Without MPI, ${name} is the only transport for these host arrays.`;
    if (route) {
      const { StagedTransport } =
        require("../../transport/staged/collectives") as typeof import("../../transport/staged/collectives");
      const inner = this.withScans(yield* context.openOnGpu(route.name));
      const staged = context.own(
        new StagedTransport(context.gpu.device, control.members.rank, "gpu", inner, route.name),
      );
      return { name: route.name, transport: matched(control, staged), reason: only(route.name) };
    }
    const { hostRoute, hostTransport, hostTimings } = context;
    // A tuning file calls the default across machines by the transport within each.
    const { name } = chooseHostRoute(this.wanted, { ...context.site, isLocal: true })!;
    return { name, transport: matched(control, hostTransport!), reason: only(hostRoute!.name), timings: hostTimings };
  }

  *open(name: TransportName): Steps<Transport> {
    const { context } = this;
    const { host } = moduleOf(name);
    if (TRANSPORT_INFO[name].needsUcx) yield* context.openUcx();
    if (host && reaches(name, context.site)) return matched(context.control, context.own(host.open(context, true)));
    throw survivable(new BuncclError("unavailable", "It cannot join these ranks."));
  }

  transportsOf(): string {
    const { control, job, hasMpi, hasUcx } = this.collectives.planned.widest;
    const { machines, size } = control.members;
    const nameFor = (isLocal: boolean): string | undefined =>
      chooseHostRoute(this.wanted, { isLocal, hasMpi: hasMpi || !!job.mpiOnDemand, hasUcx })?.name;
    const names = [machines.length < size && nameFor(true), machines.length > 1 && nameFor(false)];
    return [...new Set(names.filter(Boolean))].join("+");
  }
}

class GpuRanks extends CommRanks {
  /** Ranks that share a GPU have no links to measure. Between real GPUs, only a measurement counts. */
  *openDefault(): Steps<DefaultTransport<RankBuffers>> {
    const { context } = this;
    const { name, facts, sharesGpus } = (yield* this.findRoute())!;
    const transport = yield* this.#openMatched(name);
    const key = onRanksGpus(context.control.members, facts, context.hasMpi, context.accumulate);
    const isTunable = this.wanted === "auto" && this.size > 1;
    const hasRival = isTunable && name !== MOST_DIRECT && !sharesGpus && context.site.isLocal;
    const couldTry = hasRival && !orError(() => routes().checkRoute(context, MOST_DIRECT, facts, false));
    // The first rank's variables and files count for all.
    const load = (): Stored => {
      const mayTry = couldTry && mayAutotune();
      return { mayTry, timings: loadTimings(key, mayTry) };
    };
    const [stored] = isTunable ? yield* context.allGatherResults(() => (this.isLeader ? load() : undefined)) : [];
    const { timings, mayTry } = stored ?? {};
    const noKernels =
      facts.some(({ compiles }) => !compiles) && `Plans need ${vendor.aCompiler} that knows every rank's GPU.`;
    const policy = noKernels ? { direct: noKernels } : sharesGpus ? "predicted" : undefined;
    const unproven = isTunable ? unprovenKey(name, key) : undefined;
    return { name, transport, sharesGpus, timings, untimed: mayTry && !timings ? key : undefined, unproven, policy };
  }

  /** A link may have broken since it was timed, and a GPU may be hidden. */
  *open(name: TransportName): Steps<Transport> {
    const { context } = this;
    const needsHost = TRANSPORT_INFO[name].stagesThrough !== undefined;
    if (!moduleOf(name).gpu || !reaches(name, context.site) || (needsHost && !context.hostRoute))
      throw survivable(new BuncclError("unavailable", "It cannot join these GPUs now. See `bunccl doctor`."));
    routes().checkRoute(context, name, context.gpuRoute!.facts, false);
    return yield* this.#openMatched(name);
  }

  *#openMatched(name: TransportName): Steps<Transport> {
    const { context } = this;
    const { onStream, stagesThrough } = TRANSPORT_INFO[name];
    const isThread = context.gpuRoute!.areThreads && onStream;
    const transport = matched(context.control, yield* context.openOnGpu(name), isThread ? context.gpu : undefined);
    return stagesThrough ? transport : this.withScans(transport);
  }

  transportsOf(schedule: Schedule): string | undefined {
    return this.collectives.planned.gpuTransportsOf(schedule);
  }
}

export function openSelector(context: CommContext, collectives: Collectives, isOnGpu: boolean): Selector<RankBuffers> {
  const ranks = new (isOnGpu ? GpuRanks : HostRanks)(context, collectives);
  const policy = policyOf(context, collectives, isOnGpu);
  return new Selector(ranks, policy, typeof policy === "object" ? undefined : collectives.planned.catalog);
}

/** There is none where plans must be timed. */
function policyOf(context: CommContext, collectives: Collectives, isOnGpu: boolean): Policy | undefined {
  const { algorithm, planner } = context.settings;
  const insists = algorithm === "planned" || collectives.help?.catalog.options.picked !== undefined;
  if (algorithm === "direct") return { direct: 'The algorithm is "direct".' };
  if (context.control.members.size === 1) return { direct: "One rank has nothing to send." };
  if (!insists && !planner) return { direct: NO_TOPOLOGY };
  const { widest } = collectives.planned;
  if (!isOnGpu && !widest.hostRoute && !widest.job.mpiOnDemand)
    return { direct: "Between machines, plans for host arrays need MPI or UCX." };
  if (insists || isOnGpu) return insists ? "planned" : undefined;
  const isEven = widest === context && context.hostRoute && TRANSPORT_INFO[context.hostRoute.name].reach === "machine";
  return isEven ? { direct: "Shared memory joins all these ranks equally." } : "predicted";
}
