import type { Call } from "../../core/call";
import { hasCode, note } from "../../core/error";
import type { Steps } from "../../core/operation";
import { DeviceArray } from "../../cuda/array";
import type { Device } from "../../cuda/device";
import { checkArchitecture } from "../../cuda/nvrtc";
import { isOutOfMemory } from "../../cuda/runtime";
import { DeviceSet, type GroupRunner } from "../../transport/schedule/device-set";
import { Interpreter } from "../../transport/schedule/interpreter";
import { NcclRunner } from "../../transport/schedule/nccl-group";
import { RankBuffers } from "../../transport/transport";
import { bindTrial, hasContenders, measurePlans, NO_ROOM, TRIAL_BYTES, type Tuning } from "../select/autotune";
import { TuningFile } from "../select/cache";
import { Chooser } from "../select/chooser";
import type { PlanCatalog, RunnablePlan } from "../select/plan-catalog";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { onGroupGpus, withPaths } from "../select/tuning-key";
import type { GroupSettings } from "./dispatch";
import type { GroupLayout } from "./layout";

/** Runs a call on a group's direct path or, given one, a plan. */
type Launch = (call: Call, all: readonly RankBuffers[], plan: RunnablePlan | undefined) => void;

/** What a DeviceGroup needs to run plans: its helpers, a runner, and the choice. */
export class GroupPlans implements Disposable {
  readonly runner: GroupRunner;
  /** Whether plans run without being timed. */
  readonly insists: boolean;
  chooser: Chooser;
  readonly #catalog: PlanCatalog;
  readonly #deviceSet: DeviceSet;
  readonly #warned = new Set<string>();
  /** The plans that have run, and so have their memory. */
  readonly #ready = new Set<RunnablePlan>();

  /** Plans need our kernels. A group that does not insist on them does without, if those cannot be compiled. */
  static open(devices: readonly Device[], layout: GroupLayout, settings: GroupSettings): GroupPlans | undefined {
    try {
      for (const { architecture } of devices) checkArchitecture(architecture);
    } catch (error) {
      if (layout.insists) throw error;
      if (hasContenders(layout.catalog!)) note(`All calls go direct, as plans need NVRTC. ${(error as Error).message}`);
      return undefined;
    }
    return new GroupPlans(devices, layout, settings);
  }

  private constructor(
    devices: readonly Device[],
    { helpers, catalog, insists }: GroupLayout,
    { transport, timeout }: GroupSettings,
  ) {
    this.#catalog = catalog!;
    this.#deviceSet = new DeviceSet(devices, helpers);
    this.insists = insists;
    this.runner =
      transport === "nccl" ? new NcclRunner(this.#deviceSet, timeout) : new Interpreter(this.#deviceSet, timeout);
    this.chooser = new Chooser(catalog, "planned");
  }

  /** Whether the group is of use without a direct path. */
  get canStandAlone(): boolean {
    return this.runner instanceof Interpreter && !this.#catalog.plansFor("broadcast", 0).lack;
  }

  /** From now on, a plan runs only where it was measured to win. The first time on a machine, this does the measuring. */
  restOnMeasurement(directName: string, launch: Launch): void {
    const tuningKey = withPaths(onGroupGpus(this.#deviceSet.members), [directName, this.runner.name]);
    const file = TuningFile.ofPaths(this.#catalog, tuningKey);
    try {
      const tuning = hasContenders(this.#catalog) ? (file.load() ?? file.store(this.#measure(launch))) : {};
      this.chooser = new Chooser(this.#catalog, tuning);
    } catch (error) {
      this.#goDirect(error);
    }
  }

  planFor(call: Call, all: readonly RankBuffers[]): RunnablePlan | undefined {
    this.runner.check();
    const { plan, warning } = this.chooser.choose(call);
    if (warning !== undefined && !this.#warned.has(warning)) {
      this.#warned.add(warning);
      note(warning);
    }
    if (!plan || this.insists || this.#ready.has(plan)) return plan;
    try {
      this.runner.prepare(plan.schedule, call, all);
      this.#ready.add(plan);
      return plan;
    } catch (error) {
      this.#goDirect(error);
      return undefined;
    }
  }

  traffic(): LinkTraffic[] {
    this.#deviceSet.synchronize();
    return this.runner.traffic().flatMap((sent, rank) => linkTraffic(this.#catalog, rank, sent));
  }

  [Symbol.dispose](): void {
    using _afterTheirWork = this.#deviceSet;
    this.runner.close();
  }

  /** A helper may turn out to be full, or to have peer access that does not work. */
  #goDirect(error: unknown): void {
    if (!hasCode(error, "unavailable")) throw error;
    const direct = isOutOfMemory(error) ? NO_ROOM : `All calls go direct. ${(error as Error).message}`;
    note(direct);
    this.chooser = new Chooser(this.#catalog, { direct });
  }

  #measure(launch: Launch): Tuning {
    const deviceSet = this.#deviceSet;
    using owned = new DisposableStack();
    const memories = deviceSet.members.map((device) => owned.use(DeviceArray.scratch(device, TRIAL_BYTES)));
    // One thread drives every rank, so this never has to yield.
    function* stopwatch(call: Call, plan: RunnablePlan | undefined, calls: number): Steps<number> {
      const all = memories.map((memory, rank) => bindTrial(new RankBuffers(), call, rank, memory));
      const start = Bun.nanoseconds();
      for (let i = 0; i < calls; i++) launch(call, all, plan);
      deviceSet.synchronize();
      return (Bun.nanoseconds() - start) / 1e3 / calls;
    }
    return measurePlans(this.#catalog, stopwatch).next().value as Tuning;
  }
}
