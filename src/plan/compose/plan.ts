// A composed program with no job running: lowered, verified and simulated on a topology.
import { usageError } from "../../core/error";
import { gpusOf, type Topology } from "../../topology/topology";
import { isMessage, receiverOf, type Schedule, senderOf } from "../schedule/format";
import { scratchBytes } from "../schedule/pieces";
import { GPU_PACE, TaskGraph } from "../schedule/tasks";
import { verify } from "../schedule/verify";
import { type LinkLoad, simulate } from "../time/simulate";
import { chooseShape, type ShapeOptions } from "./choose";
import type { Draft, Span } from "./draft";
import { Factoring, type Shape } from "./factor";
import { Lowering } from "./lower";

/** For `planComposed`. Whatever is left out of the shape is chosen from the topology. */
export interface ComposedPlanOptions extends ShapeOptions {
  /** Each rank's GPU. The default is the topology's first. */
  readonly gpus?: readonly number[];
  /** The default is 4. */
  readonly elementBytes?: number;
}

/** A program's shape, its verified schedule, and the time and link loads that the simulator predicts. */
export interface ComposedPlan extends Shape {
  readonly pipeline: number;
  /** How many rounds one chunk takes. */
  readonly stages: number;
  /** For each level of the hierarchy, its messages for each chunk, and the bytes of all chunks. */
  readonly levels: readonly { readonly messages: number; readonly bytes: number }[];
  /** The most that any rank needs, in bytes. */
  readonly scratch: number;
  readonly microseconds: number;
  readonly loads: readonly LinkLoad[];
  readonly schedule: Schedule;
}

/**
 * Lowers, verifies and simulates a program, with no job running. It throws `usage` if the shape does not fit the ranks.
 *
 * @example planComposed(new Draft(16).add("broadcast", new Span("input", n), new Span("output", n)), topology);
 */
export function planComposed(draft: Draft<Span>, topology: Topology, options: ComposedPlanOptions = {}): ComposedPlan {
  const { parsePlanOptions } = require("./options") as typeof import("./options");
  const { gpus = gpusOf(topology).slice(0, draft.size), elementBytes = 4, ...given } = parsePlanOptions(options);
  if (gpus.length !== draft.size)
    throw usageError(`The program is for ${draft.size} ranks, but there are ${gpus.length} GPUs.`);
  const setting = { topology, gpus, elementBytes, pace: GPU_PACE };
  const { shape, schedule } = chooseShape(new Lowering(draft.primitives, gpus), given, setting);
  verify(schedule);
  const pipeline =
    given.pipeline ?? new TaskGraph(schedule, { widening: 1, rank: 0 }).pipelineFor(elementBytes, GPU_PACE);
  const size = { count: 1, elementBytes, chunks: pipeline };
  const { microseconds, links: loads } = simulate(schedule, topology, size);

  const factoring = new Factoring(shape);
  const levels = shape.hierarchy.map(() => ({ messages: 0, bytes: 0 }));
  let stages = 0;
  for (const phase of schedule.phases) {
    stages += phase.steps.reduce((most, { stage }) => Math.max(most, stage + 1), 0);
    for (const step of phase.steps) {
      if (!isMessage(phase, step)) continue;
      const level = levels[factoring.levelBetween(senderOf(phase, step), receiverOf(phase, step))]!;
      level.messages++;
      level.bytes += step.length * elementBytes;
    }
  }
  return { ...shape, pipeline, stages, levels, scratch: scratchBytes(schedule, size), microseconds, loads, schedule };
}
