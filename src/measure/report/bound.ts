// The bus bandwidth that a run's links allow.
import { BuncclError } from "../../core/error";
import type { Planner } from "../../plan/planner";
import { COLLECTIVES } from "../../plan/schedule/format";
import { busFactorOf } from "../timing/patterns";
import type { Chart, Series } from "./series";

/** Up to here a plan takes a second at most. */
const MAX_BOUNDED_GPUS = 32;

export interface Bounds {
  /** In GB/s. */
  readonly known: ReadonlyMap<Series, number>;
  /** Why a run that has a topology has no bound. */
  readonly notes: ReadonlyMap<Series, string>;
}

export async function findBounds(charts: readonly Chart[]): Promise<Bounds> {
  const planners = new Map<string, Planner>();
  const [known, notes] = [new Map<Series, number>(), new Map<Series, string>()];
  for (const series of charts.flatMap(({ series }) => series)) {
    const { topology, members, helpers = [], pattern, scale, memory, sharedGpu, ranks } = series.run;
    const collective = COLLECTIVES.find((name) => name === pattern);
    // Ranks on the host, or on one GPU, do not use the topology's links unless those are modelled.
    const usesLinks = scale !== undefined || (memory === "gpu" && !sharedGpu);
    if (!topology || !members || !collective || !usesLinks || members.length !== ranks || ranks < 2) continue;
    if (members.length + helpers.length > MAX_BOUNDED_GPUS) {
      notes.set(series, `A report plans for ${MAX_BOUNDED_GPUS} GPUs at most. For more, use bunccl plan.`);
      continue;
    }
    try {
      const key = JSON.stringify(topology);
      if (!planners.has(key)) planners.set(key, await (await import("../../plan/planner")).Planner.open(topology));
      const { bound } = planners.get(key)!.plan(collective, { members, helpers, root: members[series.first.root] });
      known.set(series, (bound * busFactorOf(collective, ranks)) / (scale ?? 1));
    } catch (error) {
      if (!(error instanceof BuncclError)) throw error;
      notes.set(series, error.message);
    }
  }
  return { known, notes };
}
