// The results file. It has the keys of nccl-tests' JSON, and what that lacks is under `bunccl`. docs/formats.md is its
// specification. Users store it, so a change of meaning needs a new version.
import type { Topology } from "../../topology/topology";

/** The version that is written, and the only one that is read. */
export const RESULTS_VERSION = 1;

/** Results and reports get passed around, so neither holds a variable with such a name. */
export const SECRET_NAME = /SECRET|TOKEN|PASS|KEY|CREDENTIAL|AUTH/i;

/** One rank. A host rank's `device` is -1, and its `device_info` names the CPU. */
export interface RankRecord {
  readonly rank: number;
  /** Its colour under NCCL_TESTS_SPLIT. */
  readonly group: number;
  readonly pid: number;
  readonly hostname: string;
  readonly device: number;
  readonly device_hex: string;
  readonly device_info: string;
  readonly uuid?: string | undefined;
  /** The cores that it may run on, such as "0-3,8". */
  readonly cpus?: string | undefined;
}

/** Times are in microseconds for one operation, and bandwidths in GB/s. */
export interface TimingRecord {
  readonly time: number;
  /** Until the call returned, which on a GPU is before its work has finished. */
  readonly cpu_time?: number | undefined;
  readonly alg_bw: number;
  readonly bus_bw: number;
  /** If the time is the median of samples, their standard deviation as a part of it. */
  readonly spread?: number | undefined;
  /** Beside samples on the host, the time of a barrier. It shows how far apart the ranks' cores were just then. */
  readonly barrier?: number | undefined;
  /** Beside that, for a long message, the time of a plain copy in its buffers. */
  readonly copy?: number | undefined;
  /** Null if the result was not checked. */
  readonly nwrong: number | null;
}

/** Iterations timed one by one, in microseconds. `times_us` has them all, even those that the statistics skip. */
export interface SamplesRecord {
  readonly min_us: number;
  readonly max_us: number;
  readonly avg_us: number;
  readonly p50_us: number;
  readonly p95_us: number;
  readonly p99_us: number;
  readonly stdev_us: number;
  readonly cv_pct: number;
  readonly times_us: readonly number[];
}

/** One size over one transport. `type` and `redop` are as nccl-tests prints them, and `root` is -1 without one. */
export interface RowRecord {
  readonly size: number;
  readonly count: number;
  readonly type: string;
  readonly redop: string;
  readonly root: number;
  readonly transport?: string | undefined;
  readonly algorithm?: string | undefined;
  readonly out_of_place: TimingRecord;
  readonly in_place: TimingRecord;
  readonly out_of_place_per_iter?: SamplesRecord | undefined;
  readonly in_place_per_iter?: SamplesRecord | undefined;
}

/** One direction between two GPUs or ranks, which are positions in the matrix's `labels`. */
export interface PairRecord {
  readonly from: number;
  readonly to: number;
  /** What joins them, such as "2 × NVLink". Pairs of one kind should be equally fast. */
  readonly kind: string;
  /** In GB/s and microseconds. Both are null if the pair failed. */
  readonly bandwidth: number | null;
  readonly latency: number | null;
  readonly slow: boolean;
  /** Why it failed. */
  readonly error?: string | undefined;
}

/** What `bunccl doctor` measured between GPUs or ranks. Each direction is a pair of its own. */
export interface MatrixRecord {
  /** Such as "GPU 0" or "rank 3". */
  readonly labels: readonly string[];
  readonly pairs: readonly PairRecord[];
}

/** What nccl-tests does not record. */
export interface Circumstances {
  /** Under nccl-tests' name for it, without `_perf`. A file from `bunccl doctor` has none. */
  readonly pattern?: string | undefined;
  readonly memory: "host" | "gpu";
  /** The ranks of one collective. */
  readonly ranks: number;
  /** Of bunccl, Bun and each library that was used. */
  readonly versions: Readonly<Record<string, string>>;
  /** Ranks shared a GPU, so the figures do not measure an interconnect. */
  readonly sharedGpu: boolean;
  /** On a scale model, how many times slower its links are than the topology's. */
  readonly scale?: number | undefined;
  readonly topology?: Topology | undefined;
  /** The topology's GPUs that held data, in rank order, and those that could relay. */
  readonly members?: readonly number[] | undefined;
  readonly helpers?: readonly number[] | undefined;
  readonly skipped?: readonly { readonly transport: string; readonly reason: string }[] | undefined;
  readonly matrix?: MatrixRecord | undefined;
}

/** All that is known before the first row. */
export interface ResultsHead {
  readonly version: typeof RESULTS_VERSION;
  /** Local time, as "2027-01-31 23:59:59". */
  readonly start_time: string;
  readonly args: readonly string[];
  /** Each is NAME=VALUE. Only NCCL's settings and ours are kept, and no secrets. */
  readonly env: readonly string[];
  readonly nccl_version: number | null;
  /** The flags, under nccl-tests' keys. */
  readonly config: { readonly devices: readonly RankRecord[]; readonly [flag: string]: unknown };
  readonly bunccl: Circumstances;
}

/** As in nccl-tests, each `okay` is text. */
export interface ResultsFoot {
  readonly out_of_bounds: { readonly count: number; readonly okay: "true" | "false" };
  readonly average_bus_bandwidth: { readonly bandwidth: number; readonly okay: "true" | "false" | "unchecked" };
  readonly errors: readonly string[];
  /** Where the sizes ended early for lack of memory, in words. */
  readonly stopped: readonly string[];
  /** Null if the run was interrupted, or is still going. */
  readonly end_time: string | null;
}

/** A whole results file in JSON, as `bunccl bench -J` and `saveResults` write it. */
export interface Results extends ResultsHead, ResultsFoot {
  readonly results: readonly RowRecord[];
}
