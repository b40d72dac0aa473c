// What the jobs on each side say of one figure, and how far chance alone would set them apart.
import { median, spreadOf } from "../../core/stats";
import { largest, medianOfKnown } from "./series";

/** How often equal sweeps may show a regression. */
const FALSE_ALARMS = 0.01;
/** Barriers within this factor of one time show one placement. Between cores that share no cache, one takes several times as long. */
const ALIKE = 1.4;
/** In microseconds. The distance between cores does not explain a longer barrier. */
const LONGEST_PLACED = 1;
/** A copy that has become slower than this shows a change that somebody should hear of. */
const MOST_DRIFT = 1.4;

/** A run is also judged as a whole if it has so many figures, and so many more jobs than the two that any comparison needs. */
const [FEWEST_FIGURES, LEAST_FREEDOM] = [8, 2];

/** One job's measurement of a figure. */
export interface Reading {
  /** The same for all of that job's figures. */
  readonly job: string;
  readonly value: number;
  /** Within the job, as a part of the value. */
  readonly spread?: number | undefined;
  /** The times of a barrier, and of a plain copy in the same buffers, just then. */
  readonly barrier?: number | undefined;
  readonly copy?: number | undefined;
}

type Sides = readonly [before: readonly Reading[], after: readonly Reading[]];

export interface Estimate {
  readonly before: number;
  readonly after: number;
  /** One job's standard deviation, as a part of the value, and the factor that makes it the difference's. */
  readonly spread: number;
  readonly weight: number;
  /** The factor by which the ranks' placement, and the speed of the machine's memory, may set the two apart. */
  readonly leeway: number;
  /** Why the two may differ although nothing has changed. */
  readonly doubt: "placement" | "single jobs" | undefined;
  /** The jobs that were compared. */
  readonly sides: Sides;
}

const valuesOf = (side: readonly Reading[]): number[] => side.map(({ value }) => value);

export function estimate(all: Sides): Estimate {
  const alike = placedAlike(all);
  const [before, after] = alike ?? all;
  // One job may have been disturbed, and nothing beside it would show that.
  const sides: Sides = before.length > 1 && after.length > 1 ? [before, after] : all;
  const freedom = sides.flat().length - 2;
  // Jobs differ by more than the samples of one do, so those count only if there is nothing else.
  const spread = freedom > 0 ? pooledSpread(sides.map(valuesOf)) : largest(sides.flat().map(({ spread }) => spread));
  const hasMoved = !alike && all.flat().every(({ barrier }) => barrier);
  const barriers = hasMoved ? all.map((side) => median(side.map(({ barrier }) => barrier!))) : [1];
  const [near, far] = [Math.min(...barriers), Math.max(...barriers)];
  const [copyBefore, copyAfter] = [before, after].map((side) => medianOfKnown(side.map(({ copy }) => copy)));
  const drift = copyBefore && copyAfter ? Math.min(MOST_DRIFT, Math.max(1, copyAfter / copyBefore)) : 1;
  return {
    // Part of a barrier's time is the same in any placement, so a call that only moves lines between cores changes by more.
    leeway: drift * (far < LONGEST_PLACED ? (far / near) ** 2 : 1),
    before: median(valuesOf(before)),
    after: median(valuesOf(after)),
    spread,
    // Repeats do not average away what drifts between two sweeps. That is taken to be as large as the jobs' spread.
    weight: Math.sqrt(1 + 1 / before.length + 1 / after.length),
    doubt: hasMoved ? "placement" : freedom === 0 && spread > 0 ? "single jobs" : undefined,
    sides: [before, after],
  };
}

/**
 * The time that stands for a run: three quarters of the others have grown as much. Each time's own noise hardly moves that,
 * so it shows a change that none can alone. Its spread is that of whole jobs, since a slow job moves all its times together.
 */
export function estimateWhole<E extends Estimate>(times: readonly E[]): E | undefined {
  const jobs = ([0, 1] as const).map((side) => jobFactors(times, side)).filter(({ length }) => length > 0);
  if (times.length < FEWEST_FIGURES || jobs.flat().length - jobs.length < LEAST_FREEDOM) return undefined;
  const growthOf = ({ before, after, leeway }: E): number => after / before / leeway;
  return { ...times.toSorted((a, b) => growthOf(a) - growthOf(b))[times.length >> 2]!, spread: pooledSpread(jobs) };
}

/** For each job on one side, its times against those of the others there. */
function jobFactors(times: readonly Estimate[], side: 0 | 1): number[] {
  const factors = times.flatMap(({ sides, before, after }) =>
    sides[side].length > 1
      ? sides[side].map(({ job, value }) => ({ job, value: value / (side ? after : before) }))
      : [],
  );
  return Array.from(Map.groupBy(factors, ({ job }) => job).values(), (ofJob) => median(valuesOf(ofJob)));
}

function pooledSpread(groups: readonly (readonly number[])[]): number {
  const squares = groups.reduce((sum, group) => sum + (group.length - 1) * spreadOf(group) ** 2, 0);
  return Math.sqrt(squares / (groups.flat().length - groups.length));
}

/** A scheduler or a hypervisor moves ranks between near and far cores. These are the jobs of the placement that both sides saw most. */
function placedAlike([before, after]: Sides): Sides | undefined {
  const near = (side: readonly Reading[], time: number): Reading[] =>
    side.filter(({ barrier = Number.NaN }) => barrier <= time * ALIKE && time <= barrier * ALIKE);
  const pairs = ([a, b]: Sides): number => a.length * b.length;
  const best = after
    .map(({ barrier = Number.NaN }): Sides => [near(before, barrier), near(after, barrier)])
    .reduce((a, b) => (pairs(b) > pairs(a) ? b : a));
  return pairs(best) > 0 ? best : undefined;
}

/** By how many percent each figure of a run may grow, when `compared` figures are compared in all. */
export function limitsOf(ofRun: readonly Estimate[], compared: number, threshold: number): number[] {
  // The chance that any of n normal errors is this many standard deviations is under FALSE_ALARMS.
  const deviations = Math.sqrt(2 * Math.log(compared / FALSE_ALARMS));
  // A few jobs will agree on some figures by luck, so none is taken to be steadier than is usual in its run.
  const usual = median(ofRun.map(({ spread }) => spread));
  return ofRun.map(({ spread, weight, leeway }) => {
    const steady = Math.max(threshold, 100 * Math.expm1(deviations * weight * Math.max(spread, usual)));
    return steady + (leeway - 1) * (100 + steady);
  });
}
