// Runs contenders in turn, size by size, and prints their times and ratios as Markdown.
import { formatBytes } from "../../src/core/size";
import { geometricMean, markdownTable, median } from "../support";
import { Contender, type Entry } from "./contender";

/** How long one contender runs before the next takes over, unless a single call is longer. */
const TURN_US = 3000;

interface Course {
  readonly title: string;
  readonly patterns: readonly string[];
  readonly sizes: readonly number[];
  /** How many turns each contender gets at each size. */
  readonly rounds: number;
  readonly minIterations: number;
}

export async function race(entries: readonly Entry[], folder: string, course: Course): Promise<void> {
  await using stack = new AsyncDisposableStack();
  const contenders = entries.map((entry) => stack.use(new Contender(entry)));
  for (const contender of contenders) await contender.start(folder);

  // Each ratio is the time of the fastest of `others` over ours, in the same round.
  const withRole = (role: Entry["role"]): number[] => entries.flatMap((entry, i) => (entry.role === role ? [i] : []));
  const rivals = [withRole("peer"), ...withRole("reference").map((i) => [i])].filter((others) => others.length > 0);
  const comparisons = withRole("bunccl").flatMap((ours) => rivals.map((others) => ({ ours, others })));
  const headings = comparisons.map(
    ({ ours, others }) => `${others.length > 1 ? "best peer" : entries[others[0]!]!.name} ÷ ${entries[ours]!.name}`,
  );

  for (const pattern of course.patterns) {
    console.log(`\n${pattern}, ${course.title}\n`);
    const print = markdownTable(["Size".padStart(9), ...entries.map(({ name }) => `${name}, µs`), ...headings]);

    const ratios: number[][] = [];
    for (const bytes of course.sizes) {
      const times = await timeAll(contenders, pattern, bytes, course);
      const medians = times.map(median);
      const row = comparisons.map(({ ours, others }) => {
        const fastest = others.reduce((a, b) => (medians[b]! < medians[a]! ? b : a));
        return median(times[ours]!.map((time, round) => times[fastest]![round]! / time));
      });
      ratios.push(row);
      print([
        formatBytes(bytes),
        ...medians.map((time) => String(Number(time.toPrecision(3)))),
        ...row.map((r) => r.toFixed(2)),
      ]);
    }
    const means = comparisons.map((_, i) => geometricMean(ratios.map((row) => row[i]!)));
    if (means.length > 0) print(["geo. mean", ...entries.map(() => ""), ...means.map((mean) => mean.toFixed(2))]);
  }
}

/** Each contender's microseconds per call, round by round. */
async function timeAll(contenders: Contender[], pattern: string, bytes: number, course: Course): Promise<number[][]> {
  const iterations: number[] = [];
  for (const contender of contenders) {
    const guess = await contender.time(pattern, bytes, Math.max(course.minIterations, bytes < 65536 ? 50 : 1));
    iterations.push(Math.max(course.minIterations, Math.min(5000, Math.round(TURN_US / guess))));
  }
  const times = contenders.map((): number[] => []);
  for (let round = 0; round < course.rounds; round++) {
    for (let turn = 0; turn < contenders.length; turn++) {
      const i = (round + turn) % contenders.length;
      times[i]!.push(await contenders[i]!.time(pattern, bytes, iterations[i]!));
    }
  }
  return times;
}
