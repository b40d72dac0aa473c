import type { Call } from "../../core/call";
import { BuncclError, note } from "../../core/error";
import type { Steps } from "../../core/operation";
import { DeviceArray } from "../../cuda/array";
import type { Device } from "../../cuda/device";
import { checkArchitecture } from "../../cuda/nvrtc";
import { ncclVersion } from "../../nccl/status";
import { COLLECTIVES } from "../../plan/schedule/format";
import { Crew, type GroupRunner } from "../../transport/schedule/crew";
import { Interpreter } from "../../transport/schedule/interpreter";
import { NcclRunner } from "../../transport/schedule/nccl-group";
import { RankBuffers } from "../../transport/transport";
import type { GroupSettings } from "../group-paths";
import { Chooser } from "./chooser";
import type { GroupLayout } from "./group-layout";
import type { Candidate, Menu } from "./menu";
import { type LinkTraffic, linkTraffic } from "./traffic";
import { bindTrial, contenders, measure, NO_ROOM, TRIAL_BYTES, type Tuning } from "./tuning";
import { TuningFile } from "./tuning-file";

/** Runs a call on a group's direct path or, given one, a plan. */
type Launch = (call: Call, all: readonly RankBuffers[], plan: Candidate | undefined) => void;

/** What a DeviceGroup needs to run plans: its helpers, a runner, and the choice. */
export class GroupPlans implements Disposable {
  readonly runner: GroupRunner;
  /** Whether plans run without being timed. */
  readonly insists: boolean;
  chooser: Chooser;
  readonly #menu: Menu;
  readonly #crew: Crew;
  readonly #warned = new Set<string>();

  constructor(
    devices: readonly Device[],
    { helpers, menu, insists }: GroupLayout,
    { transport, timeout }: GroupSettings,
  ) {
    for (const { architecture } of devices) checkArchitecture(architecture);
    this.#menu = menu!;
    this.#crew = new Crew(devices, helpers);
    this.insists = insists;
    this.runner = transport === "nccl" ? new NcclRunner(this.#crew, timeout) : new Interpreter(this.#crew, timeout);
    this.chooser = new Chooser(menu, "planned");
  }

  /** Whether the group is of use without a direct path. */
  get canStandAlone(): boolean {
    return this.runner instanceof Interpreter && !this.#menu.offer("broadcast", 0).lack;
  }

  /** From now on, a plan runs only where it was measured to win. The first time on a machine, this does the measuring. */
  restOnMeasurement(directName: string, launch: Launch): void {
    const transports = [directName, this.runner.name].map((name) =>
      name === "nccl" ? `nccl ${ncclVersion().text}` : name,
    );
    const file = new TuningFile(this.#menu, { gpus: this.#crew.members.map(({ uuid }) => uuid), transports });
    let tuning = COLLECTIVES.some((collective) => contenders(this.#menu, collective).length > 0) ? file.load() : {};
    if (!tuning) {
      const measured = this.#measure(launch);
      tuning = measured && file.store(measured);
    }
    this.chooser = new Chooser(this.#menu, tuning ?? { direct: NO_ROOM });
  }

  planFor(call: Call): Candidate | undefined {
    this.runner.check();
    const { plan, warning } = this.chooser.choose(call);
    if (warning !== undefined && !this.#warned.has(warning)) {
      this.#warned.add(warning);
      note(warning);
    }
    return plan;
  }

  traffic(): LinkTraffic[] {
    this.#crew.synchronize();
    return this.runner.traffic().flatMap((sent, rank) => linkTraffic(this.#menu, rank, sent));
  }

  [Symbol.dispose](): void {
    using _afterTheirWork = this.#crew;
    this.runner.close();
  }

  #measure(launch: Launch): Tuning | undefined {
    const crew = this.#crew;
    using owned = new DisposableStack();
    let memories: DeviceArray[];
    try {
      memories = crew.members.map((device) => owned.use(DeviceArray.scratch(device, TRIAL_BYTES)));
    } catch (error) {
      if (!(error instanceof BuncclError && error.code === "unavailable")) throw error;
      note(NO_ROOM);
      return undefined;
    }
    // One thread drives every rank, so this never has to yield.
    function* stopwatch(call: Call, plan: Candidate | undefined, calls: number): Steps<number> {
      const all = memories.map((memory, rank) => bindTrial(new RankBuffers(), call, rank, memory));
      const start = Bun.nanoseconds();
      for (let i = 0; i < calls; i++) launch(call, all, plan);
      crew.synchronize();
      return (Bun.nanoseconds() - start) / 1e3 / calls;
    }
    return measure(this.#menu, stopwatch).next().value as Tuning;
  }
}
