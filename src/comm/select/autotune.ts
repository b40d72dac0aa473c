// Times the direct path against the plans, since hardware does not always deliver what its links promise.
import { Call, collectiveNamed, GATHERS, ON_GPU, SCATTERS } from "../../core/call";
import { elementType } from "../../core/element";
import type { Steps } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import { takeTurns } from "../../core/stats";
import { DeviceArray } from "../../cuda/internal";
import { isPerMember } from "../../plan/lower";
import { COLLECTIVES, type Collective } from "../../plan/schedule/format";
import { RING_BYTES } from "../../plan/schedule/tasks";
import { RankBuffers, type Transport } from "../../transport/transport";
import type { PlanCatalog, RunnablePlan } from "./plan-catalog";
import { LARGE_BYTES } from "./policy";
import type { Ranks } from "./ranks";

/** It holds from `bytes` up to the next range. Times are in microseconds. */
interface MeasuredRange {
  readonly bytes: number;
  readonly direct: number;
  /** The plan that won, if one did. */
  readonly planned?: { readonly trees: number; readonly depth: number; readonly microseconds: number } | undefined;
}

export type Tuning = { readonly [C in Collective]?: readonly MeasuredRange[] | undefined };

/** The direct path has no plan. */
type TransportOf<B> = (call: Call, plan?: RunnablePlan) => Transport<B>;

/** Each member lends this much GPU memory to the trials. */
const TRIAL_BYTES = 64 * MiB;
export const NO_ROOM = `Plans need ${formatBytes(RING_BYTES)} free on each GPU, and timing them ${formatBytes(TRIAL_BYTES)} more on each member. One is too full, so all calls go direct.`;
const MAX_TIMED = 5;
/** More trees must gain this much, so that noise does not keep a path that adds nothing. */
const MARGIN = 1.03;
/** Once one call takes this long, larger ones would show nothing new. */
const LONG_MICROSECONDS = 10_000;
/** A job waits for this in its first large call. */
const EFFORT = { turns: 3, longestTurn: 4000 };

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

/** The stored times of the plans against the direct path, which `direct` stands for. If there are none, it takes them. */
export function* tunePlans<B>(
  ranks: Ranks<B>,
  catalog: PlanCatalog,
  direct: string,
  transportOf: TransportOf<B>,
): Steps<Tuning> {
  if (!hasContenders(catalog)) return {};
  const { TuningFile } = require("./cache") as typeof import("./cache");
  const file = ranks.isLeader ? TuningFile.ofPaths(catalog, ranks.planKey(direct)) : undefined;
  const [stored] = yield* ranks.allGatherResults(() => file?.load());
  if (stored) return stored;
  const measured = yield* measurePlans(ranks, catalog, transportOf);
  return (yield* ranks.allGatherResults(() => file?.store(measured)))[0]!;
}

function* measurePlans<B>(ranks: Ranks<B>, catalog: PlanCatalog, transportOf: TransportOf<B>): Steps<Tuning> {
  using owned = new DisposableStack();
  const memories = new Map<number, DeviceArray>();
  yield* ranks.allGatherResults(() => {
    for (const [rank, device] of ranks.devices) memories.set(rank, owned.use(DeviceArray.scratch(device, TRIAL_BYTES)));
  });
  const float32 = elementType("float32");
  const tuning: Partial<Record<Collective, MeasuredRange[]>> = {};
  for (const collective of COLLECTIVES) {
    const plans = contenders(catalog, collective);
    for (let bytes = LARGE_BYTES; plans.length > 0 && bytes <= TRIAL_BYTES; bytes *= 4) {
      const count = Math.floor(bytes / float32.bytes / (isPerMember(collective) ? ranks.size : 1));
      const call = new Call(ranks.size).set(collectiveNamed(collective), float32, count);
      call.flags = ON_GPU;
      const buffers = Array.from(memories, ([rank, memory]) => inPlace(call, rank, memory));
      function* time(plan: RunnablePlan | undefined, calls: number): Steps<number> {
        const start = Bun.nanoseconds();
        yield* ranks.repeat(transportOf(call, plan), call, buffers, calls);
        const microseconds = (Bun.nanoseconds() - start) / 1e3;
        return Math.max(...(yield* ranks.allGatherResults(() => microseconds)));
      }
      const times = (yield* takeTurns([undefined, ...plans], time, EFFORT)).map((each) => Number(each.toPrecision(3)));
      let range: MeasuredRange = { bytes, direct: times[0]! };
      for (const [i, { trees, depth }] of plans.entries()) {
        const microseconds = times[i + 1]!;
        if (microseconds * MARGIN < (range.planned?.microseconds ?? range.direct))
          range = { ...range, planned: { trees: trees.length, depth, microseconds } };
      }
      tuning[collective] = [...(tuning[collective] ?? []), range];
      if (Math.max(...times) > LONG_MICROSECONDS) break;
    }
  }
  return tuning;
}

function inPlace(call: Call, rank: number, memory: DeviceArray): RankBuffers {
  const buffers = new RankBuffers();
  buffers.input = buffers.output = memory;
  buffers.inputAddress = memory.address + (call.has(GATHERS) ? rank * call.bytes : 0);
  buffers.outputAddress = memory.address + (call.has(SCATTERS) ? rank * call.bytes : 0);
  buffers.stream = memory.device.stream;
  return buffers;
}
