// Fills in what the author of a program left open.
import { BuncclError, orError, usageError } from "../../core/error";
import { gpuId, type Topology } from "../../topology/topology";
import type { Schedule } from "../schedule/format";
import { type Pace, TaskGraph } from "../schedule/tasks";
import { simulate } from "../time/simulate";
import { checkReach, checkShapeFits, type Shape } from "./factor";
import type { Lowering } from "./lower";

export interface ShapeOptions extends Partial<Shape> {
  /** How many chunks each range is cut into. */
  readonly pipeline?: number;
}

interface Setting {
  readonly topology: Topology;
  readonly gpus: readonly number[];
  /** A number for each rank's machine, if a job is running. */
  readonly machines?: readonly number[];
  readonly elementBytes: number;
  readonly pace: Pace;
}

/** A shape with more messages than this for each chunk is not simulated. It is taken only if all have that many. */
const MAX_SIMULATED_MESSAGES = 20_000;
const MAX_SIMULATED_CHUNKS = 8;
/** Stripes and rings cost steps, so they must gain this much. */
const MARGIN = 1.02;

/** Simulates the program with and without stripes and a ring, and lowers it in the quickest shape. */
export function chooseShape(
  lowering: Lowering,
  given: ShapeOptions,
  setting: Setting,
): { shape: Shape; schedule: Schedule } {
  const { topology, gpus, elementBytes, pace } = setting;
  const size = gpus.length;
  const hierarchy = given.hierarchy ?? hierarchyOf(setting, given.transports?.length);
  checkShapeFits({ ...given, hierarchy }, size);
  const transports = given.transports ?? hierarchy.map(() => "auto");
  checkReach({ hierarchy, transports }, setting.machines ?? machinesOf(setting));
  const groups = hierarchy.find((factor) => factor > 1) ?? 1;
  const choices = (named: number | undefined, most: number): number[] => (named ? [named] : [...new Set([1, most])]);
  const shapes = choices(given.stripes, size / groups).flatMap((stripes) =>
    choices(given.ring, groups > 2 ? groups : 1).map((ring): Shape => ({ hierarchy, transports, stripes, ring })),
  );
  const affordable = shapes.filter(({ stripes }) => lowering.messagesWith(stripes) <= MAX_SIMULATED_MESSAGES);
  if (affordable.length < 2) return { shape: shapes[0]!, schedule: lowering.lower(shapes[0]!) };

  const tried = affordable.flatMap((shape, i) => {
    // Stripes cut ranges finer, which can leave no way to cut those that overlap alike.
    const schedule = i === 0 ? lowering.lower(shape) : orError(() => lowering.lower(shape));
    if (schedule instanceof BuncclError) return [];
    const pipeline =
      given.pipeline ?? new TaskGraph(schedule, { widening: 1, rank: 0 }).pipelineFor(elementBytes, pace);
    const timeWith = (chunks: number): number =>
      simulate(schedule, topology, { count: 1, elementBytes, chunks, model: { message: 0 } }).microseconds;
    // Filling the pipeline takes a time that falls as 1 / chunks, so two shallow runs tell what a deep one takes.
    const chunks = Math.min(pipeline, MAX_SIMULATED_CHUNKS);
    const time = timeWith(chunks);
    const filling = chunks < pipeline ? Math.max(0, timeWith(chunks / 2) - time) : 0;
    return { shape, schedule, time: time - filling * (1 - chunks / pipeline) };
  });
  return tried.reduce((best, next) => (next.time * MARGIN < best.time ? next : best));
}

/** Machines and then their ranks, if each machine has as many and they are consecutive. Otherwise it is flat. */
function hierarchyOf(setting: Setting, levels: number | undefined): number[] {
  const { gpus } = setting;
  const machines = machinesOf(setting);
  const count = new Set(machines).size;
  const each = gpus.length / count;
  const isRegular =
    Number.isInteger(each) && machines.every((machine, rank) => machine === machines[rank - (rank % each)]);
  if (levels === 1 || (levels === undefined && !(isRegular && count > 1 && each > 1))) return [gpus.length];
  if (isRegular && (levels ?? 2) === 2) return [count, each];
  throw usageError(`transports lists ${levels} levels, which the ranks' machines do not give. Name the hierarchy too.`);
}

function machinesOf({ topology, gpus, machines }: Setting): number[] {
  const described = new Map(topology.nodes.map(({ id, machine }) => [id, machine]));
  return gpus.map((gpu, rank) => described.get(gpuId(gpu)) ?? machines?.[rank] ?? 0);
}
