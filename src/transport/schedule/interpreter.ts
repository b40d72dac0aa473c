import { type Call, REDUCES } from "../../core/call";
import type { BuncclError } from "../../core/error";
import { OPERATORS } from "../../core/operator";
import { KiB } from "../../core/size";
import { DeviceArray } from "../../cuda/array";
import { LIMITS, loadBuiltin } from "../../cuda/builtin";
import { LaunchShape, type Module, ParameterBlock } from "../../cuda/module";
import type { Stream } from "../../cuda/stream";
import type { Schedule } from "../../plan/schedule/format";
import { GPU_PACE, needsWidening, RING_BYTES, TaskGraph } from "../../plan/schedule/tasks";
import { testLinks } from "../group-links";
import { setDeadline, zeroed } from "../ipc/kernels";
import { KernelStatus } from "../ipc/status";
import type { RankBuffers } from "../transport";
import { DevicePlans, MAX_STRIPES, type RankResources } from "./device-plan";
import type { DeviceSet, GroupRunner } from "./device-set";

// The layouts of `BarrierFlags` and `Run` in schedule.cu.
const BARRIER_BYTES = 8 * LIMITS.MAX_RANKS + 8;
const [PLAN, CALL, COUNT, CHUNKS, STRIPES, DEADLINE, INPUT, OUTPUTS] = [0, 1, 2, 3, 4, 5, 8, 9];

/** An NVLink carries about this much while a block learns that its next chunk is ready. */
const PACE = { ...GPU_PACE, messageBytes: 128 * KiB };
/** A block moves this much with one round of loads. */
const STRIPE_BYTES = 32 * KiB;

/** A schedule with all that its launches need. */
interface Loaded {
  readonly plans: DevicePlans;
  /** For each of `plans`. */
  readonly parameters: readonly ParameterBlock[];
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
  /** For results that are exact or rounded once, and for those that need wide partial results. */
  readonly #loaded = [new Map<Schedule, Loaded>(), new Map<Schedule, Loaded>()] as const;
  readonly #owned = new DisposableStack();
  readonly #shape = new LaunchShape();
  /** Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free. */
  readonly #blocks: number;
  #calls = 0;

  constructor(deviceSet: DeviceSet, timeout: number) {
    this.#deviceSet = deviceSet;
    this.#status = new KernelStatus(deviceSet.members, timeout);
    this.#blocks = Math.max(
      1,
      Math.floor(Math.min(...deviceSet.members.map((d) => d.multiprocessors)) / deviceSet.mostOnOneGpu),
    );
    this.#shape.blockX = LIMITS.THREADS;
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
        const { rank, tasks, targets } = plans[i]!;
        const parameters = loaded.parameters[i]!;
        const stream = rank < all.length ? all[rank]!.stream : this.#deviceSet.deviceOf(rank).stream;
        parameters.set(CALL, this.#calls);
        parameters.set(COUNT, call.count);
        parameters.set(CHUNKS, chunks);
        parameters.set(STRIPES, stripes);
        if (rank < all.length) parameters.set(INPUT, all[rank]!.inputAddress);
        for (let t = 0; t < targets.length; t++) parameters.set(OUTPUTS + targets[t]!, all[targets[t]!]!.outputAddress);
        this.#shape.gridX = stripes * Math.max(1, Math.min(tasks.length, Math.floor(this.#blocks / stripes)));
        this.#status.watch(rank, stream);
        modules[i]!.launch(stream, this.#shape, parameters);
      }
    } catch (error) {
      // The ranks that did launch would wait for the rest.
      this.#status.abort(error as BuncclError);
      throw error;
    }
  }

  traffic(): Float64Array[] {
    const sent = this.#deviceSet.ordinals.map(() => new Float64Array(this.#deviceSet.ordinals.length));
    for (const loaded of this.#loaded) for (const { plans } of loaded.values()) plans.addTraffic(sent);
    return sent;
  }

  close(): void {
    using _afterTheKernels = this.#owned;
    this.#status.close();
  }

  #load(schedule: Schedule, { type, op, traits }: Call): Loaded {
    const widens = (traits & REDUCES) !== 0 && needsWidening(type, OPERATORS[op]);
    const cache = this.#loaded[widens ? 1 : 0];
    return cache.get(schedule) ?? cache.getOrInsert(schedule, this.#write(new TaskGraph(schedule, { widens })));
  }

  #write(graph: TaskGraph): Loaded {
    const deviceSet = this.#deviceSet;
    for (const { sender, receiver } of graph.phases[0]!.tasks) {
      testLinks([deviceSet.deviceOf(sender), deviceSet.deviceOf(receiver)]);
      deviceSet.deviceOf(sender).enablePeerAccess(deviceSet.deviceOf(receiver));
      deviceSet.deviceOf(receiver).enablePeerAccess(deviceSet.deviceOf(sender));
    }
    const plans = this.#owned.use(new DevicePlans(graph, (rank) => this.#resourcesOf(rank)));
    const parameters = plans.all.map(({ rank, address }) => {
      const block = new ParameterBlock([OUTPUTS + LIMITS.MAX_RANKS]);
      block.set(PLAN, address);
      setDeadline(block, DEADLINE, this.#status.deadlineOn(deviceSet.deviceOf(rank)));
      return block;
    });
    const busiest = Math.max(...plans.all.map(({ tasks }) => tasks.length));
    return {
      plans,
      parameters,
      modules: new Map(),
      streams: plans.all.map(({ rank }) => deviceSet.deviceOf(rank).stream),
      mostStripes: Math.max(1, Math.min(MAX_STRIPES, Math.floor(this.#blocks / busiest))),
    };
  }

  #modulesOf({ modules, plans }: Loaded, { type, op, traits }: Call): readonly Module[] {
    const key = traits & REDUCES ? type.id * OPERATORS.length + op : -type.bytes;
    if (!modules.has(key)) {
      const devices = plans.all.map(({ rank }) => this.#deviceSet.deviceOf(rank));
      const what = traits & REDUCES ? [type.name, OPERATORS[op]!] : [`uint${8 * type.bytes}`, "sum"];
      modules.set(key, loadBuiltin(devices, "schedule.cu", "interpret", what));
    }
    return modules.get(key)!;
  }

  #resourcesOf(rank: number): RankResources {
    return this.#resources.getOrInsertComputed(rank, () => {
      const device = this.#deviceSet.deviceOf(rank);
      let rings: DeviceArray | undefined;
      return {
        device,
        barrier: this.#owned.use(zeroed(device, BARRIER_BYTES)).address,
        rings: (): number => {
          rings ??= this.#owned.use(DeviceArray.scratch(device, RING_BYTES));
          return rings.address;
        },
      };
    });
  }
}
