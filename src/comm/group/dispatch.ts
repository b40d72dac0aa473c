import { CAPTURED, type Call, SCANS } from "../../core/call";
import { BuncclError, hasCode, note } from "../../core/error";
import { FINISHED, type Operation, ready, runNow, type Steps } from "../../core/operation";
import {
  type Accumulation,
  STREAM_TRANSPORTS,
  type StreamTransportName,
  TRANSPORT_INFO,
  type TransportName,
} from "../../core/transports";
import { type Device, type DeviceArray, type Stream, vendor } from "../../cuda/internal";
import { GpuScans } from "../../transport/fold/gpu";
import { areDistinct, testLinks } from "../../transport/group-links";
import type { KernelStatus } from "../../transport/ipc/status";
import { moduleOf } from "../../transport/registry";
import { DeviceSet, type GroupRunner } from "../../transport/schedule/device-set";
import { MOST_DIRECT } from "../../transport/select";
import type { GroupTransport, RankBuffers } from "../../transport/transport";
import { takeTurn } from "../launch-order";
import type { TuningKey } from "../select/cache";
import type { RunnablePlan } from "../select/plan-catalog";
import type { DefaultTransport, Ranks } from "../select/ranks";
import { Selector } from "../select/selector";
import { type LinkTraffic, linkTraffic } from "../select/traffic";
import { loadTimings, mayAutotune, onGroupGpus, unprovenKey, withPaths } from "../select/tuning-key";
import type { GroupLayout } from "./layout";

export interface GroupSettings {
  readonly transport: "auto" | StreamTransportName;
  readonly accumulate: Accumulation;
  readonly timeout: number;
}

type All = readonly RankBuffers[];

const UNPLANNED = { direct: "This group has no helpers or topology to plan with, or was told to go direct." };

/** Puts a DeviceGroup's calls on their streams, by the way that its selector picks. */
export class GroupDispatch implements Ranks<All>, Disposable {
  /** Where the members' last call ran. */
  readonly streams: Stream[];
  readonly selector: Selector<All>;
  readonly size: number;
  readonly wanted: GroupSettings["transport"];
  readonly isLeader = true;
  readonly devices: ReadonlyMap<number, Device>;
  readonly timeout: number;
  readonly #accumulate: Accumulation;
  readonly #owned = new DisposableStack();
  /** The members and helpers, and what runs plans on them. */
  readonly #plans: { readonly layout: GroupLayout; readonly set: DeviceSet; readonly runner: GroupRunner } | undefined;
  readonly #members: readonly Device[];
  readonly #scans: GpuScans;

  constructor(devices: readonly Device[], { transport, accumulate, timeout }: GroupSettings, layout?: GroupLayout) {
    this.streams = devices.map((device) => device.stream);
    this.size = devices.length;
    this.wanted = transport;
    this.devices = new Map(devices.entries());
    this.#members = devices;
    this.#accumulate = accumulate;
    this.timeout = timeout;
    using unlessOpened = new DisposableStack();
    unlessOpened.use(this.#owned);
    this.#scans = this.#own(new GpuScans(this.devices));
    if (layout?.catalog && canPlan(devices, layout)) {
      const set = this.#owned.use(new DeviceSet(devices, layout.helpers));
      const name = transport === "auto" && vendor.isProven ? MOST_DIRECT : this.#defaultName();
      const runner = moduleOf(name).group!.openSchedules(set, timeout);
      this.#plans = { layout, set, runner: this.#own(runner) };
    }
    const policy = !this.#plans ? UNPLANNED : layout!.insists ? "planned" : undefined;
    this.selector = new Selector(this, policy, this.#plans && layout!.catalog);
    runNow(this.selector.measure());
    unlessOpened.move();
  }

  get name(): string {
    return this.selector.default!.transport.name;
  }

  run(call: Call, all: All): void {
    if (all[0]!.stream.capture) call.flags |= CAPTURED;
    else this.#plans?.runner.check();
    let transport = this.selector.pick(call)!;
    let streams: readonly Stream[] | undefined;
    try {
      streams = transport.prepare?.(call, all);
    } catch (error) {
      if (!this.selector.isPlanned(call)) throw error;
      this.selector.dropPlans(error);
      transport = this.selector.pick(call)!;
      streams = transport.prepare?.(call, all);
    }
    this.#launch(transport, call, all, streams);
  }

  /** Whether our own kernels would take the call. */
  isDirect(call: Call): boolean {
    const transport = this.selector.direct(call)!;
    return transport.name === MOST_DIRECT && transport.prepare === undefined;
  }

  traffic(): LinkTraffic[] {
    const { layout, set, runner } = this.#plans ?? {};
    set?.synchronize();
    return runner?.traffic().flatMap((sent, rank) => linkTraffic(layout!.catalog!, rank, sent)) ?? [];
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }

  // The rest is what the selector needs.

  allGatherResults<T>(action: () => T): Steps<T[]> {
    return ready([action()]);
  }

  isSurvivable(error: unknown): boolean {
    return hasCode(error, "unavailable", "usage", "native");
  }

  /** A helper may turn out to be full, or to have peer access that does not work. */
  excusesPlans(error: unknown): boolean {
    return hasCode(error, "unavailable");
  }

  *openDefault(): Steps<DefaultTransport<All>> {
    const [devices, wanted] = [this.#members, this.wanted];
    const name = this.#defaultName();
    testLinks(devices);
    try {
      const transport = yield* this.open(name);
      const key = wanted === "auto" && this.size > 1 ? onGroupGpus(devices, this.#accumulate) : undefined;
      const reaches = (device: Device): boolean =>
        device.canCompile && devices.every((peer) => device.canAccessPeer(peer));
      const mayTry = !!key && name !== MOST_DIRECT && mayAutotune() && devices.every(reaches);
      const timings = key && loadTimings(key, mayTry);
      return {
        name,
        transport,
        timings,
        untimed: mayTry && !timings ? key : undefined,
        unproven: key && unprovenKey(name, key),
        sharesGpus: !areDistinct(devices),
      };
    } catch (error) {
      // Members that only their helpers connect have no direct path, which our own kernels can do without.
      const { runner, layout } = this.#plans ?? {};
      const standsAlone = runner?.name === MOST_DIRECT && !layout!.catalog!.plansFor("broadcast", 0).lack;
      const isAllowed = wanted !== "auto" || vendor.isProven;
      if (!standsAlone || !isAllowed || !hasCode(error, "unavailable")) throw error;
      return { name, transport: noDirectPath(error), policy: "planned" };
    }
  }

  open(name: TransportName): Steps<GroupTransport> {
    if (!TRANSPORT_INFO[name].onStream) throw new BuncclError("unavailable", "It cannot serve a DeviceGroup.");
    const isNamed = name === this.wanted;
    return ready(this.#own(moduleOf(name).group!.open(this.#members, this.timeout, isNamed, this.#accumulate)));
  }

  openTrial(status: KernelStatus): Steps<GroupTransport> {
    return ready(moduleOf(MOST_DIRECT).group!.openTrial!(this.#members, status));
  }

  startTrial(transport: GroupTransport, call: Call, all: All): Operation {
    return transport.start(call, all);
  }

  planned({ schedule }: RunnablePlan): GroupTransport {
    const { runner } = this.#plans!;
    return {
      name: runner.name,
      prepare: (call, all) => runner.prepare(schedule, call, all),
      start(call, all) {
        runner.enqueue(schedule, call, all);
        return FINISHED;
      },
      close() {},
    };
  }

  transportsOf(): string {
    return this.#plans!.runner.name;
  }

  planKey(direct: string): TuningKey {
    return withPaths(onGroupGpus(this.#members, this.#accumulate), [direct, this.transportsOf()]);
  }

  repeat(transport: GroupTransport, call: Call, all: All, calls: number): Steps {
    for (let i = 0; i < calls; i++) this.#launch(transport, call, all, transport.prepare?.(call, all));
    return ready(this.#plans!.set.synchronize());
  }

  #defaultName(): StreamTransportName {
    const { wanted } = this;
    return wanted !== "auto" ? wanted : STREAM_TRANSPORTS.find((each) => moduleOf(each).group!.suits(this.#members))!;
  }

  /** Every dependency is in place before any rank launches, so none can come to wait on a waiting kernel. */
  #launch(transport: GroupTransport, call: Call, all: All, streams: readonly Stream[] | undefined): void {
    for (let rank = 0; rank < all.length; rank++) this.streams[rank] = all[rank]!.stream;
    takeTurn(streams ?? this.streams);
    for (let rank = 0; rank < all.length; rank++) {
      const { input, output, stream } = all[rank]!;
      (input as DeviceArray | undefined)?.allocation.order.useOn(stream);
      (output as DeviceArray | undefined)?.allocation.order.useOn(stream);
    }
    if (!call.has(SCANS) || call.count === 0) transport.start(call, all);
    else runNow(this.#scans.run(call, all, (piece, pieces) => transport.start(piece, pieces)));
  }

  #own<T extends { close(): void }>(owned: T): T {
    return this.#owned.adopt(owned, () => owned.close());
  }
}

/** Plans need our kernels. A group that does not insist on them does without, if those cannot be compiled. */
function canPlan(devices: readonly Device[], { insists, catalog }: GroupLayout): boolean {
  try {
    for (const device of devices) device.checkCanCompile();
    return true;
  } catch (error) {
    if (insists) throw error;
    const { hasContenders } = require("../select/autotune") as typeof import("../select/autotune");
    if (hasContenders(catalog!))
      note(`All calls go direct, as plans need ${vendor.compiler}. ${(error as Error).message}`);
    return false;
  }
}

function noDirectPath({ message }: BuncclError): GroupTransport {
  return {
    name: MOST_DIRECT,
    prepare(call, all) {
      if (call.count === 0) return all.map(({ stream }) => stream);
      throw new BuncclError("unavailable", `This call cannot be planned, and has no direct path. ${message}`);
    },
    start: () => FINISHED,
    close() {},
  };
}
