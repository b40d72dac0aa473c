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
import { MAX_LANES, Scripts, type Station } from "./device-plan";
import type { Crew, GroupRunner } from "./device-set";

// The layouts of `Doorway` and `Run` in schedule.cu.
const DOORWAY_BYTES = 8 * LIMITS.MAX_RANKS + 8;
const [SCRIPT, CALL, COUNT, CHUNKS, LANES, DEADLINE, INPUT, OUTPUTS] = [0, 1, 2, 3, 4, 5, 8, 9];

/** An NVLink carries about this much while a block learns that its next chunk is ready. */
const PACE = { ...GPU_PACE, messageBytes: 128 * KiB };
/** A block moves this much with one round of loads. */
const LANE_BYTES = 32 * KiB;

/** A schedule with all that its launches need. */
interface Loaded {
  readonly scripts: Scripts;
  /** For each script. */
  readonly parameters: readonly ParameterBlock[];
  /** By type and operator, a kernel for each script. */
  readonly modules: Map<number, readonly Module[]>;
  /** By rank, with the members' filled in for each call. */
  readonly streams: Stream[];
  readonly mostLanes: number;
}

/** Runs schedules on the GPUs of one process, with one launch for each rank, whatever the number of chunks. */
export class Interpreter implements GroupRunner {
  readonly name = "ipc";
  readonly #crew: Crew;
  readonly #status: KernelStatus;
  readonly #stations = new Map<number, Station>();
  /** For results that are exact or rounded once, and for those that need wide partial results. */
  readonly #loaded = [new Map<Schedule, Loaded>(), new Map<Schedule, Loaded>()] as const;
  readonly #owned = new DisposableStack();
  readonly #shape = new LaunchShape();
  /** Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free. */
  readonly #blocks: number;
  #calls = 0;

  constructor(crew: Crew, timeout: number) {
    this.#crew = crew;
    this.#status = new KernelStatus(crew.members, timeout);
    this.#blocks = Math.max(1, Math.floor(Math.min(...crew.members.map((d) => d.multiprocessors)) / crew.mostOnOneGpu));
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
    const { graph, all: scripts } = loaded.scripts;
    const chunks = graph.chunksFor(call.bytes, PACE);
    const lanes = Math.min(loaded.mostLanes, Math.ceil((call.bytes * graph.longestShare) / chunks / LANE_BYTES));
    this.#calls++;
    try {
      for (let i = 0; i < scripts.length; i++) {
        const { rank, tasks, targets } = scripts[i]!;
        const parameters = loaded.parameters[i]!;
        const stream = rank < all.length ? all[rank]!.stream : this.#crew.deviceOf(rank).stream;
        parameters.set(CALL, this.#calls);
        parameters.set(COUNT, call.count);
        parameters.set(CHUNKS, chunks);
        parameters.set(LANES, lanes);
        if (rank < all.length) parameters.set(INPUT, all[rank]!.inputAddress);
        for (let t = 0; t < targets.length; t++) parameters.set(OUTPUTS + targets[t]!, all[targets[t]!]!.outputAddress);
        this.#shape.gridX = lanes * Math.max(1, Math.min(tasks.length, Math.floor(this.#blocks / lanes)));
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
    const sent = this.#crew.ordinals.map(() => new Float64Array(this.#crew.ordinals.length));
    for (const loaded of this.#loaded) for (const { scripts } of loaded.values()) scripts.addTraffic(sent);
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
    const crew = this.#crew;
    for (const { sender, receiver } of graph.phases[0]!.tasks) {
      testLinks([crew.deviceOf(sender), crew.deviceOf(receiver)]);
      crew.deviceOf(sender).enablePeerAccess(crew.deviceOf(receiver));
      crew.deviceOf(receiver).enablePeerAccess(crew.deviceOf(sender));
    }
    const scripts = this.#owned.use(new Scripts(graph, (rank) => this.#stationOf(rank)));
    const parameters = scripts.all.map(({ rank, address }) => {
      const block = new ParameterBlock([OUTPUTS + LIMITS.MAX_RANKS]);
      block.set(SCRIPT, address);
      setDeadline(block, DEADLINE, this.#status.deadlineOn(crew.deviceOf(rank)));
      return block;
    });
    const busiest = Math.max(...scripts.all.map(({ tasks }) => tasks.length));
    return {
      scripts,
      parameters,
      modules: new Map(),
      streams: scripts.all.map(({ rank }) => crew.deviceOf(rank).stream),
      mostLanes: Math.max(1, Math.min(MAX_LANES, Math.floor(this.#blocks / busiest))),
    };
  }

  #modulesOf({ modules, scripts }: Loaded, { type, op, traits }: Call): readonly Module[] {
    const key = traits & REDUCES ? type.id * OPERATORS.length + op : -type.bytes;
    if (!modules.has(key)) {
      const devices = scripts.all.map(({ rank }) => this.#crew.deviceOf(rank));
      const what = traits & REDUCES ? [type.name, OPERATORS[op]!] : [`uint${8 * type.bytes}`, "sum"];
      modules.set(key, loadBuiltin(devices, "schedule.cu", "interpret", what));
    }
    return modules.get(key)!;
  }

  #stationOf(rank: number): Station {
    return this.#stations.getOrInsertComputed(rank, () => {
      const device = this.#crew.deviceOf(rank);
      let rings: DeviceArray | undefined;
      return {
        device,
        doorway: this.#owned.use(zeroed(device, DOORWAY_BYTES)).address,
        rings: (): number => {
          rings ??= this.#owned.use(DeviceArray.scratch(device, RING_BYTES));
          return rings.address;
        },
      };
    });
  }
}
