import type { Algorithm } from "../../comm/select/policy";
import { TRANSPORTS } from "../../core/transports";
import type { ShapeFlags } from "../../plan/compose/standard";
import type { CaseOp, CaseType } from "../timing/elements";

export const BENCH_TRANSPORTS = [...TRANSPORTS, "aggregated"] as const;
export type BenchTransport = (typeof BENCH_TRANSPORTS)[number];

/** nccl-tests' exit statuses. */
export const EXIT_STATUS = {
  internal: 1,
  gpu: 2,
  nccl: 3,
  timeout: 4,
  unavailable: 5,
  misuse: 6,
  wrong: 7,
  badFlag: 255,
} as const;

/** These words stand between a pattern and a transport that does not suit it. A sweep skips only such runs. */
export const UNSUITED = "cannot run over";

/** Where one of several patterns' results go: `r.json` becomes `r.broadcast.json`. */
export const fileFor = (path: string, pattern: string): string => path.replace(/(\.\w+)?$/, `.${pattern}$1`);

/** The flags of `bunccl bench`, under their long names. */
export interface BenchOptions extends ShapeFlags {
  readonly ngpus?: number;
  readonly minbytes: number;
  readonly maxbytes: number;
  readonly stepbytes: number;
  readonly stepfactor: number;
  readonly iters?: number;
  readonly warmup_iters: number;
  readonly agg_iters: number;
  readonly run_cycles: number;
  readonly op: CaseOp | "all";
  readonly datatype: readonly CaseType[];
  /** -1 stands for every root. */
  readonly root?: number;
  readonly check: number;
  readonly parallel_init: number;
  readonly blocking: number;
  readonly stream_null: number;
  /** In seconds, or 0 for the usual deadline. */
  readonly timeout: number;
  readonly cudagraph: number;
  readonly report_cputime: number;
  readonly average: number;
  readonly local_register: number;
  readonly cta_policy?: number;
  readonly report_timestamps: number;
  readonly output_file?: string;
  readonly memory: number;
  readonly unalign: number;
  readonly per_iter_timing: number;
  readonly per_iter_skip: number;

  readonly on?: "host" | "gpu";
  readonly ranks?: number;
  readonly devices?: readonly number[];
  readonly processes?: boolean;
  readonly transport: readonly BenchTransport[];
  readonly arrays?: "ordinary" | "shared";
  readonly peers?: readonly number[];
  readonly pairs?: number;
  readonly grid?: readonly number[];
  readonly warmup_ms: number;
  readonly csv?: string;
  readonly trace?: string;

  readonly topology?: string;
  readonly members?: readonly number[];
  readonly helpers?: readonly number[] | "rest" | "idle";
  readonly paths?: string;
  readonly shares?: readonly number[];
  readonly algorithm?: Algorithm;
  readonly rehearse?: boolean;
}
