import { libnccl } from "../../../ffi/nccl";
import type { Call } from "../../core/call";
import { BuncclError, hasCode, note } from "../../core/error";
import type { DeviceArray } from "../../cuda/array";
import type { Device } from "../../cuda/device";
import type { Stream } from "../../cuda/stream";
import { objectionToAge } from "../../nccl/limits";
import { ncclVersion } from "../../nccl/status";
import { openTested, testLinks } from "../../transport/group-links";
import { IpcGroupTransport } from "../../transport/ipc/group";
import { NcclTransport } from "../../transport/nccl/collectives";
import type { RankBuffers, Transport } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import { Choice, winnersOf } from "../select/choice";
import { Chooser, callToExplain, type ExplainOptions, type Explanation, withTransport } from "../select/chooser";
import { loadTimings, NAMED, whyUsual } from "../select/load";
import type { RunnablePlan } from "../select/plan-catalog";
import type { LinkTraffic } from "../select/traffic";
import { onGroupGpus } from "../select/tuning-key";
import type { GroupPlans } from "./planned";

export interface GroupSettings {
  readonly transport: "auto" | "nccl" | "ipc";
  readonly timeout: number;
}

type GroupTransport = Transport<readonly RankBuffers[]>;

const UNPLANNED = new Chooser(undefined, {
  direct: "This group has no helpers or topology to plan with, or was told to go direct.",
});

/** Puts a DeviceGroup's calls on their streams, over the direct path or a plan. */
export class GroupPaths implements Disposable {
  /** Where the members' last call ran. */
  readonly streams: Stream[];
  /** Members that only helpers connect may have no direct path. This is then why. */
  readonly #usual: GroupTransport | BuncclError;
  readonly #why: string;
  readonly #choice: Choice<readonly RankBuffers[]> | undefined;
  readonly #owned: DisposableStack | undefined;
  readonly #plans: GroupPlans | undefined;

  constructor(devices: readonly Device[], settings: GroupSettings, plans?: GroupPlans) {
    using owned = new DisposableStack();
    const open = (name: "nccl" | "ipc"): GroupTransport =>
      owned.adopt(openDirect(devices, name, settings.timeout), (transport) => transport.close());
    const [usual, why] = usualTransport(devices, settings);
    this.streams = devices.map((device) => device.stream);
    this.#plans = plans;
    this.#why = why;
    testLinks(devices);
    try {
      this.#usual = open(usual);
    } catch (error) {
      if (!hasCode(error, "unavailable")) throw error;
      this.#usual = usual === "ipc" && areDistinct(devices) && !error.native ? suggestNccl(error, settings) : error;
      if (!plans?.canStandAlone) throw this.#usual;
      return;
    }
    const timings = settings.transport === "auto" && devices.length > 1 ? loadTimings(onGroupGpus(devices)) : undefined;
    if (timings) {
      const opened = new Map([[usual, this.#usual]]);
      const other = usual === "nccl" ? "ipc" : "nccl";
      try {
        if (winnersOf(timings).has(other)) opened.set(other, open(other));
      } catch (error) {
        if (!hasCode(error, "unavailable", "usage", "native")) throw error;
        note(`${other} is not used, though \`bunccl tune\` chose it. ${error.message}`);
      }
      this.#choice = new Choice(this.#usual, opened, timings);
    }
    if (plans?.insists === false) plans.restOnMeasurement(this.#choice?.digest ?? usual, this.#launch.bind(this));
    this.#owned = owned.move();
  }

  get name(): string {
    return this.#usual instanceof BuncclError ? this.#plans!.runner.name : this.#usual.name;
  }

  /** The transport that a call takes if it goes direct. */
  transportOf(call: Call): string {
    return this.streams[0]!.capture ? this.name : (this.#choice?.transportOf(call) ?? this).name;
  }

  run(call: Call, all: readonly RankBuffers[]): void {
    this.#launch(call, all, all[0]!.stream.capture ? undefined : this.#plans?.planFor(call, all));
  }

  explain(name: string, options: ExplainOptions | undefined): Explanation {
    const found = (this.#plans?.chooser ?? UNPLANNED).explain(name, options, this.streams.length);
    const { collective, bytes } = callToExplain(name, options);
    const direct = this.#choice?.explain(collective, bytes) ?? { transport: this.name, reason: this.#why };
    return withTransport({ ...found, transport: this.#plans?.runner.name }, direct);
  }

  traffic(): LinkTraffic[] {
    return this.#plans?.traffic() ?? [];
  }

  [Symbol.dispose](): void {
    this.#owned?.dispose();
  }

  #launch(call: Call, all: readonly RankBuffers[], plan: RunnablePlan | undefined): void {
    const direct = (!all[0]!.stream.capture && this.#choice) || this.#usual;
    if (!plan && direct instanceof BuncclError) {
      if (call.count === 0) return;
      throw new BuncclError("unavailable", `This call cannot be planned, and has no direct path. ${direct.message}`);
    }
    for (let rank = 0; rank < all.length; rank++) this.streams[rank] = all[rank]!.stream;
    // Every dependency is in place before any rank launches, so none can come to wait on a waiting kernel.
    takeTurn(plan ? this.#plans!.runner.prepare(plan.schedule, call, all) : this.streams);
    for (let rank = 0; rank < all.length; rank++) {
      const { input, output, stream } = all[rank]!;
      (input as DeviceArray | undefined)?.order.useOn(stream);
      (output as DeviceArray | undefined)?.order.useOn(stream);
    }
    if (plan) this.#plans!.runner.enqueue(plan.schedule, call, all);
    else (direct as GroupTransport).start(call, all);
  }
}

/** The transport where nothing has been timed, and why. */
function usualTransport(devices: readonly Device[], { transport }: GroupSettings): ["nccl" | "ipc", string] {
  if (transport !== "auto") return [transport, NAMED];
  const hasNccl = areDistinct(devices) && libnccl.isInstalled() && !objectionToAge(ncclVersion());
  const name = hasNccl ? "nccl" : "ipc";
  return [name, whyUsual(name, !areDistinct(devices))];
}

/** NCCL needs neither peer access nor NVRTC. */
function suggestNccl(cause: BuncclError, { transport }: GroupSettings): BuncclError {
  const remedy = transport === "auto" ? "Install NCCL 2.18 or later, or set NCCL_HOME" : 'Use transport: "nccl"';
  return new BuncclError("unavailable", `${cause.message} NCCL can join these GPUs without that. ${remedy}.`, {
    cause,
  });
}

function openDirect(devices: readonly Device[], name: "nccl" | "ipc", timeout: number): GroupTransport {
  return name === "nccl" ? new NcclTransport(openTested(devices, timeout)) : new IpcGroupTransport(devices, timeout);
}

export function areDistinct(devices: readonly Device[]): boolean {
  return new Set(devices.map(({ ordinal }) => ordinal)).size === devices.length;
}
