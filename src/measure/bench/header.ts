// What a run of `bunccl bench` says of itself before its first row.
import { CALLS } from "../../core/stats";
import { printable } from "../../topology/describe";
import { gpusOf } from "../../topology/topology";
import type { RankRecord, ResultsHead } from "../results/format";
import { headOf } from "../results/records";
import type { Pattern } from "../timing/patterns";
import type { BenchOptions } from "./options";
import type { BenchSession } from "./session";
import type { Setup } from "./setup";

export function describeBenchRun(
  pattern: Pattern,
  options: BenchOptions,
  setup: Setup,
  { subjects, skipped, records }: BenchSession,
): ResultsHead {
  const { on, topology, isJob } = setup;
  const { size } = subjects[0]!.backend;
  // In a job, rank r is the topology's GPU r.
  const described = topology ? gpusOf(topology) : [];
  const gpusAt = (some: readonly number[]): readonly number[] => (isJob ? some.map((rank) => described[rank]!) : some);
  const named = gpusAt(typeof setup.helpers === "string" ? [] : (setup.helpers ?? []));
  const members = setup.members
    ? gpusAt(setup.members)
    : described.filter((gpu) => !named.includes(gpu)).slice(0, size);
  const helpers = setup.helpers === "rest" ? described.filter((gpu) => !members.includes(gpu)) : named;
  return headOf({
    args: ["bunccl", ...process.argv.slice(2)],
    config: {
      nthreads: 1,
      ngpus: isJob ? setup.gpusEach : size,
      minimum_bytes: options.minbytes,
      maximum_bytes: options.maxbytes,
      ...(options.stepfactor > 1 ? { step_factor: options.stepfactor } : { step_bytes: options.stepbytes }),
      warmup_iters: options.warmup_iters,
      iterations: options.iters ?? CALLS,
      aggregated_iterations: options.agg_iters,
      validation: options.check,
      graph: options.cudagraph,
      blocking_collectives: String(options.blocking > 0),
      per_iter_timing: String(options.per_iter_timing > 0),
      parallel_init: String(options.parallel_init > 0),
      devices: records,
    },
    circumstances: {
      pattern,
      memory: on,
      ranks: size,
      ...(topology && !setup.colorOf && { topology, members, helpers }),
      skipped: Array.from(skipped, ([transport, reason]) => ({ transport, reason })),
    },
  });
}

/** `about` has a line or two on the transports. */
export function headerLines(
  { config, bunccl, nccl_version }: ResultsHead,
  { unalign }: BenchOptions,
  about: readonly string[],
): string[] {
  const { bunccl: ours, bun, ...libraries } = bunccl.versions;
  const step = config.step_factor ? `${config.step_factor}(factor)` : `${config.step_bytes}(bytes)`;
  const lines = [
    `bunccl version ${ours} bun ${bun}${nccl_version ? ` nccl-library=${nccl_version}` : ""}`,
    `Collective test starting: ${bunccl.pattern}_perf`,
    `nThread 1 nGpus ${config.ngpus} minBytes ${config.minimum_bytes} maxBytes ${config.maximum_bytes} step: ${step} ` +
      `warmup iters: ${config.warmup_iters} iters: ${config.iterations} agg iters: ${config.aggregated_iterations} ` +
      `validation: ${config.validation} graph: ${config.graph} unalign: ${unalign}`,
    ...about,
    ...(bunccl.skipped ?? []).map(({ transport, reason }) => `Left out: ${transport}. ${reason}`),
    `Libraries: ${Object.entries(libraries)
      .map((pair) => pair.join(" "))
      .join(", ")}`,
    `CPUs of each process: ${describeAffinity(config.devices)}`,
    ...(bunccl.sharedGpu ? ["Ranks share a GPU: these figures do not measure an interconnect."] : []),
    ...(bunccl.scale ? [`A scale model: every link is ${bunccl.scale} times slower than the topology's.`] : []),
    ...(bunccl.ranks === 1 ? ["One rank moves no data between ranks, so these are not bus figures."] : []),
    "",
    "Using devices",
    ...config.devices.map(describeRank),
    "",
  ];
  return lines.map((line) => `# ${printable(line)}`.trimEnd());
}

function describeRank({ rank, group, pid, hostname, device, device_hex, device_info }: RankRecord): string {
  const pad = (value: number | string, width: number): string => String(value).padStart(width);
  const where = device < 0 ? "host memory" : `device ${pad(device, 2)} [${device_hex}] ${device_info}`;
  return ` Rank ${pad(rank, 2)} Group ${pad(group, 2)} Pid ${pad(pid, 6)} on ${pad(hostname, 10)} ${where}`;
}

function describeAffinity(records: readonly RankRecord[]): string {
  const masks = records.map(({ cpus }) => cpus);
  return new Set(masks).size === 1
    ? `${masks[0]}`
    : `${masks.slice(0, 16).join("; ")}${masks.length > 16 ? "; …" : ""}`;
}
