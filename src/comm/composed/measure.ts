import { checkOptionNames, checkWhole } from "../../core/arguments";
import { mean, median } from "../../core/stats";
import { narrowed } from "../../plan/schedule/tasks";
import { RankSchedule } from "../../transport/schedule/rank-schedule";
import type { ProgramRunner } from "./runner";
import { ProgramTrial } from "./trial";

/** For `program.measure()`. Every rank passes the same, or all get a `mismatch`. */
export interface MeasureOptions {
  /** Runs that are not timed. The default is 2. */
  readonly warmups?: number;
  /** The default is 10. */
  readonly iterations?: number;
  /** Also times each step of the pipeline alone: the messages and sums that one chunk goes through together. */
  readonly steps?: boolean;
}

/** Microseconds on the slowest rank, over the iterations. */
export interface Statistics {
  readonly min: number;
  readonly median: number;
  readonly max: number;
  readonly mean: number;
}

/** The time of one run of a program, and with `steps`, of each step by itself, in order. */
export interface Measurement extends Statistics {
  readonly steps?: readonly Statistics[];
}

export function measureProgram(runner: ProgramRunner, options: MeasureOptions | undefined): Measurement {
  const { warmups = 2, iterations = 10, steps = false } = options ?? {};
  using trial = new ProgramTrial(runner, () => {
    checkOptionNames(options, ["warmups", "iterations", "steps"]);
    checkWhole("warmups", warmups, 0);
    checkWhole("iterations", iterations, 1);
    return `measure(${JSON.stringify({ warmups, iterations, steps: Boolean(steps) })})`;
  });
  const time = (rankSchedule: RankSchedule): Statistics => {
    for (let i = 0; i < warmups; i++) trial.run(rankSchedule);
    const own = Array.from({ length: iterations }, () => {
      trial.allGatherResults(() => {});
      const start = Bun.nanoseconds();
      trial.run(rankSchedule);
      return (Bun.nanoseconds() - start) / 1e3;
    });
    const all = trial.allGatherResults(() => own);
    const slowest = own.map((_, i) => Math.max(...all.map((times) => times[i]!))).sort((a, b) => a - b);
    return { min: slowest[0]!, median: median(slowest), max: slowest.at(-1)!, mean: mean(slowest) };
  };

  const { graph, rank, type, chunks } = runner.rankSchedule;
  const whole = time(runner.rankSchedule);
  if (!steps) return whole;
  const each = graph.schedule.phases.flatMap((phase, p) => {
    const stages = [...new Set(phase.steps.map(({ stage }) => stage))].sort((a, b) => a - b);
    return stages.map((stage) =>
      time(new RankSchedule(graph, rank, narrowed(graph.phases, p, stage)).cut(type, 0, 1, chunks)),
    );
  });
  return { ...whole, steps: each };
}
