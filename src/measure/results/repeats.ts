// A sweep repeats each run as separate jobs, with a file for each.
import type { LoadedRun, LoadedTiming } from "./loaded";

const JOB_FILE = /(\.job\d+)?\.json(\.\d+)?$/;

/** Jobs count from 1. */
export const fileOfJob = (name: string, job: number): string => `${name}${job > 1 ? `.job${job}` : ""}.json`;

/** Makes one run of each run's jobs. A job that went wrong stays by itself, to be seen. */
export function joinRepeats(runs: readonly LoadedRun[]): LoadedRun[] {
  const isLater = ({ name }: LoadedRun): boolean => Boolean(JOB_FILE.exec(name)?.[1]);
  const groups = Map.groupBy(runs, (run) => {
    const cases = run.rows.map(({ size, type, redop, root, transport }) => [size, type, redop, root, transport]);
    return run.interrupted || run.wrongData ? run : JSON.stringify([run.name.replace(JOB_FILE, ""), run.ranks, cases]);
  });
  return [...groups.values()].flatMap((jobs) => {
    if (jobs.length === 1 || !jobs.some(isLater)) return jobs;
    const first = jobs.find((job) => !isLater(job)) ?? jobs[0]!;
    const rows = first.rows.map((row, i) => ({
      ...row,
      outOfPlace: medianJob(jobs.map(({ rows }) => rows[i]!.outOfPlace)),
      inPlace: medianJob(jobs.map(({ rows }) => rows[i]!.inPlace)),
    }));
    return { ...first, rows, notes: [...new Set(jobs.flatMap(({ notes }) => notes))] };
  });
}

function medianJob(timings: readonly (LoadedTiming | undefined)[]): LoadedTiming | undefined {
  const sorted = timings.flatMap((timing) => (timing?.time ? timing : [])).sort((a, b) => a.time! - b.time!);
  if (sorted.length === 0) return timings[0];
  return { ...sorted[(sorted.length - 1) >> 1]!, jobs: timings.map((timing) => (timing?.time ? timing : undefined)) };
}
