// Runs as the lines of charts.

import { median } from "../../core/stats";
import { printable } from "../../topology/describe";
import type { LoadedRow, LoadedRun, LoadedTiming } from "../results/loaded";

export interface SeriesPoint {
  readonly size: number;
  readonly busbw: number | undefined;
  readonly time: number | undefined;
}

/** The rows of a run that differ only in size. */
export interface Series {
  readonly run: LoadedRun;
  /** What tells it from the others of its chart. */
  readonly label: string;
  readonly first: LoadedRow;
  readonly points: readonly SeriesPoint[];
}

export interface Chart {
  readonly title: string;
  readonly series: readonly Series[];
}

export function medianOfKnown(values: readonly (number | null | undefined)[]): number | undefined {
  const known = values.filter((value) => typeof value === "number");
  return known.length > 0 ? median(known) : undefined;
}

export const largest = (values: readonly (number | null | undefined)[]): number =>
  values.reduce<number>((most, value) => Math.max(most, value ?? 0), 0);

export const mainTiming = ({ outOfPlace, inPlace }: LoadedRow): LoadedTiming | undefined => outOfPlace ?? inPlace;

/** Names without the folders that all of them are in. */
export function shortNames(runs: readonly LoadedRun[]): Map<LoadedRun, string> {
  const paths = runs.map(({ name }) => name.split("/"));
  let shared = 0;
  while (paths.length > 0 && paths.every((path) => shared < path.length - 1 && path[shared] === paths[0]![shared]))
    shared++;
  return new Map(runs.map((run, i) => [run, printable(paths[i]!.slice(shared).join("/"))]));
}

export function marksOf({ wrongData, interrupted, stoppedEarly, sharedGpu, scale }: LoadedRun): string[] {
  const marks = {
    "wrong data": wrongData,
    interrupted,
    "stopped early": stoppedEarly,
    "shared GPU": sharedGpu,
    "scale model": scale !== undefined,
  };
  return Object.entries(marks).flatMap(([mark, applies]) => (applies ? [mark] : []));
}

const TRAITS: readonly ((row: LoadedRow) => string)[] = [
  ({ transport }) => transport,
  ({ type }) => type,
  ({ redop }) => (redop === "none" ? "" : redop),
  ({ root }) => (root < 0 ? "" : `root ${root}`),
];

export const traitsOf = (row: LoadedRow): string[] => TRAITS.map((trait) => trait(row));

/** One for each pattern. A scale model's figures are far smaller, so they get their own. */
export function chartsOf(runs: readonly LoadedRun[]): Chart[] {
  const names = shortNames(runs);
  const titleOf = ({ pattern, scale }: LoadedRun): string => `${pattern}${scale ? " on a scale model" : ""}`;
  const measured = runs.filter(({ rows }) => rows.some(({ size }) => size > 0));
  return [...Map.groupBy(measured, titleOf)].map(([title, runs]) => {
    const groups = runs.flatMap((run) => {
      const rows = run.rows.filter(({ size }) => size > 0);
      return [...Map.groupBy(rows, (row) => traitsOf(row).join("\0")).values()].map((rows) => ({ run, rows }));
    });
    const varying = TRAITS.filter((trait) => new Set(groups.map(({ rows }) => trait(rows[0]!))).size > 1);
    const series = groups.map(({ run, rows }): Series => {
      const traits = varying.map((trait) => trait(rows[0]!));
      const parts = runs.length > 1 || traits.length === 0 ? [names.get(run), ...traits] : traits;
      return { run, label: printable(parts.filter(Boolean).join(" · ")), first: rows[0]!, points: pointsOf(rows) };
    });
    return { title: printable(title), series };
  });
}

/** A size that was run again, as under -N, gets its median. */
function pointsOf(rows: readonly LoadedRow[]): SeriesPoint[] {
  return [...Map.groupBy(rows, ({ size }) => size)]
    .map(([size, rows]) => ({
      size,
      busbw: medianOfKnown(rows.map((row) => mainTiming(row)?.busbw)),
      time: medianOfKnown(rows.map((row) => mainTiming(row)?.time)),
    }))
    .sort((a, b) => a.size - b.size);
}
