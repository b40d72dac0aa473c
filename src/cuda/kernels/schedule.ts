import type { Buffers } from "../../core/bind";
import { type Call, REDUCES } from "../../core/call";
import type { ElementType } from "../../core/element";
import { reductionKey } from "../../core/operator";
import { MAX_INPUTS } from "../../core/size";
import type { LocalOp } from "../../plan/schedule/local-op";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { LIMITS, loadBuiltin, reductionArgs } from "./builtin";
import { DEADLINE_SLOTS, type Deadline, setDeadline } from "./peers";
import type { DevicePlan } from "./schedule-plan";

// The layouts of `BarrierFlags` and `Run` in schedule.cu.
export const BARRIER_BYTES = 8 * LIMITS.MAX_RANKS + 8;
const [PLAN, CALL, ELEMENTS, CHUNKS, STRIPES, DEADLINE] = [0, 1, 2, 3, 4, 5];
const INPUT = DEADLINE + DEADLINE_SLOTS;
const OUTPUTS = INPUT + 1;

export function loadInterpreters(plans: readonly DevicePlan[], { type, op, traits }: Call): Module[] {
  const devices = plans.map(({ device }) => device);
  const what = traits & REDUCES ? reductionArgs(type, op) : [`uint${8 * type.bytes}`, "sum"];
  return loadBuiltin(devices, "schedule.cu", "interpret", what);
}

/** Launches the interpreter on one rank's plan. Set the call, and then launch it. */
export class PlanLauncher {
  readonly #plan: DevicePlan;
  readonly #shape = new LaunchShape(LIMITS.THREADS);
  readonly #parameters = new ParameterBlock([OUTPUTS + LIMITS.MAX_RANKS]);

  constructor(plan: DevicePlan, deadline: Deadline) {
    this.#plan = plan;
    this.#parameters.set(PLAN, plan.address);
    setDeadline(this.#parameters, DEADLINE, deadline);
  }

  /** `number` counts the calls from 1, and `all` has the members' buffers. */
  setCall(number: number, count: number, chunks: number, all: readonly Buffers[]): void {
    const parameters = this.#parameters;
    const { rank, targets } = this.#plan;
    parameters.set(CALL, number);
    parameters.set(ELEMENTS, count);
    parameters.set(CHUNKS, chunks);
    if (rank < all.length) parameters.set(INPUT, all[rank]!.inputAddress);
    for (let t = 0; t < targets.length; t++) parameters.set(OUTPUTS + targets[t]!, all[targets[t]!]!.outputAddress);
  }

  launch(module: Module, stripes: number, mostBlocks: number, stream: Stream): void {
    this.#parameters.set(STRIPES, stripes);
    this.#shape.gridX = stripes * Math.max(1, Math.min(this.#plan.tasks.length, Math.floor(mostBlocks / stripes)));
    module.launch(stream, this.#shape, this.#parameters);
  }
}

// The layout of `LocalOp`.
const [COUNT, INPUTS, WIDE, PARTIAL, DIVISOR, HEADROOM, PLACES] = [0, 1, 2, 3, 4, 5, 6];

/** Enqueues local operations on one device. */
export class GpuLocalOps {
  readonly #device: Device;
  readonly #modules = new Map<number, Module>();
  readonly #shape = new LaunchShape(LIMITS.THREADS);
  readonly #parameters = new ParameterBlock([PLACES + 1 + MAX_INPUTS]);

  constructor(device: Device) {
    this.#device = device;
  }

  /** Loading can wait for the GPU, so it comes before any work that waits for a peer. */
  load(type: ElementType, op: number): Module {
    const load = (): Module => loadBuiltin([this.#device], "schedule.cu", "combine", reductionArgs(type, op))[0]!;
    return this.#modules.getOrInsertComputed(reductionKey(type, op), load);
  }

  enqueue(localOp: LocalOp, stream: Stream): void {
    const { type, count, inputs, places, isWide, isPartial } = localOp;
    if (inputs === 1) {
      stream.copy(places[0]!, places[1]!, localOp.copiedBytes);
      return;
    }
    const parameters = this.#parameters;
    let wide = 0;
    let partial = 0;
    for (let place = 0; place <= MAX_INPUTS; place++) {
      parameters.set(PLACES + place, place <= inputs ? places[place]! : 0);
      if (place > inputs) continue;
      wide += isWide[place]! * 2 ** place;
      partial += isPartial[place]! * 2 ** place;
    }
    parameters.set(COUNT, count);
    parameters.set(INPUTS, inputs);
    parameters.set(WIDE, wide);
    parameters.set(PARTIAL, partial);
    parameters.set(DIVISOR, localOp.divisor);
    parameters.set(HEADROOM, localOp.headroom);
    this.#shape.gridX = Math.min(LIMITS.MAX_BLOCKS, Math.ceil((count * type.bytes) / (16 * LIMITS.THREADS)));
    this.load(type, localOp.op).launch(stream, this.#shape, parameters);
  }
}
