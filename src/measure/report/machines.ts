// The topologies that runs were on.
import { drawTopology } from "../../topology/picture";
import { gpusOf } from "../../topology/topology";
import type { LoadedRun } from "../results/loaded";

/** A larger picture takes long to lay out, and shows little on a page. */
export const MAX_DRAWN_GPUS = 64;

export interface DrawnMachine {
  readonly runs: readonly LoadedRun[];
  /** Undefined if it is too large. */
  readonly svg: string | undefined;
}

/** Each once, however many runs have it. */
export async function drawMachines(all: readonly LoadedRun[]): Promise<DrawnMachine[]> {
  const described = all.filter(({ topology }) => topology);
  const machines: DrawnMachine[] = [];
  for (const runs of Map.groupBy(described, ({ topology }) => JSON.stringify(topology)).values()) {
    const topology = runs[0]!.topology!;
    machines.push({ runs, svg: gpusOf(topology).length <= MAX_DRAWN_GPUS ? await drawTopology(topology) : undefined });
  }
  return machines;
}
