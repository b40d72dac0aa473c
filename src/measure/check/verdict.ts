// What became of a path, from how its command ended and from the results that it left.
import { formatBytes } from "../../core/size";
import { EXIT_STATUS, UNSUITED } from "../bench/options";
import { hasWrongData, type LoadedRun } from "../results/loaded";
import type { Ending } from "../sweep/runner";
import type { Path } from "./paths";

export interface PathVerdict {
  readonly path: Path;
  readonly outcome: "ok" | "skipped" | "FAILED";
  /** Why it was skipped or failed, or what limits an `ok`. */
  readonly why: string;
  readonly runs: readonly LoadedRun[];
}

/** Status 0 is not enough for `ok`: every pattern must have left rows that were verified. */
export function judge(path: Path, runs: readonly LoadedRun[], ending: Ending): PathVerdict {
  const { status, said } = ending;
  const verdict = (outcome: PathVerdict["outcome"], why = ""): PathVerdict => ({ path, outcome, why, runs });
  const unsuited = lineAfter(`bunccl bench: \\w+ ${UNSUITED} \\w+\\. `, said);
  if (status === EXIT_STATUS.unavailable && unsuited && runs.length === 0) return verdict("skipped", unsuited);

  const wrong = runs.filter(({ wrongData }) => wrongData);
  const unfinished = path.patterns.find((pattern) => !runs.some((run) => run.pattern === pattern && isVerified(run)));
  const endedBadly = unfinished !== undefined || (status !== 0 && wrong.length === 0);
  const faults = [
    wrong.length > 0 && describeWrong(wrong),
    endedBadly && `${unfinished && runs.length > 0 ? `In ${unfinished}: ` : ""}${describeEnding(ending)}`,
  ].filter(Boolean);
  if (faults.length > 0) return verdict("FAILED", faults.join(" "));

  const relayed = runs.some(({ rows }) => rows.some(({ algorithm }) => algorithm?.includes(" through ")));
  const limits = [
    path.relays && !relayed && "No helper was used, as none would add bandwidth here.",
    runs.some(({ stoppedEarly }) => stoppedEarly) && "The largest sizes did not fit in memory.",
    lineAfter("WARN +", said),
  ];
  return verdict("ok", limits.filter(Boolean).join(" "));
}

/** The rest of the first line that starts so. `doctor` pads its topics. */
const lineAfter = (start: string, said: string): string | undefined =>
  new RegExp(`^(?:${start})(.*)`, "m").exec(said)?.[1]?.replace(/ {2,}/, ": ");

const isVerified = ({ interrupted, rows }: LoadedRun): boolean =>
  !interrupted && rows.length > 0 && rows.every(({ outOfPlace }) => outOfPlace?.wrong !== undefined);

function describeWrong(runs: readonly LoadedRun[]): string {
  const first = runs.flatMap(({ rows }) => rows).find(hasWrongData);
  const where = first ? `, first in ${formatBytes(first.size)} of ${first.type}` : "";
  return `Wrong data from ${runs.map(({ pattern }) => pattern).join(", ")}${where}.`;
}

function describeEnding({ status, said }: Ending): string {
  if (status === undefined) return "It missed its deadline, and was ended. See --timeout.";
  const complaint = lineAfter("FAIL +|bunccl (?:bench|doctor|run): ", said);
  return complaint ?? (status === 0 ? "It left no verified result." : `It ended with status ${status}.`);
}

/** NCCL's time over a path's, at its smallest and its largest size: geometric means over the patterns and types. */
export function speedsOf(own: PathVerdict, all: readonly PathVerdict[]): [small: number, large: number] | undefined {
  const baseline = all.find(({ path }) => path.name === own.path.against);
  if (own.outcome !== "ok" || baseline?.outcome !== "ok") return undefined;
  const ratios = own.runs.flatMap(({ pattern, rows }) => {
    const theirs = baseline.runs.find((run) => run.pattern === pattern)?.rows ?? [];
    return Array.from(Map.groupBy(rows, ({ type }) => type).values(), (sizes) =>
      sizes.flatMap(({ type, size, outOfPlace }) => {
        const time = theirs.find((row) => row.type === type && row.size === size)?.outOfPlace?.time;
        return time && outOfPlace?.time ? time / outOfPlace.time : [];
      }),
    ).filter(({ length }) => length > 0);
  });
  const mean = (at: number): number =>
    Math.exp(ratios.reduce((sum, each) => sum + Math.log(each.at(at)!), 0) / ratios.length);
  return ratios.length > 0 ? [mean(0), mean(-1)] : undefined;
}
