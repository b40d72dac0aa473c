// A run as the readers give it, whichever program wrote it and in whichever format.
import type { Topology } from "../../topology/topology";
import type { MatrixRecord } from "./format";

/** Times are in microseconds and bandwidths in GB/s. What the source does not give is undefined. */
export interface LoadedTiming {
  readonly time: number | undefined;
  /** Under -C nccl-tests gives this in place of `time`. */
  readonly cpuTime?: number | undefined;
  readonly algbw: number | undefined;
  readonly busbw: number | undefined;
  readonly wrong: number | undefined;
  /** Old logs give the largest difference from the right answer, which rounding alone may cause. */
  readonly error?: number | undefined;
  readonly p99?: number | undefined;
  /** The standard deviation of the job's samples, as a part of the time. */
  readonly spread?: number | undefined;
  /** The times of a barrier, and of a plain copy, just after them. */
  readonly barrier?: number | undefined;
  readonly copy?: number | undefined;
  /** In a run that a sweep repeated, each job's figures, in order. The others here are the median job's. */
  readonly jobs?: readonly (LoadedTiming | undefined)[] | undefined;
}

/** One size over one transport. `size` is in bytes and `count` in elements, both as nccl-tests prints them. */
export interface LoadedRow {
  readonly size: number;
  readonly count: number;
  readonly type: string;
  /** "none" without a reduction. */
  readonly redop: string;
  /** A rank, or -1. */
  readonly root: number;
  readonly transport: string;
  readonly algorithm?: string | undefined;
  readonly outOfPlace: LoadedTiming | undefined;
  readonly inPlace: LoadedTiming | undefined;
}

/** One rank of a run. Text that the source does not give is empty. */
export interface LoadedRank {
  readonly rank: number;
  readonly group: number;
  readonly host: string;
  /** -1 for a rank on the host. */
  readonly device: number;
  readonly busId: string;
  readonly model: string;
  readonly cpus?: string | undefined;
}

/** One run of one program, in the same form whether it was read from JSON or from a log. */
export interface LoadedRun {
  /** Its file, with "#2" and so on where that holds several runs. */
  readonly name: string;
  readonly program: "bunccl" | "nccl-tests" | "osu";
  /** Such as "all_reduce", or "gather or scatter" for a log that does not tell. A matrix of pairs alone has none. */
  readonly pattern: string | undefined;
  readonly memory: "host" | "gpu";
  readonly ranks: number | undefined;
  readonly devices: readonly LoadedRank[];
  /** Its list of ranks was cut short, so `devices` may lack whole machines. */
  readonly trimmed?: boolean | undefined;
  readonly versions: Readonly<Record<string, string>>;
  readonly rows: readonly LoadedRow[];
  readonly sharedGpu: boolean;
  readonly interrupted: boolean;
  /** Its largest sizes did not fit in memory. */
  readonly stoppedEarly: boolean;
  readonly wrongData: boolean;
  /** What the run reported, and what the reader had to infer or leave out. */
  readonly notes: readonly string[];
  readonly started?: string | undefined;
  readonly args?: readonly string[] | undefined;
  readonly env?: readonly string[] | undefined;
  readonly scale?: number | undefined;
  readonly topology?: Topology | undefined;
  readonly members?: readonly number[] | undefined;
  readonly helpers?: readonly number[] | undefined;
  readonly matrix?: MatrixRecord | undefined;
}

/** A reader sees text, and does not know its file. */
export type UnnamedRun = Omit<LoadedRun, "name">;

export const timingsOf = ({ outOfPlace, inPlace }: LoadedRow): LoadedTiming[] =>
  [outOfPlace, inPlace].filter((timing) => timing !== undefined);

export const hasWrongData = (row: LoadedRow): boolean => timingsOf(row).some(({ wrong }) => Boolean(wrong));

export const hostsOf = ({ devices }: LoadedRun): string[] => [...new Set(devices.map(({ host }) => host))];

/** Under NCCL_TESTS_SPLIT the table is that of the first rank's group. */
export const firstGroupSize = (devices: readonly LoadedRank[]): number =>
  devices.filter(({ group }) => group === devices[0]!.group).length;

/** Only a whole PCI address tells: old logs give the bus alone, which is 0 for every GPU of some virtual machines. */
export function sharesGpu(devices: readonly LoadedRank[]): boolean {
  const places = devices.filter(({ busId }) => busId.includes(":")).map((d) => `${d.host} ${d.device} ${d.busId}`);
  return new Set(places).size < places.length;
}

/** NCCL 2.9 gave the minor version a second digit. */
export function ncclRelease(code: number): string {
  const unit = code < 10_000 ? 1000 : 10_000;
  return `${Math.floor(code / unit)}.${Math.floor((code % unit) / 100)}.${code % 100}`;
}
