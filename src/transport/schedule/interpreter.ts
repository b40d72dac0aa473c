import { type Call, REDUCES } from "../../core/call";
import type { BuncclError } from "../../core/error";
import { reductionKey } from "../../core/operator";
import { KiB } from "../../core/size";
import { DeviceArray, type Module, type Stream } from "../../cuda/internal";
import { zeroed } from "../../cuda/kernels/peers";
import { BARRIER_BYTES, loadInterpreters, PlanLauncher } from "../../cuda/kernels/schedule";
import { DevicePlans, MAX_STRIPES, type RankResources } from "../../cuda/kernels/schedule-plan";
import type { Schedule } from "../../plan/schedule/format";
import { GPU_PACE, perWidening, RING_BYTES, TaskGraph } from "../../plan/schedule/tasks";
import { testLinks } from "../group-links";
import { KernelStatus } from "../ipc/status";
import type { RankBuffers } from "../transport";
import type { DeviceSet, GroupRunner } from "./device-set";

/** An NVLink carries about this much while a block learns that its next chunk is ready. */
const PACE = { ...GPU_PACE, messageBytes: 128 * KiB };
/** A block moves this much with one round of loads. */
const STRIPE_BYTES = 32 * KiB;

/** A schedule with all that its launches need. */
interface Loaded {
  readonly plans: DevicePlans;
  /** For each of `plans`. */
  readonly launchers: readonly PlanLauncher[];
  /** By type and operator, a kernel for each of `plans`. */
  readonly modules: Map<number, readonly Module[]>;
  /** By rank, with the members' filled in for each call. */
  readonly streams: Stream[];
  readonly mostStripes: number;
}

/** Runs schedules on the GPUs of one process, with one launch for each rank, whatever the number of chunks. */
export class Interpreter implements GroupRunner {
  readonly name = "ipc";
  readonly #deviceSet: DeviceSet;
  readonly #status: KernelStatus;
  readonly #resources = new Map<number, RankResources>();
  readonly #plans: DevicePlans[] = [];
  readonly #load = perWidening((schedule, widening) => this.#write(new TaskGraph(schedule, { widening })));
  readonly #owned = new DisposableStack();
  /** Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free. */
  readonly #blocks: number;
  #calls = 0;

  constructor(deviceSet: DeviceSet, timeout: number) {
    this.#deviceSet = deviceSet;
    this.#status = new KernelStatus(deviceSet.members, timeout);
    const multiprocessors = Math.min(...deviceSet.members.map((d) => d.multiprocessors));
    this.#blocks = Math.max(1, Math.floor(multiprocessors / deviceSet.mostOnOneGpu));
  }

  check(): void {
    this.#status.check(0);
  }

  prepare(schedule: Schedule, call: Call, all: readonly RankBuffers[]): readonly Stream[] {
    const loaded = this.#load(schedule, call);
    this.#modulesOf(loaded, call);
    for (let rank = 0; rank < all.length; rank++) loaded.streams[rank] = all[rank]!.stream;
    return loaded.streams;
  }

  enqueue(schedule: Schedule, call: Call, all: readonly RankBuffers[]): void {
    const loaded = this.#load(schedule, call);
    const modules = this.#modulesOf(loaded, call);
    const { graph, all: plans } = loaded.plans;
    const chunks = graph.chunksFor(call.bytes, PACE);
    const stripes = Math.min(loaded.mostStripes, Math.ceil((call.bytes * graph.longestShare) / chunks / STRIPE_BYTES));
    this.#calls++;
    try {
      for (let i = 0; i < plans.length; i++) {
        const { rank, device } = plans[i]!;
        const stream = rank < all.length ? all[rank]!.stream : device.stream;
        loaded.launchers[i]!.setCall(this.#calls, call.count, chunks, all);
        this.#status.watch(rank, stream);
        loaded.launchers[i]!.launch(modules[i]!, stripes, this.#blocks, stream);
      }
    } catch (error) {
      // The ranks that did launch would wait for the rest.
      this.#status.abort(error as BuncclError);
      throw error;
    }
  }

  traffic(): Float64Array[] {
    const sent = this.#deviceSet.ordinals.map(() => new Float64Array(this.#deviceSet.ordinals.length));
    for (const plans of this.#plans) plans.addTraffic(sent);
    return sent;
  }

  close(): void {
    using _afterTheKernels = this.#owned;
    this.#status.close();
  }

  #write(graph: TaskGraph): Loaded {
    const deviceSet = this.#deviceSet;
    for (const { sender, receiver } of graph.phases[0]!.tasks) {
      testLinks([deviceSet.deviceOf(sender), deviceSet.deviceOf(receiver)]);
      deviceSet.deviceOf(sender).enablePeerAccess(deviceSet.deviceOf(receiver));
      deviceSet.deviceOf(receiver).enablePeerAccess(deviceSet.deviceOf(sender));
    }
    const plans = this.#owned.use(new DevicePlans(graph, (rank) => this.#resourcesOf(rank)));
    this.#plans.push(plans);
    const busiest = Math.max(...plans.all.map(({ tasks }) => tasks.length));
    return {
      plans,
      launchers: plans.all.map((plan) => new PlanLauncher(plan, this.#status.deadlineOn(plan.device))),
      modules: new Map(),
      streams: plans.all.map(({ device }) => device.stream),
      mostStripes: Math.max(1, Math.min(MAX_STRIPES, Math.floor(this.#blocks / busiest))),
    };
  }

  #modulesOf({ modules, plans }: Loaded, call: Call): readonly Module[] {
    const key = call.has(REDUCES) ? reductionKey(call.type, call.op) : -call.type.bytes;
    return modules.get(key) ?? modules.getOrInsert(key, loadInterpreters(plans.all, call));
  }

  #resourcesOf(rank: number): RankResources {
    return this.#resources.getOrInsertComputed(rank, () => {
      const device = this.#deviceSet.deviceOf(rank);
      let rings: DeviceArray | undefined;
      return {
        device,
        barrier: this.#owned.use(zeroed(device, BARRIER_BYTES)).address,
        rings: (): number => {
          rings ??= this.#owned.use(DeviceArray.polled(device, RING_BYTES));
          return rings.address;
        },
      };
    });
  }
}
