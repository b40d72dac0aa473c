// Checks the flags of `bunccl bench` against each other, and works out which ranks and transports they mean.

import { assignRoles } from "../../comm/select/roles";
import { checkRank } from "../../core/arguments";
import { elementType } from "../../core/element";
import { BuncclError, explaining, usageError } from "../../core/error";
import { hostByteLengthOf } from "../../core/size";
import { CALLS } from "../../core/stats";
import { cannotCarry, infoOf } from "../../core/transports";
import { areGpusHidden, checkOrdinal, Device, vendor } from "../../cuda/internal";
import { readPlacement } from "../../job/bootstrap/placement";
import { MAX_RANKS } from "../../job/health/rank-table";
import { checkShapeFits } from "../../plan/compose/factor";
import { shapeIn } from "../../plan/compose/standard";
import { parsePaths } from "../../plan/paths";
import { loadTopology } from "../../topology/load";
import { checkDescribed, gpusOf, showGpus, type Topology } from "../../topology/topology";
import { checkTopologyForJob, impliedMemory } from "../flags";
import { isFp8 } from "../timing/elements";
import { PATTERNS, type Pattern } from "../timing/patterns";
import { readTestsEnvironment, type TestsEnvironment } from "./environment";
import type { BenchOptions, BenchTransport } from "./options";

/** In a job, members, helpers and paths are its ranks. In one process they are GPU numbers. */
export interface Setup extends TestsEnvironment {
  readonly on: "host" | "gpu";
  readonly transports: readonly BenchTransport[];
  /** Whether the ranks are processes. If not, this one drives all the GPUs. */
  readonly isJob: boolean;
  /** How many processes to start, if no launcher has. */
  readonly processes: number;
  /** In a job, how many GPUs each process drives. */
  readonly gpusEach: number;
  /** In a job, undefined stands for every rank that is not a helper. */
  readonly members: readonly number[] | undefined;
  readonly helpers: readonly number[] | "rest" | "idle" | undefined;
  readonly paths: number[][] | undefined;
  readonly topology: Topology | undefined;
  /** Whether the flags ask for bunccl's plans or programs. If not, `nccl` and `mpi` are those libraries by themselves. */
  readonly plans: boolean;
  /** A position among the members, or -1 for each in turn. */
  readonly root: number;
}

export async function setUp(patterns: readonly Pattern[], options: BenchOptions): Promise<Setup> {
  checkBenchFlags(patterns, options);
  const environment = readTestsEnvironment();
  const launcher = process.env.BUNCCL_OWN_RANKS ? undefined : readPlacement().launcher;
  const { ranks, ngpus, hierarchy, helpers, rehearse } = options;
  const isComposed = shapeIn(options) !== undefined;
  const plans = asksForPlans(options);
  const gpusEach = launcher ? (ngpus ?? 1) : 1;
  const transports = transportsFor(patterns, options, gpusEach);
  const on = memoryFor(options, transports);
  const isJob = Boolean(
    on === "host" ||
      launcher ||
      isComposed ||
      options.processes ||
      environment.colorOf ||
      transports.some(needsProcesses),
  );
  if (isJob) checkForJob(options, transports, environment);

  const topology = options.topology === undefined ? undefined : await loadTopology(options.topology);
  const described = topology && gpusOf(topology);
  const paths = options.paths === undefined ? undefined : parsePaths(options.paths);
  const first = environment.device ?? 0;
  const devices =
    options.devices ??
    (launcher || ngpus === undefined ? undefined : Array.from({ length: ngpus }, (_, i) => first + i));
  if (on === "gpu" && first > 0 && !options.devices)
    checkGpuCount(first + 1, `NCCL_TESTS_DEVICE=${first}`, "They are numbered from 0.");
  if (ngpus !== undefined && !rehearse) checkGpuCount(first + ngpus, "-g", "To share one, use --devices 0,0.");
  if (devices && ranks !== undefined && ranks !== devices.length)
    throw usageError(`--ranks is ${ranks}, but ${devices.length} GPUs are listed.`);
  for (const ordinal of isJob ? (devices ?? []) : []) checkOrdinal(ordinal);
  const listed = options.members ?? (isJob ? undefined : devices) ?? (paths && [paths[0]![0]!, paths[0]!.at(-1)!]);
  if (!listed && typeof helpers === "string") throw usageError(`--helpers ${helpers} needs --members.`);
  if (!isJob && listed && ranks !== undefined && ranks !== listed.length)
    throw usageError(`--ranks is ${ranks}, but ${listed.length} GPUs are listed.`);

  const named = typeof helpers === "string" ? [] : (helpers ?? []);
  const mentioned = [...(listed ?? []), ...named, ...(paths ?? []).flat()];
  if (described) checkDescribed(described, mentioned);
  const rankOf = (gpu: number): number => described?.indexOf(gpu) ?? gpu;
  const gpus = on === "gpu" ? Device.count() : 0;
  const needed = Math.max(2, ...mentioned.map((gpu) => rankOf(gpu) + 1));
  const processes =
    ranks ??
    devices?.length ??
    (hierarchy ?? options.grid)?.reduce((a, b) => a * b) ??
    (listed && helpers !== "rest" ? needed : (described?.length ?? Math.max(needed, gpus)));
  if (!launcher && processes > MAX_RANKS)
    throw usageError(`One machine takes up to ${MAX_RANKS} ranks, not ${processes}.`);
  if (!launcher && isComposed) checkShapeFits(options, processes);
  const everyone = Array.from(
    { length: processes },
    (_, r) => described?.[r] ?? (isJob ? r : (first + r) % Math.max(1, gpus)),
  );
  const members = listed ?? everyone.filter((gpu) => !named.includes(gpu));
  const root = rootAmong(members, options, listed === undefined && launcher !== undefined);
  const common = { ...environment, on, transports, isJob, processes, gpusEach, topology, plans, root };
  if (!isJob) return { ...common, members, helpers, paths };

  // Every rank would say the same.
  assignRoles(
    members,
    typeof helpers === "string" ? undefined : helpers,
    { ...options, paths },
    topology ? "GPU" : "rank",
  );
  if (on === "host") hostByteLengthOf(elementType("uint8"), options.maxbytes);
  return {
    ...common,
    members: listed?.map(rankOf),
    helpers: typeof helpers === "string" ? helpers : helpers?.map(rankOf),
    paths: paths?.map((path) => path.map(rankOf)),
  };
}

/** One process can drive all the GPUs only over a transport that works on their streams. */
const needsProcesses = (name: BenchTransport): boolean =>
  name === "aggregated" || Boolean(infoOf(name)?.memory.includes("gpu") && !infoOf(name)!.onStream);

/** Why a transport cannot carry a run, whatever is installed. */
export function objectionToTransport(name: string, on: "host" | "gpu", spansMachines: boolean): string | undefined {
  const [kind, other] = on === "gpu" ? ["host arrays", "GPUs"] : ["GPUs", "host arrays"];
  if (cannotCarry(name, on)) return `It is for ${kind}, and this run is on ${other}. See --on.`;
  return spansMachines && infoOf(name)?.reach === "machine" ? "It works only within one machine." : undefined;
}

function asksForPlans(options: BenchOptions): boolean {
  const { helpers, paths, algorithm, rehearse, topology } = options;
  return Boolean(shapeIn(options) || helpers?.length || paths || algorithm || rehearse || topology);
}

/** Refuses flags that no machine could run. */
export function checkBenchFlags(patterns: readonly Pattern[], options: BenchOptions): void {
  const { minbytes, stepbytes, stepfactor, iters = CALLS, per_iter_skip, per_iter_timing } = options;
  if (stepfactor > 1 ? minbytes === 0 : stepbytes === 0)
    throw usageError(`${stepfactor > 1 ? "-b 0 with a factor" : "-i 0"} would never reach the last size.`);
  if (per_iter_timing && per_iter_skip >= iters)
    throw usageError(`-K ${per_iter_skip} would leave none of the ${iters} samples.`);
  if (options.cudagraph && options.blocking)
    throw usageError("-z waits between calls, which a graph cannot. Leave out -z or -G.");
  for (const [flag, takers] of Object.entries({
    peers: "pingpong, incast, one_to_many",
    pairs: "multi_pingpong",
    grid: "halo",
  })) {
    const other = patterns.find((pattern) => !takers.split(", ").includes(pattern));
    if (options[flag as "peers"] !== undefined && other) throw usageError(`--${flag} is for ${takers}, not ${other}.`);
  }
  const stray = (["members", "helpers", "paths", "shares", "algorithm", "rehearse"] as const).find(
    (flag) => options[flag],
  );
  if (stray && shapeIn(options))
    throw usageError(`--${stray} cannot go with a composed collective, which runs on all the ranks of a job.`);
  transportsFor(patterns, options, 1);
  memoryInFlags(options);
}

/** Some flags mean something only to NCCL itself, and so turn `auto` into that. */
export function transportsFor(
  patterns: readonly Pattern[],
  options: BenchOptions,
  gpusEach: number,
): readonly BenchTransport[] {
  const { transport: transports, datatype, op } = options;
  const flag = [
    options.local_register > 0 && "-R",
    options.stream_null > 0 && "-y",
    options.cta_policy !== undefined && "-x",
    gpusEach > 1 && "-g above 1 under a launcher",
  ].find(Boolean);
  const isAuto = transports.join() === "auto";
  if (flag && (asksForPlans(options) || !(isAuto || transports.join() === "nccl")))
    throw usageError(`${flag} is for NCCL by itself. Use --transport nccl alone, with no plan or composition.`);
  const reduces = patterns.some((pattern) => PATTERNS[pattern].reduces);
  const isNcclsOwn = reduces && (op === "mulsum" || datatype.every(isFp8)) && options.on !== "host";
  return isAuto && (flag || isNcclsOwn) ? ["nccl"] : transports;
}

export function memoryInFlags(options: BenchOptions): "host" | "gpu" | undefined {
  const { on, arrays, rehearse, helpers } = options;
  const forGpu = [
    on === "gpu" && "--on gpu",
    (options.devices || options.ngpus) && "A list of GPUs",
    rehearse && "--rehearse",
    helpers === "idle" && "--helpers idle",
  ];
  return impliedMemory(forGpu, [on === "host" && "--on host", arrays && "--arrays"]);
}

function memoryFor(options: BenchOptions, transports: readonly string[]): "host" | "gpu" {
  const named = memoryInFlags(options);
  if (named) return named;
  const [kind, other] = new Set(
    [...transports, ...(options.transports ?? [])].flatMap((name) => infoOf(name)?.memory[0] ?? []),
  );
  if (kind && !other) return kind;
  if (areGpusHidden() || !vendor.hasDriver()) return "host";
  const explain = (why: string): string =>
    `There is a driver, but no GPU can be used. To measure host memory, add --on host. ${why}`;
  explaining("unavailable", explain, () => checkOrdinal(0));
  return "gpu";
}

function checkForJob(options: BenchOptions, transports: readonly string[], { colorOf }: TestsEnvironment): void {
  checkTopologyForJob(options.topology);
  if (options.rehearse || options.helpers === "idle")
    throw usageError(
      `${options.rehearse ? "--rehearse" : "--helpers idle"} is for GPUs in one process, and this is a job of several.`,
    );
  const picksRanks = options.members || options.helpers?.length || options.paths;
  if (picksRanks && colorOf) throw usageError("NCCL_TESTS_SPLIT cannot go with --members, --helpers or --paths.");
  if (picksRanks && transports.length > 1)
    throw usageError("Helpers serve one transport at a time. With --members, --helpers or --paths, name one.");
}

function checkGpuCount(needed: number, what: string, advice: string): void {
  // Without the GPU's libraries, this says what is missing.
  checkOrdinal(0);
  if (needed > Device.count())
    throw new BuncclError(
      "unavailable",
      `${what} needs ${needed} GPUs, and this process sees ${Device.count()}. ${advice}`,
    );
}

/** With a topology the flag is a GPU's number. Under a launcher, the members may not be known yet. */
function rootAmong(members: readonly number[], { root, topology }: BenchOptions, isUnknown: boolean): number {
  if (root === undefined || root < 0) return root ?? 0;
  if (topology === undefined) return isUnknown ? root : checkRank("--root", root, members.length);
  if (members.includes(root)) return members.indexOf(root);
  throw usageError(`--root is GPU ${root}, which is not a member. The members are ${showGpus(members)}.`);
}
