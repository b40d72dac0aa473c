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
import { bindTrial, hasContenders, measure, NO_ROOM, TRIAL_BYTES, type Tuning } from "../select/autotune";
import {
  type Basis,
  Chooser,
  type ExplainOptions,
  type Explanation,
  LARGE_BYTES,
  NO_TOPOLOGY,
} from "../select/chooser";
import { type Candidate, Menu } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { onRanksGpus, withPaths } from "../select/tuning-key";
import { giveOrder } from "./announce";
import type { Connection } from "./context";
import { nameRoutes } from "./hop-routes";
import { Request } from "./request";
import { Team } from "./schedule-comm";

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
  readonly menu: Menu;
  /** The members and helpers, if there are helpers. */
  readonly connection: Connection | undefined;
}

const UNTIMED = "Whether GPU buffers are planned is settled by the first large call on them.";

/** The GPU of each of these ranks of the job. */
export function gpusOfRanks({ settings: { planner } }: Connection, jobRanks: readonly number[]): number[] {
  const gpus = planner && gpusOf(planner.topology);
  return jobRanks.map((rank) => gpus?.[rank] ?? rank);
}

/** The calls of one communicator that run as schedules: which they are, and the teams that run them. */
export class PlannedCalls {
  /** A call with fewer elements than this goes direct without asking. */
  readonly fewestElements: number;
  /** The team that the current call waits for, if it is not the communicator's own ranks that it waits for. */
  busy: Team | undefined;
  readonly #connection: Connection;
  readonly #direct: DirectPath;
  readonly #menu: Menu;
  readonly #helped: Team | undefined;
  #alone: Team | undefined;
  readonly #insists: boolean;
  readonly #onHost: Chooser;
  #onGpu: Chooser | undefined;
  readonly #warned = new Set<string>();

  constructor(connection: Connection, direct: DirectPath, help: Help | undefined) {
    const { control, settings, mpi } = connection;
    const { jobRanks, size } = control.members;
    const { algorithm, planner } = settings;
    const menu = help?.menu ?? new Menu({ members: gpusOfRanks(connection, jobRanks), helpers: [], planner });
    this.#connection = connection;
    this.#direct = direct;
    this.#menu = menu;
    this.#helped = help?.connection && new Team(help.connection, control.watch);

    let basis: Basis | undefined;
    if (algorithm === "direct") basis = { direct: 'The algorithm is "direct".' };
    else if (size === 1) basis = { direct: "One rank has nothing to send." };
    else if (menu.options.picked || algorithm === "planned") basis = "planned";
    else if (!planner) basis = { direct: NO_TOPOLOGY };
    this.#insists = basis === "planned";
    const crew = help?.connection ?? connection;
    const getsMpi = crew.job.mpiOnDemand !== undefined && crew.control.members.spansMachines;
    if (typeof basis !== "object" && crew.control.members.spansMachines && !crew.mpi && !getsMpi)
      this.#onHost = new Chooser(undefined, { direct: "Between machines, plans for host arrays need MPI." });
    else if (!basis && !mpi && !getsMpi && !this.#helped)
      this.#onHost = new Chooser(undefined, { direct: "Shared memory joins all these ranks equally." });
    else this.#onHost = new Chooser(typeof basis === "object" ? undefined : menu, basis ?? "predicted");
    this.#onGpu = basis && new Chooser(typeof basis === "object" ? undefined : menu, basis);

    const fewest = typeof basis === "object" ? Number.POSITIVE_INFINITY : LARGE_BYTES / (8 * size);
    this.fewestElements = basis === "planned" ? 0 : fewest;
  }

  /** Throws if a helper has died or failed. */
  lookAtHelpers(): void {
    this.#helped?.watch.inspect(this.#helped, 0);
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
    const chooser = isOnGpu ? (this.#onGpu ?? new Chooser(this.#menu, { direct: UNTIMED })) : this.#onHost;
    const found = chooser.explain(collective, options, this.#menu.options.members.length);
    const { control, prefersMpi } = this.#helped?.connection ?? this.#connection;
    const { machines, size } = control.members;
    const onHost = prefersMpi || machines.length === size ? "mpi" : machines.length > 1 ? "shm+mpi" : "shm";
    return { ...found, transport: found.schedule && (isOnGpu ? this.#routesOf(found.schedule) : onHost) };
  }

  traffic(): LinkTraffic[] {
    const { members, helpers } = this.#menu.options;
    const sent = Float64Array.from(
      [...members, ...helpers],
      (_, peer) => (this.#helped?.sent[peer] ?? 0) + (this.#alone?.sent[peer] ?? 0),
    );
    return linkTraffic(this.#menu, this.#connection.control.members.rank, sent);
  }

  /** The team of the members alone. They all run this together. */
  *ownTeam(): Steps<Team> {
    const connection = this.#connection;
    this.#alone ??= new Team((yield* connection.split({ color: 0, key: 0 }))!, connection.control.watch);
    return this.#alone;
  }

  /** Runs some of a team's steps as the current call. */
  *within<T>(team: Team, call: Call, steps: Steps<T>): Steps<T> {
    [this.busy, team.call] = [team, call];
    try {
      return yield* steps;
    } finally {
      this.busy = team.call = undefined;
    }
  }

  close(): void {
    using stack = new DisposableStack();
    for (const team of [this.#helped, this.#alone]) stack.defer(() => team?.close());
  }

  #routesOf(schedule: Schedule): string | undefined {
    if (this.#helped?.gpuFacts) return nameRoutes(this.#helped.connection, this.#helped.gpuFacts, schedule);
    const facts = this.#alone?.gpuFacts ?? this.#direct.gpuFacts;
    return facts && nameRoutes(this.#connection, facts, schedule);
  }

  *#run({ call, buffers, isOnGpu }: Request, plan: Candidate): Steps {
    yield* complete(this.#connection.control.agree());
    const isHelped = plan.schedule.gpus.length > call.size;
    const team = isHelped ? this.#helped! : yield* this.ownTeam();
    if (isOnGpu) this.#direct.orderOnGpu(buffers);
    if (isHelped) yield* this.within(team, call, giveOrder(team, call, plan));
    yield* this.within(team, call, team.runPlanned(plan.schedule, call, buffers));
  }

  *#runIfRoom(request: Request, plan: Candidate): Steps {
    try {
      yield* this.#run(request, plan);
    } catch (error) {
      if (this.#insists || !(isSurvivable(error) && isOutOfMemory(error))) throw error;
      this.#warn(NO_ROOM);
      this.#onGpu = new Chooser(this.#menu, { direct: NO_ROOM });
      yield* complete(this.#direct.startDirect(request));
    }
  }

  *#settleAndRun(request: Request): Steps {
    const basis = yield* this.#basisOnGpu();
    this.#onGpu = new Chooser(this.#menu, basis);
    yield* complete(this.start(request) ?? this.#direct.startDirect(request));
  }

  /** Ranks that share a GPU have no links to measure. Between real GPUs, only a measurement counts. */
  *#basisOnGpu(): Steps<Basis> {
    const { control, settings, anyMpi } = this.#connection;
    const { route, sharesGpus, facts, digest } = yield* this.#direct.openGpuPath();
    if (facts.some(({ compiles }) => !compiles)) return { direct: "Plans need an NVRTC that knows every rank's GPU." };
    if (sharesGpus) return "predicted";
    if (!hasContenders(this.#menu)) return {};

    const { TuningFile } = lazy.tuningFile;
    const circumstances = withPaths(onRanksGpus(control.members, facts, anyMpi !== undefined), [
      digest ?? route,
      settings.transport,
    ]);
    const file = control.members.rank === 0 ? TuningFile.ofPaths(this.#menu, circumstances) : undefined;
    const [stored] = yield* control.together(() => file?.load());
    if (stored) return stored;
    try {
      const measured = yield* this.#measure();
      return (yield* control.together(() => file?.store(measured)))[0]!;
    } catch (error) {
      if (!(isSurvivable(error) && isOutOfMemory(error))) throw error;
      this.#warn(NO_ROOM);
      return { direct: NO_ROOM };
    }
  }

  *#measure(): Steps<Tuning> {
    const { control, gpu } = this.#connection;
    using owned = new DisposableStack();
    let memory!: DeviceArray;
    yield* control.together(() => {
      memory = owned.use(DeviceArray.scratch(gpu.device, TRIAL_BYTES));
    });
    const trial = new Request(control.members.size);
    const run = (plan: Candidate | undefined): Steps =>
      plan ? this.#run(trial, plan) : complete(this.#direct.startDirect(trial));
    return yield* measure(this.#menu, function* (call, plan, calls): Steps<number> {
      trial.call.set(call.collective, call.type, call.count).marks = call.marks;
      const { stream } = bindTrial(trial.buffers, call, control.members.rank, memory);
      const start = Bun.nanoseconds();
      for (let i = 0; i < calls; i++) yield* run(plan);
      yield* stream.passed();
      const microseconds = (Bun.nanoseconds() - start) / 1e3 / calls;
      return Math.max(...(yield* control.together(() => microseconds)));
    });
  }

  #warn(text: string): void {
    if (!this.#warned.has(text) && this.#connection.control.members.rank === 0) note(text);
    this.#warned.add(text);
  }
}
