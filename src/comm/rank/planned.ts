import type { Call } from "../../core/call";
import { hasCode } from "../../core/error";
import { complete, type Steps } from "../../core/operation";
import { isMessage, receiverOf, type Schedule, senderOf } from "../../plan/schedule/format";
import { gpusOf } from "../../topology/topology";
import type { GpuFacts } from "../../transport/gpu-facts";
import type { RankBuffers } from "../../transport/transport";
import { PlanCatalog, type RunnablePlan } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { announceCall } from "./announce";
import type { CommContext } from "./context";
import { routeOfHop, ScheduleComm } from "./schedule-comm";

/** What a subset's members have beyond a plain communicator. */
export interface Help {
  readonly catalog: PlanCatalog;
  /** The members and helpers, if there are helpers. */
  readonly context: CommContext | undefined;
}

/** The GPU of each of these ranks of the job. */
export function gpusOfRanks({ settings: { planner } }: CommContext, jobRanks: readonly number[]): number[] {
  const gpus = planner && gpusOf(planner.topology);
  return jobRanks.map((rank) => gpus?.[rank] ?? rank);
}

/** Runs those calls of a communicator that are schedules, among its members alone or with their helpers. */
export class PlannedCalls {
  readonly catalog: PlanCatalog;
  /** The members, with their helpers if they have any. */
  readonly widest: CommContext;
  /** What the current call waits for, if that is not the communicator's own ranks. */
  busy: ScheduleComm | undefined;
  readonly #context: CommContext;
  readonly #helped: ScheduleComm | undefined;
  #alone: ScheduleComm | undefined;

  constructor(context: CommContext, help: Help | undefined) {
    const { control, settings } = context;
    const members = gpusOfRanks(context, control.members.jobRanks);
    this.catalog = help?.catalog ?? new PlanCatalog({ members, helpers: [], planner: settings.planner });
    this.widest = help?.context ?? context;
    this.#context = context;
    this.#helped = help?.context && new ScheduleComm(help.context, control.watchdog);
  }

  /** Throws if a helper has died or failed. */
  lookAtHelpers(): void {
    this.#helped?.watchdog.inspect(this.#helped, 0);
  }

  *run(plan: RunnablePlan, call: Call, buffers: RankBuffers): Steps {
    yield* complete(this.#context.control.matchCall());
    const isHelped = plan.schedule.gpus.length > call.size;
    const comm = isHelped ? this.#helped! : yield* this.ownComm();
    if (isHelped) yield* this.within(comm, call, announceCall(comm, call, plan));
    yield* this.within(comm, call, comm.runPlanned(plan.schedule, call, buffers));
  }

  /**
   * The transports of a schedule's hops between GPUs, such as "ipc" or "ipc+nccl". Until a plan with helpers has run, a hop
   * to a helper is taken to go as those between members do.
   */
  gpuTransportsOf({ phases }: Schedule): string | undefined {
    const context = this.#helped?.gpuFacts ? this.#helped.context : this.#context;
    const facts = this.#helped?.gpuFacts ?? this.#alone?.gpuFacts ?? context.gpuRoute?.facts;
    if (!facts) return undefined;
    const hops = new Map<string, readonly GpuFacts[]>();
    for (const phase of phases) {
      for (const step of phase.steps.filter((each) => isMessage(phase, each))) {
        const [from, to] = [senderOf(phase, step), receiverOf(phase, step)];
        if (facts[from] && facts[to]) hops.set(`${from} ${to}`, [facts[from], facts[to]]);
      }
    }
    try {
      const routes = (hops.size > 0 ? [...hops.values()] : [facts]).map((pair) => routeOfHop(context, pair));
      return [...new Set(routes)].sort().join("+");
    } catch (error) {
      if (hasCode(error, "unavailable")) return undefined;
      throw error;
    }
  }

  traffic(): LinkTraffic[] {
    const sent = Float64Array.from(
      this.widest.control.members.jobRanks,
      (_, peer) => (this.#helped?.sent[peer] ?? 0) + (this.#alone?.sent[peer] ?? 0),
    );
    return linkTraffic(this.catalog, this.#context.control.members.rank, sent);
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
}
