// Times the direct path against the plans, since hardware does not always deliver what its links promise.
import { Call, collectiveNamed, GATHERS, ON_GPU, SCATTERS } from "../../core/call";
import { elementType } from "../../core/element";
import type { Steps } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/array";
import { isPerMember } from "../../plan/lower";
import { COLLECTIVES, type Collective } from "../../plan/schedule/format";
import { RING_BYTES } from "../../plan/schedule/tasks";
import type { RankBuffers } from "../../transport/transport";
import { LARGE_BYTES } from "./chooser";
import type { PlanCatalog, RunnablePlan } from "./plan-catalog";

/** It holds from `bytes` up to the next range. Times are in microseconds. */
interface MeasuredRange {
  readonly bytes: number;
  readonly direct: number;
  /** The plan that won, if one did. */
  readonly planned?: { readonly trees: number; readonly depth: number; readonly microseconds: number } | undefined;
}

export type Tuning = { readonly [C in Collective]?: readonly MeasuredRange[] | undefined };

/** The microseconds that each of some calls in a row takes on the slowest rank. Every rank gets the same answer. */
type TimeCalls = (call: Call, plan: RunnablePlan | undefined, calls: number) => Steps<number>;

/** Each member lends this much GPU memory to the trials. */
export const TRIAL_BYTES = 64 * MiB;
export const NO_ROOM = `Plans need ${formatBytes(RING_BYTES)} free on each GPU, and timing them ${formatBytes(TRIAL_BYTES)} more on each member. One is too full, so all calls go direct.`;
const MAX_TIMED = 5;
/** More trees must gain this much, so that noise does not keep a path that adds nothing. */
const MARGIN = 1.03;
/** Once one call takes this long, larger ones would show nothing new. */
const LONG_MICROSECONDS = 10_000;

/** The plans worth timing: a few, from the smallest to the largest. */
function contenders(catalog: PlanCatalog, collective: Collective): RunnablePlan[] {
  const useful = catalog
    .plansFor(collective, 0)
    .candidates.filter(({ helpers }) => helpers.length > 0 || !catalog.isEven);
  if (useful.length <= MAX_TIMED) return useful;
  return Array.from({ length: MAX_TIMED }, (_, i) => useful[Math.round((i * (useful.length - 1)) / (MAX_TIMED - 1))]!);
}

export const hasContenders = (catalog: PlanCatalog): boolean =>
  COLLECTIVES.some((name) => contenders(catalog, name).length > 0);

export function* measurePlans(catalog: PlanCatalog, stopwatch: TimeCalls): Steps<Tuning> {
  const size = catalog.options.members.length;
  const float32 = elementType("float32");
  function* time(call: Call, plan?: RunnablePlan): Steps<number> {
    yield* stopwatch(call, plan, 1);
    let best = yield* stopwatch(call, plan, 1);
    const calls = Math.min(8, Math.floor(LONG_MICROSECONDS / best));
    for (let round = 0; round < 2 && calls > 1; round++) best = Math.min(best, yield* stopwatch(call, plan, calls));
    return Number(best.toPrecision(3));
  }

  const tuning: Partial<Record<Collective, MeasuredRange[]>> = {};
  for (const collective of COLLECTIVES) {
    const plans = contenders(catalog, collective);
    for (let bytes = LARGE_BYTES, slowest = 0; plans.length > 0 && bytes <= TRIAL_BYTES; bytes *= 4) {
      if (slowest > LONG_MICROSECONDS) break;
      const count = Math.floor(bytes / float32.bytes / (isPerMember(collective) ? size : 1));
      const call = new Call(size).set(collectiveNamed(collective), float32, count);
      call.flags = ON_GPU;
      let range: MeasuredRange = { bytes, direct: yield* time(call) };
      for (const plan of plans) {
        const microseconds = yield* time(call, plan);
        if (microseconds * MARGIN < (range.planned?.microseconds ?? range.direct))
          range = { ...range, planned: { trees: plan.trees.length, depth: plan.depth, microseconds } };
        slowest = Math.max(slowest, microseconds, range.direct);
      }
      tuning[collective] = [...(tuning[collective] ?? []), range];
    }
  }
  return tuning;
}

/** Points a rank's buffers at its trial memory, for a call in place. */
export function bindTrial(buffers: RankBuffers, call: Call, rank: number, memory: DeviceArray): RankBuffers {
  buffers.input = buffers.output = memory;
  buffers.inputAddress = memory.address + (call.has(GATHERS) ? rank * call.bytes : 0);
  buffers.outputAddress = memory.address + (call.has(SCATTERS) ? rank * call.bytes : 0);
  buffers.stream = memory.device.stream;
  return buffers;
}
