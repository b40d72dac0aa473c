import { libnccl } from "../../ffi/nccl";
import type { Call } from "../core/call";
import { BuncclError } from "../core/error";
import type { DeviceArray } from "../cuda/array";
import type { Device } from "../cuda/device";
import type { Stream } from "../cuda/stream";
import { objectionToAge } from "../nccl/handle";
import { ncclVersion } from "../nccl/status";
import { openTested, testLinks } from "../transport/group-links";
import { IpcGroupTransport } from "../transport/ipc/group";
import { NcclTransport } from "../transport/nccl";
import type { RankBuffers, Transport } from "../transport/transport";
import { takeTurn } from "./launch-order";
import { Chooser, type ExplainOptions, type Explanation } from "./planned/chooser";
import type { GroupPlans } from "./planned/group";
import type { Candidate } from "./planned/menu";
import type { LinkTraffic } from "./planned/traffic";

export interface GroupSettings {
  readonly transport: "auto" | "nccl" | "ipc";
  readonly timeout: number;
}

const UNPLANNED = new Chooser(undefined, {
  direct: "This group has no helpers or topology to plan with, or was told to go direct.",
});

/** Puts a DeviceGroup's calls on their streams, over the direct path or a plan. */
export class GroupPaths implements Disposable {
  /** Where the members' last call ran. */
  readonly streams: Stream[];
  /** Members that only helpers connect may have no direct path. This is then why. */
  readonly #direct: Transport<readonly RankBuffers[]> | BuncclError;
  readonly #plans: GroupPlans | undefined;

  constructor(devices: readonly Device[], settings: GroupSettings, plans?: GroupPlans) {
    this.streams = devices.map((device) => device.stream);
    this.#plans = plans;
    testLinks(devices);
    try {
      this.#direct = openDirect(devices, settings);
    } catch (error) {
      if (!(error instanceof BuncclError && error.code === "unavailable" && plans?.canStandAlone)) throw error;
      this.#direct = error;
      return;
    }
    try {
      if (plans?.insists === false) plans.restOnMeasurement(this.name, this.#launch.bind(this));
    } catch (error) {
      this[Symbol.dispose]();
      throw error;
    }
  }

  get name(): string {
    return this.#direct instanceof BuncclError ? this.#plans!.runner.name : this.#direct.name;
  }

  run(call: Call, all: readonly RankBuffers[]): void {
    this.#launch(call, all, all[0]!.stream.capture ? undefined : this.#plans?.planFor(call, all));
  }

  explain(collective: string, options: ExplainOptions | undefined): Explanation {
    const found = (this.#plans?.chooser ?? UNPLANNED).explain(collective, options, this.streams.length);
    return { ...found, transport: found.schedule ? this.#plans!.runner.name : this.name };
  }

  traffic(): LinkTraffic[] {
    return this.#plans?.traffic() ?? [];
  }

  [Symbol.dispose](): void {
    if (!(this.#direct instanceof BuncclError)) this.#direct.close();
  }

  #launch(call: Call, all: readonly RankBuffers[], plan: Candidate | undefined): void {
    const direct = this.#direct;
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
    else (direct as Transport<readonly RankBuffers[]>).start(call, all);
  }
}

function openDirect(
  devices: readonly Device[],
  { transport, timeout }: GroupSettings,
): Transport<readonly RankBuffers[]> {
  const overNccl =
    transport === "auto"
      ? areDistinct(devices) && libnccl.isInstalled() && !objectionToAge(ncclVersion())
      : transport === "nccl";
  return overNccl ? new NcclTransport(openTested(devices, timeout)) : new IpcGroupTransport(devices, timeout);
}

export function areDistinct(devices: readonly Device[]): boolean {
  return new Set(devices.map(({ ordinal }) => ordinal)).size === devices.length;
}
