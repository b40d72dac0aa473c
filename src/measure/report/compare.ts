// Holds runs against a baseline.

import { basename } from "node:path";
import { checkOptionNames } from "../../core/arguments";
import { show, usageError } from "../../core/error";
import { formatBytes } from "../../core/size";
import { median, spreadOf } from "../../core/stats";
import { printable, showCount } from "../../topology/describe";
import { hostsOf, type LoadedRow, type LoadedRun, type LoadedTiming } from "../results/loaded";
import { type Estimate, estimate, estimateWhole, limitsOf, type Reading } from "./noise";
import { largest, medianOfKnown, traitsOf } from "./series";

const DEFAULT_THRESHOLD = 10;

/** For `compareResults`. */
export interface CompareOptions {
  /** By how many percent a time may grow, however steady it is. The default is 10. */
  readonly threshold?: number | undefined;
}

/** One figure beside the baseline's. */
export interface Change {
  readonly run: LoadedRun;
  /** Such as "all_reduce nccl float sum, 64 MiB, in place" or "GPU 0 → GPU 1, latency". */
  readonly what: string;
  /** The rows behind it, which are none for a pair. */
  readonly rows: readonly LoadedRow[];
  readonly unit: "µs" | "GB/s";
  readonly before: number;
  readonly after: number;
  /** How much longer it takes, in percent. Half the bandwidth is 100. */
  readonly slowdown: number;
  /** The most that it may be: the threshold, or what the measured spread explains if that is more. */
  readonly limit: number;
  /** No job of the baseline had its ranks placed alike, or each side is one job. Either may be the whole cause. */
  readonly doubt: Estimate["doubt"];
}

type Difference = Omit<Change, "limit"> & Estimate;

/** Runs beside a baseline. It has `passed` if there are no regressions and no failures. */
export interface Comparison {
  readonly threshold: number;
  readonly baseline: readonly LoadedRun[];
  readonly changes: readonly Change[];
  /** The changes beyond their limits, worst first. A run that has none may be here as a whole. */
  readonly regressions: readonly Change[];
  /** What fails however fast it was: wrong data, a pair that stopped working, a run that ended early or is gone. */
  readonly failures: readonly { readonly run: LoadedRun; readonly reason: string }[];
  /** How many figures each side has that the other lacks. */
  readonly unmatched: { readonly runs: number; readonly baseline: number };
  readonly passed: boolean;
}

/** Only figures of one kind and one name are alike. */
interface Figure {
  readonly run: LoadedRun;
  readonly kind: string;
  readonly what: string;
  readonly row?: LoadedRow;
  readonly time?: number | null | undefined;
  readonly bandwidth?: number | null | undefined;
  readonly failed?: boolean;
  readonly timing?: LoadedTiming;
}

export const isRegression = (change: Change | undefined): boolean =>
  change !== undefined && change.slowdown > change.limit;

const keyOf = ({ kind, what }: Figure): string => `${kind}\0${what}`;
const seriesOf = ({ run, row, kind }: Figure): string =>
  `${row ? `${run.pattern} over ${row.transport}` : "pairs"} (${kind})`;
const stemOf = ({ name }: LoadedRun): string =>
  basename(name).replace(/(\.(json|log|out|txt|(job)?\d+))+(?=$| #)/i, "");
const setupOf = ({ env, members, helpers }: LoadedRun): string => JSON.stringify([env?.toSorted(), members, helpers]);

/** Matches like figures, and throws if there are none: a baseline that says nothing must not pass. */
export function compareResults(
  runs: readonly LoadedRun[],
  baseline: readonly LoadedRun[],
  options: CompareOptions = {},
): Comparison {
  checkOptionNames(options, ["threshold"]);
  const { threshold = DEFAULT_THRESHOLD } = options;
  if (!Number.isFinite(threshold) || threshold < 0)
    throw usageError(`The threshold must be a percentage, 0 or more, but got ${show(threshold)}.`);
  const [ofRuns, ofBaseline] = [runs.map(figuresOf), baseline.flatMap(figuresOf)];
  const earlier = Map.groupBy(ofBaseline, keyOf);
  const differences: Difference[] = [];
  const failures: { run: LoadedRun; reason: string }[] = [];
  const matched = new Set<string>();
  let alone = 0;
  for (const [i, run] of runs.entries()) {
    const own = Map.groupBy(ofRuns[i]!, keyOf);
    const peers = peersOf(run, new Set([...own.keys()].flatMap((key) => earlier.get(key)?.map((f) => f.run) ?? [])));
    for (const [key, figures] of own) {
      const before = earlier.get(key)?.filter((figure) => peers.includes(figure.run)) ?? [];
      const change = changeOf(before, figures);
      const broke = figures[0]!.failed && before.some(({ failed }) => !failed);
      if (change) differences.push(change);
      if (broke) failures.push({ run, reason: `${figures[0]!.what}: the pair failed, and worked in the baseline.` });
      if (change || broke) matched.add(key);
      else alone++;
    }
    if (run.wrongData) failures.push({ run, reason: "It got wrong data." });
  }
  if (matched.size === 0) {
    const kinds = (side: readonly Figure[]): string => {
      const examples = [...Map.groupBy(side, ({ kind }) => kind)];
      return (
        examples
          .map(([kind, [first]]) => `\n    ${printable(`${first!.what} (${kind})`)}`)
          .slice(0, 4)
          .join("") || " nothing"
      );
    };
    throw usageError(
      `No row is like one of the baseline's, so nothing was compared.\n  The runs have:${kinds(ofRuns.flat())}\n  The baseline has:${kinds(ofBaseline)}`,
    );
  }
  const missing = [...earlier].flatMap(([key, [figure]]) => (matched.has(key) ? [] : figure!.run));
  // A run that hangs at large sizes must not pass on its small ones.
  for (const run of runs.filter(({ interrupted, stoppedEarly }) => interrupted || stoppedEarly)) {
    const how = run.interrupted ? "was interrupted" : "stopped early";
    if (missing.some(({ pattern }) => pattern === run.pattern || run.rows.length === 0))
      failures.push({ run, reason: `It ${how}, and the baseline has rows that no run reached.` });
  }
  // One that fails before its first row may leave no file at all.
  const present = new Set(ofRuns.flat().map(seriesOf));
  for (const [series, [figure]] of Map.groupBy(ofBaseline, seriesOf))
    if (!present.has(series))
      failures.push({ run: figure!.run, reason: `The baseline has ${series}, and no run does.` });
  const changes = withLimits(differences, threshold);
  const regressions = changes.filter(isRegression);
  const wholes = withLimits(wholesOf(differences), threshold).filter(isRegression);
  regressions.push(...wholes.filter(({ run }) => !regressions.some((change) => change.run === run)));
  regressions.sort((a, b) => b.slowdown - a.slowdown);
  const passed = regressions.length + failures.length === 0;
  return {
    threshold,
    baseline,
    changes,
    regressions,
    failures,
    unmatched: { runs: alone, baseline: missing.length },
    passed,
  };
}

/** A sweep runs the same rows under several settings, so a namesake comes first, and then a run with the same. */
function peersOf(run: LoadedRun, alike: ReadonlySet<LoadedRun>): LoadedRun[] {
  const narrowed = [stemOf, setupOf].map((trait) => [...alike].filter((other) => trait(other) === trait(run)));
  return narrowed.find(({ length }) => length > 0) ?? [...alike];
}

function figuresOf(run: LoadedRun): Figure[] {
  const { pattern, ranks, memory, sharedGpu, scale, rows, matrix } = run;
  const kind = [
    ranks ? showCount(ranks, `${memory === "gpu" ? "GPU" : "host"} rank`) : "ranks not listed",
    ...(hostsOf(run).length > 1 ? [`${hostsOf(run).length} machines`] : []),
    ...(sharedGpu ? ["shared GPU"] : []),
    ...(scale ? [`scale 1:${scale}`] : []),
  ].join(", ");
  const ofRows = rows.flatMap((row) => {
    // nccl-tests prints an operator for sendrecv, which has none.
    const traits = traitsOf(pattern === "sendrecv" ? { ...row, redop: "none" } : row).filter(Boolean);
    return Object.entries({ "out of place": row.outOfPlace, "in place": row.inPlace }).flatMap(([place, timing]) => {
      const what = `${pattern} ${traits.join(" ")}, ${exactSize(row.size)}, ${place}`;
      return timing && row.size > 0
        ? [{ run, kind, what, row, timing, time: timing.time, bandwidth: timing.busbw }]
        : [];
    });
  });
  const ofPairs = (matrix?.pairs ?? []).flatMap(({ from, to, bandwidth, latency }) => {
    const pair = `${matrix!.labels[from]} → ${matrix!.labels[to]}`;
    return [
      { run, kind, what: pair, bandwidth, failed: !bandwidth },
      ...(latency === null ? [] : [{ run, kind, what: `${pair}, latency`, time: latency }]),
    ];
  });
  return [...ofRows, ...ofPairs];
}

/** In the largest unit only where that loses nothing. */
export function exactSize(bytes: number): string {
  const unit = 1024 ** Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return bytes % unit === 0 ? formatBytes(bytes) : `${bytes} B`;
}

/** By time where both have it, since a log rounds a small message's bandwidth to nothing. */
function changeOf(earlier: readonly Figure[], later: readonly Figure[]): Difference | undefined {
  const { run, what } = later[0]!;
  const rows = later.flatMap(({ row }) => row ?? []);
  for (const field of ["time", "bandwidth"] as const) {
    const sides = [readingsOf(earlier, field), readingsOf(later, field)] as const;
    if (sides.some(({ length }) => length === 0)) continue;
    const found = estimate(sides);
    const { before, after } = found;
    // Two decimals of less than 1 GB/s are too coarse to judge by.
    if (field === "bandwidth" && rows.length > 0 && Math.max(before, after) < 1) continue;
    const slowdown = Number((100 * ((field === "time" ? after / before : before / after) - 1)).toFixed(6));
    return { run, what, rows, unit: field === "time" ? "µs" : "GB/s", slowdown, ...found };
  }
  return undefined;
}

/** Each run's times together, if most of them can be held against jobs that were placed alike. */
function wholesOf(differences: readonly Difference[]): Difference[] {
  return [...Map.groupBy(differences, ({ run }) => run).values()].flatMap((ofRun) => {
    const times = ofRun.filter(({ rows, unit, doubt }) => rows.length > 0 && unit === "µs" && !doubt);
    const whole = 2 * times.length > ofRun.length ? estimateWhole(times) : undefined;
    return whole
      ? { ...whole, what: `${whole.what}, and three quarters of the run's ${times.length} times as much` }
      : [];
  });
}

/** One for each job. The cycles of -N are one job's. */
function readingsOf(figures: readonly Figure[], field: "time" | "bandwidth"): Reading[] {
  const known = figures.filter((figure) => figure[field]);
  return [...Map.groupBy(known, ({ run }) => run)].flatMap(([run, cycles]) => {
    const jobs = field === "time" ? cycles[0]!.timing?.jobs : undefined;
    return (jobs ?? [undefined]).flatMap((ofJob, job) => {
      if (jobs && !ofJob) return [];
      const timings = cycles.map(({ timing }) => (jobs ? timing?.jobs?.[job] : timing));
      const values = cycles.map((figure, i) => (jobs && timings[i]?.time) || figure[field]!);
      const spread = largest([spreadOf(values), timings[0]?.spread]);
      const beside = (name: "barrier" | "copy"): number | undefined =>
        medianOfKnown(timings.map((timing) => timing?.[name]));
      return {
        job: `${run.name} ${job}`,
        value: median(values),
        spread,
        barrier: beside("barrier"),
        copy: beside("copy"),
      };
    });
  });
}

function withLimits(differences: readonly Difference[], threshold: number): Change[] {
  return [...Map.groupBy(differences, ({ run }) => run).values()].flatMap((ofRun) => {
    const limits = limitsOf(ofRun, differences.length, threshold);
    return ofRun.map(({ spread: _s, weight: _w, leeway: _l, sides: _j, ...change }, i) => ({
      ...change,
      limit: limits[i]!,
    }));
  });
}
