// Times and verifies one case.
import { checkOptionNames, checkRank } from "../../core/arguments";
import { BuncclError, show, usageError } from "../../core/error";
import { KiB } from "../../core/size";
import { CALLS, mean, median, spreadOf } from "../../core/stats";
import { CASE_OPS, CASE_TYPES } from "./elements";
import { type Case, countFor, PATTERNS, sizeOf } from "./patterns";
import { Stopwatch } from "./stopwatch";
import { allGatherResults, type Subject } from "./subjects";

/** How the processes' times become one, in the order of nccl-tests' `-a`. */
export const AVERAGES = ["first", "mean", "min", "max"] as const;
/** What follows each call, in the order of its `-z`. With `"apart"`, the barrier follows each iteration, untimed. */
export const BLOCKINGS = ["nothing", "barrier", "wait", "apart"] as const;
/** A shorter message stays in the cache that its core has to itself. */
const LONG_BYTES = 256 * KiB;
const COUNTS = ["iterations", "warmups", "checks", "calls", "graphLaunches", "unalign"] as const;

/** How a case is timed and verified. Every process of a subject passes the same. */
export interface Effort {
  /**
   * Exactly this many are timed, in a row. By default the time is the median of up to 7 samples, each of 20 iterations or
   * about 2 ms, whichever is longer. A graph, and iterations that are timed by themselves, take 20.
   */
  readonly iterations?: number | undefined;
  /** Iterations that are not timed. The default is 1. */
  readonly warmups?: number;
  /** How many times the result is verified, in runs that are not timed. The default is 1. */
  readonly checks?: number;
  /** The calls of one iteration, which NCCL gets as a group. The default is 1. */
  readonly calls?: number;
  readonly blocking?: (typeof BLOCKINGS)[number];
  /** The default is the slowest. */
  readonly average?: (typeof AVERAGES)[number];
  /** If above 0, the iterations are captured in a graph, which is launched this many times. */
  readonly graphLaunches?: number;
  /** Also times each iteration by itself. */
  readonly samples?: boolean;
  /** Shifts the buffers by this many elements. */
  readonly unalign?: number;
}

/** Times are in microseconds for one call, and bandwidths in GB/s. */
export interface Timing {
  readonly microseconds: number;
  /** Until the call returned, which on a GPU is before its work has finished. */
  readonly cpuMicroseconds: number;
  readonly algorithmBandwidth: number;
  readonly busBandwidth: number;
  /** The samples' standard deviation, as a part of the time. Undefined if there was only one. */
  readonly spread?: number | undefined;
  /** Beside samples on the host, the time of a barrier. It shows how far apart the ranks' cores were just then. */
  readonly barrier?: number | undefined;
  /** Beside that, for a long message, the time of a plain copy in its buffers. It shows how fast the caches and memory were. */
  readonly copy?: number | undefined;
  /** Wrong elements over all ranks. Undefined if the results were not checked. */
  readonly wrong: number | undefined;
  /** Each iteration alone, after a barrier, on the slowest rank. */
  readonly samples?: readonly number[] | undefined;
}

/** A case with its results, as one line of nccl-tests' table. `bytes` is that table's size. */
export interface Row extends Case {
  readonly bytes: number;
  readonly transport: string;
  readonly algorithm: string;
  readonly outOfPlace: Timing;
  /** A pattern with no form in place is timed a second time, and not checked again. */
  readonly inPlace: Timing;
}

/** Why a subject cannot run a case, or undefined if it can. Every process gets the same answer. */
export function objectionTo(
  { backend, timingGroup }: Subject,
  testCase: Case,
  effort: Effort = {},
): string | undefined {
  const { pattern, dtype, count, op = "sum", root = 0 } = testCase;
  const inGraph = Boolean(effort.graphLaunches);
  return allGatherResults(timingGroup, () => {
    for (const [value, known] of [
      [pattern, Object.keys(PATTERNS)],
      [dtype, CASE_TYPES],
      [op, CASE_OPS],
    ] as [string, readonly string[]][])
      if (!known.includes(value)) throw usageError(`${show(value)} is not one of: ${known.join(", ")}.`);
    if (!(Number.isSafeInteger(count) && count >= 0))
      throw usageError(`count must be a whole number, not ${show(count)}.`);
    for (const name of COUNTS) {
      const [value = 1, least] = [effort[name], Number(name === "iterations" || name === "calls")];
      if (!(Number.isSafeInteger(value) && value >= least))
        throw usageError(`${name} must be a whole number, ${least} or more, not ${show(value)}.`);
    }
    checkOptionNames(effort, [...COUNTS, "blocking", "average", "samples"]);
    checkRank("The root", root, backend.size);
    if (inGraph && backend.devices.length === 0) return "Graphs are for GPUs.";
    return PATTERNS[pattern].objection?.(testCase, backend) ?? backend.objection(testCase, inGraph);
  }).find(Boolean);
}

/**
 * Times and verifies one case, out of place and in place. Every process of the subject calls it, and gets the same row.
 * It throws `unavailable` in all of them if the subject cannot run the case, or the buffers do not fit.
 *
 * @example measure(communicatorSubject(comm), { pattern: "pingpong", dtype: "uint8", count: 8 }, { samples: true });
 */
export function measure(subject: Subject, testCase: Case, effort: Effort = {}): Row {
  const { backend } = subject;
  const objection = objectionTo(subject, testCase, effort);
  if (objection)
    throw new BuncclError("unavailable", `${testCase.pattern} cannot run over ${backend.transport}. ${objection}`);
  const outOfPlace = timing(subject, testCase, effort, false);
  const inPlace = hasInPlace(subject, testCase)
    ? timing(subject, testCase, effort, true)
    : timing(subject, testCase, { ...effort, checks: 0 }, false);
  const [bytes, algorithm] = [sizeOf(testCase, backend.size), backend.algorithm(testCase)];
  return { ...testCase, bytes, transport: backend.transport, algorithm, outOfPlace, inPlace };
}

/** Makes calls of a few short lengths, so that connections are open and the JIT has compiled them before any is timed. */
export function warmUp(subject: Subject, testCase: Omit<Case, "count">, milliseconds = 300): void {
  const { pattern, dtype } = testCase;
  const { size } = subject.backend;
  for (const bytes of [16, KiB, 64 * KiB]) {
    const sized = {
      ...testCase,
      count: countFor(pattern, dtype, bytes * (PATTERNS[pattern].inBlocks ? size : 1), size),
    };
    for (const inPlace of hasInPlace(subject, sized) ? [false, true] : [false]) {
      using stopwatch = new Stopwatch(subject, sized, { calls: 1 }, inPlace);
      // The first call may connect, and does not count.
      stopwatch.time(1);
      for (let calls = 1, spent = 0; calls <= 4096 && spent < (1000 * milliseconds) / 6; calls *= 2)
        spent += stopwatch.time(calls)[0];
      // Samples on the host come with a barrier's time. A slow barrier does not wait for the JIT.
      const isHost = milliseconds > 0 && subject.backend.devices.length === 0;
      for (let round = 0; isHost && round < 2; round++) if (stopwatch.timeBarrier() > 100) break;
    }
  }
}

function hasInPlace({ backend }: Subject, testCase: Case): boolean {
  const { overlay } = PATTERNS[testCase.pattern].role(testCase, backend.ranks[0]!, backend);
  return overlay !== undefined && !backend.needsSeparateBuffers?.(testCase);
}

export const isSampled = ({ iterations, graphLaunches, blocking }: Effort): boolean =>
  iterations === undefined && !graphLaunches && blocking !== "apart";

/** One half of a row. */
export function timing(subject: Subject, testCase: Case, effort: Effort, inPlace: boolean): Timing {
  const { iterations = CALLS, warmups = 1, checks = 1, calls = 1, graphLaunches = 0, blocking } = effort;
  const { backend } = subject;
  const { returns, algorithmFactor, busFactor } = PATTERNS[testCase.pattern];
  const perCall = (microseconds: number): number => microseconds / calls / (returns ? 2 : 1);

  using stopwatch = new Stopwatch(subject, testCase, effort, inPlace);
  stopwatch.time(warmups);
  const apart = effort.samples || blocking === "apart" ? stopwatch.timeEach(iterations) : [];
  const timeLaps = (): (readonly number[])[] => {
    if (graphLaunches > 0)
      return [stopwatch.timeGraph(iterations, graphLaunches).map((time) => time / iterations / graphLaunches)];
    if (blocking === "apart") return [[0, 1].map((which) => mean(apart.map((times) => times[which]!)))];
    return isSampled(effort)
      ? stopwatch.sample(iterations)
      : [stopwatch.time(iterations).map((time) => time / iterations)];
  };
  const laps = timeLaps();
  const barrier = isSampled(effort) && backend.devices.length === 0 ? stopwatch.timeBarrier() : undefined;
  const bytes = sizeOf(testCase, backend.size);
  const copy = barrier !== undefined && bytes >= LONG_BYTES ? stopwatch.timeCopy(bytes) : undefined;
  const [totals, cpus] = [0, 1].map((which) => laps.map((lap) => lap[which]!));
  let wrong: number | undefined;
  for (let pass = 0; pass < checks; pass++) wrong = (wrong ?? 0) + stopwatch.check();

  const microseconds = perCall(median(totals!));
  const algorithmBandwidth = (bytes * (algorithmFactor?.(testCase, backend) ?? 1)) / microseconds / 1e3;
  return {
    microseconds,
    cpuMicroseconds: perCall(median(cpus!)),
    spread: laps.length > 1 ? spreadOf(totals!) : undefined,
    algorithmBandwidth,
    busBandwidth: algorithmBandwidth * (busFactor?.(testCase, backend) ?? 1),
    barrier,
    copy,
    wrong,
    samples: effort.samples ? apart.map(([time]) => perCall(time!)) : undefined,
  };
}
