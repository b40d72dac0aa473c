import type { Call } from "../../core/call";
import { note } from "../../core/error";
import { complete, type Operation, Procedure, type Steps } from "../../core/operation";
import { DeviceArray } from "../../cuda/array";
import { isOutOfMemory } from "../../cuda/runtime";
import { isSurvivable } from "../../job/health/failure";
import type { Schedule } from "../../plan/schedule/format";
import { gpusOf } from "../../topology/topology";
import type { GpuFacts, Route } from "../../transport/select";
import type { RankBuffers } from "../../transport/transport";
import { lazy } from "../lazy";
import { bindTrial, hasContenders, measurePlans, NO_ROOM, TRIAL_BYTES, type Tuning } from "../select/autotune";
import {
  type Basis,
  Chooser,
  type ExplainOptions,
  type Explanation,
  LARGE_BYTES,
  NO_TOPOLOGY,
} from "../select/chooser";
import { PlanCatalog, type RunnablePlan } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { onRanksGpus, withPaths } from "../select/tuning-key";
import { announceCall } from "./announce";
import type { CommContext } from "./context";
import { nameRoutes } from "./hop-routes";
import { Request } from "./request";
import { ScheduleComm } from "./schedule-comm";

/** How GPU buffers go direct, and the facts that this was chosen from. */
export interface GpuPath {
  readonly route: Route;
  readonly sharesGpus: boolean;
  readonly facts: readonly GpuFacts[];
  /** Stands for what `bunccl tune` has chosen in place of the route. */
  readonly digest: string | undefined;
}

/** What planned calls need of a communicator's collectives. */
export interface DirectPath {
  startDirect(request: Request): Operation;
  openGpuPath(): Steps<GpuPath>;
  /** By rank, once that path is open. */
  readonly gpuFacts: readonly GpuFacts[] | undefined;
  /** Puts a call on GPU buffers after their earlier uses. */
  orderOnGpu(buffers: RankBuffers): void;
}

/** What a subset's members have beyond a plain communicator. */
export interface Help {
  readonly catalog: PlanCatalog;
  /** The members and helpers, if there are helpers. */
  readonly context: CommContext | undefined;
}

const UNTIMED = "Whether GPU buffers are planned is settled by the first large call on them.";

/** The GPU of each of these ranks of the job. */
export function gpusOfRanks({ settings: { planner } }: CommContext, jobRanks: readonly number[]): number[] {
  const gpus = planner && gpusOf(planner.topology);
  return jobRanks.map((rank) => gpus?.[rank] ?? rank);
}

/** The calls of one communicator that run as schedules: which they are, and the ranks that run them. */
export class PlannedCalls {
  /** A call with fewer elements than this goes direct without asking. */
  readonly fewestElements: number;
  /** What the current call waits for, if that is not the communicator's own ranks. */
  busy: ScheduleComm | undefined;
  readonly #context: CommContext;
  readonly #direct: DirectPath;
  readonly #catalog: PlanCatalog;
  readonly #helped: ScheduleComm | undefined;
  #alone: ScheduleComm | undefined;
  readonly #insists: boolean;
  readonly #onHost: Chooser;
  #onGpu: Chooser | undefined;
  readonly #warned = new Set<string>();

  constructor(context: CommContext, direct: DirectPath, help: Help | undefined) {
    const { control, settings, mpi } = context;
    const { jobRanks, size } = control.members;
    const { algorithm, planner } = settings;
    const catalog = help?.catalog ?? new PlanCatalog({ members: gpusOfRanks(context, jobRanks), helpers: [], planner });
    this.#context = context;
    this.#direct = direct;
    this.#catalog = catalog;
    this.#helped = help?.context && new ScheduleComm(help.context, control.watchdog);

    let basis: Basis | undefined;
    if (algorithm === "direct") basis = { direct: 'The algorithm is "direct".' };
    else if (size === 1) basis = { direct: "One rank has nothing to send." };
    else if (catalog.options.picked || algorithm === "planned") basis = "planned";
    else if (!planner) basis = { direct: NO_TOPOLOGY };
    this.#insists = basis === "planned";
    const widest = help?.context ?? context;
    const getsMpi = widest.job.mpiOnDemand !== undefined && widest.control.members.spansMachines;
    if (typeof basis !== "object" && widest.control.members.spansMachines && !widest.mpi && !getsMpi)
      this.#onHost = new Chooser(undefined, { direct: "Between machines, plans for host arrays need MPI." });
    else if (!basis && !mpi && !getsMpi && !this.#helped)
      this.#onHost = new Chooser(undefined, { direct: "Shared memory joins all these ranks equally." });
    else this.#onHost = new Chooser(typeof basis === "object" ? undefined : catalog, basis ?? "predicted");
    this.#onGpu = basis && new Chooser(typeof basis === "object" ? undefined : catalog, basis);

    const fewest = typeof basis === "object" ? Number.POSITIVE_INFINITY : LARGE_BYTES / (8 * size);
    this.fewestElements = basis === "planned" ? 0 : fewest;
  }

  /** Throws if a helper has died or failed. */
  lookAtHelpers(): void {
    this.#helped?.watchdog.inspect(this.#helped, 0);
  }

  /** Returns nothing if the call is to go direct. */
  start(request: Request): Operation | undefined {
    const { call } = request;
    const chooser = request.isOnGpu ? this.#onGpu : this.#onHost;
    if (chooser === undefined) return Chooser.mayPlan(call) ? new Procedure(this.#settleAndRun(request)) : undefined;
    const { plan, warning } = chooser.choose(call);
    if (warning !== undefined) this.#warn(warning);
    return plan && new Procedure(this.#runIfRoom(request, plan));
  }

  /** It leaves the direct path's transport to the caller. */
  explain(collective: string, options: ExplainOptions | undefined, isOnGpu: boolean): Explanation {
    const chooser = isOnGpu ? (this.#onGpu ?? new Chooser(this.#catalog, { direct: UNTIMED })) : this.#onHost;
    const found = chooser.explain(collective, options, this.#catalog.options.members.length);
    const { control, prefersMpi } = this.#helped?.context ?? this.#context;
    const { machines, size } = control.members;
    const onHost = prefersMpi || machines.length === size ? "mpi" : machines.length > 1 ? "shm+mpi" : "shm";
    return { ...found, transport: found.schedule && (isOnGpu ? this.#routesOf(found.schedule) : onHost) };
  }

  traffic(): LinkTraffic[] {
    const { members, helpers } = this.#catalog.options;
    const sent = Float64Array.from(
      [...members, ...helpers],
      (_, peer) => (this.#helped?.sent[peer] ?? 0) + (this.#alone?.sent[peer] ?? 0),
    );
    return linkTraffic(this.#catalog, this.#context.control.members.rank, sent);
  }

  /** For schedules among the members alone. They all run this together. */
  *ownComm(): Steps<ScheduleComm> {
    const context = this.#context;
    this.#alone ??= new ScheduleComm((yield* context.split({ color: 0, key: 0 }))!, context.control.watchdog);
    return this.#alone;
  }

  /** Runs some of `comm`'s steps as the current call. */
  *within<T>(comm: ScheduleComm, call: Call, steps: Steps<T>): Steps<T> {
    [this.busy, comm.call] = [comm, call];
    try {
      return yield* steps;
    } finally {
      this.busy = comm.call = undefined;
    }
  }

  close(): void {
    using stack = new DisposableStack();
    for (const comm of [this.#helped, this.#alone]) stack.defer(() => comm?.close());
  }

  #routesOf(schedule: Schedule): string | undefined {
    if (this.#helped?.gpuFacts) return nameRoutes(this.#helped.context, this.#helped.gpuFacts, schedule);
    const facts = this.#alone?.gpuFacts ?? this.#direct.gpuFacts;
    return facts && nameRoutes(this.#context, facts, schedule);
  }

  *#run({ call, buffers, isOnGpu }: Request, plan: RunnablePlan): Steps {
    yield* complete(this.#context.control.matchCall());
    const isHelped = plan.schedule.gpus.length > call.size;
    const comm = isHelped ? this.#helped! : yield* this.ownComm();
    if (isOnGpu) this.#direct.orderOnGpu(buffers);
    if (isHelped) yield* this.within(comm, call, announceCall(comm, call, plan));
    yield* this.within(comm, call, comm.runPlanned(plan.schedule, call, buffers));
  }

  *#runIfRoom(request: Request, plan: RunnablePlan): Steps {
    try {
      yield* this.#run(request, plan);
    } catch (error) {
      if (this.#insists || !(isSurvivable(error) && isOutOfMemory(error))) throw error;
      this.#warn(NO_ROOM);
      this.#onGpu = new Chooser(this.#catalog, { direct: NO_ROOM });
      yield* complete(this.#direct.startDirect(request));
    }
  }

  *#settleAndRun(request: Request): Steps {
    const basis = yield* this.#basisOnGpu();
    this.#onGpu = new Chooser(this.#catalog, basis);
    yield* complete(this.start(request) ?? this.#direct.startDirect(request));
  }

  /** Ranks that share a GPU have no links to measure. Between real GPUs, only a measurement counts. */
  *#basisOnGpu(): Steps<Basis> {
    const { control, settings, anyMpi } = this.#context;
    const { route, sharesGpus, facts, digest } = yield* this.#direct.openGpuPath();
    if (facts.some(({ compiles }) => !compiles)) return { direct: "Plans need an NVRTC that knows every rank's GPU." };
    if (sharesGpus) return "predicted";
    if (!hasContenders(this.#catalog)) return {};

    const { TuningFile } = lazy.tuningFile;
    const tuningKey = withPaths(onRanksGpus(control.members, facts, anyMpi !== undefined), [
      digest ?? route,
      settings.transport,
    ]);
    const file = control.members.rank === 0 ? TuningFile.ofPaths(this.#catalog, tuningKey) : undefined;
    const [stored] = yield* control.allGatherResults(() => file?.load());
    if (stored) return stored;
    try {
      const measured = yield* this.#measure();
      return (yield* control.allGatherResults(() => file?.store(measured)))[0]!;
    } catch (error) {
      if (!(isSurvivable(error) && isOutOfMemory(error))) throw error;
      this.#warn(NO_ROOM);
      return { direct: NO_ROOM };
    }
  }

  *#measure(): Steps<Tuning> {
    const { control, gpu } = this.#context;
    using owned = new DisposableStack();
    let memory!: DeviceArray;
    yield* control.allGatherResults(() => {
      memory = owned.use(DeviceArray.scratch(gpu.device, TRIAL_BYTES));
    });
    const trial = new Request(control.members.size);
    const run = (plan: RunnablePlan | undefined): Steps =>
      plan ? this.#run(trial, plan) : complete(this.#direct.startDirect(trial));
    return yield* measurePlans(this.#catalog, function* (call, plan, calls): Steps<number> {
      trial.call.set(call.collective, call.type, call.count).flags = call.flags;
      const { stream } = bindTrial(trial.buffers, call, control.members.rank, memory);
      const start = Bun.nanoseconds();
      for (let i = 0; i < calls; i++) yield* run(plan);
      yield* stream.passed();
      const microseconds = (Bun.nanoseconds() - start) / 1e3 / calls;
      return Math.max(...(yield* control.allGatherResults(() => microseconds)));
    });
  }

  #warn(text: string): void {
    if (!this.#warned.has(text) && this.#context.control.members.rank === 0) note(text);
    this.#warned.add(text);
  }
}
