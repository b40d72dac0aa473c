// The body of `bunccl bench`: which ranks run, and the report that they print.
import { hostname } from "node:os";
import { version } from "../../package.json";
import { DeviceGroup } from "../comm/device-group";
import { init } from "../comm/init";
import { checkRank } from "../core/arguments";
import { type DType, elementType } from "../core/element";
import { usageError } from "../core/error";
import { OPERATORS, type Op } from "../core/operator";
import { formatBytes, hostByteLengthOf } from "../core/size";
import { Device } from "../cuda/device";
import { hostKernels } from "../host/kernels";
import { readPlacement } from "../job/placement";
import { ncclVersion } from "../nccl/status";
import { groupSubject, hostSubject } from "./subjects";
import { measure, PATTERNS, type Pattern, type Row, type Subject, sizesBetween, warmUp } from "./sweep";
import { tableFooter, tableHeader, tableRow, wrongIn } from "./table";

/** The command's flags, under their long names. */
export interface BenchOptions {
  readonly minbytes: number;
  readonly maxbytes: number;
  readonly stepbytes: number;
  readonly stepfactor: number;
  readonly iters: number;
  readonly warmup_iters: number;
  readonly check: number;
  readonly datatype: readonly DType[];
  readonly op: Op | "all";
  /** -1 stands for every root. */
  readonly root: number;
  readonly on?: "host" | "gpu";
  readonly ranks?: number;
  readonly ngpus?: number;
  readonly devices?: readonly number[];
  readonly transport: "auto" | "shm" | "ipc" | "nccl";
  readonly arrays?: "ordinary" | "shared";
}

/** Checks the flags against each other. Returns the number of host processes, or the GPU of each rank. */
export function chooseRanks(options: BenchOptions): number | readonly number[] {
  const { minbytes, maxbytes, stepbytes, stepfactor, on, ranks, ngpus, transport } = options;
  const { launcher } = readPlacement();
  if (minbytes > maxbytes) {
    throw usageError(`-b (${formatBytes(minbytes)}) is above -e (${formatBytes(maxbytes)}). Both are 32M by default.`);
  }
  if (stepfactor > 1 ? minbytes === 0 : stepbytes === 0) {
    throw usageError(`${stepfactor > 1 ? "-b 0 with a factor" : "-i 0"} would never reach the last size.`);
  }

  const devices = options.devices ?? (ngpus === undefined ? undefined : Array.from({ length: ngpus }, (_, i) => i));
  const forGpu =
    on === "gpu" ? "--on gpu" : devices ? "a list of GPUs" : /ipc|nccl/.test(transport) && `--transport ${transport}`;
  const forHost =
    on === "host" ? "--on host" : transport === "shm" ? "--transport shm" : options.arrays ? "--arrays" : launcher;
  if (forGpu && forHost) throw usageError(`${forGpu} is for GPUs in one process, and ${forHost} is for host arrays.`);
  if (devices && ranks !== undefined && ranks !== devices.length) {
    throw usageError(`--ranks is ${ranks}, but ${devices.length} GPUs are listed.`);
  }

  const gpus = forHost ? 0 : Device.count();
  const size = devices?.length ?? ranks ?? Math.max(2, gpus);
  if (!launcher && options.root >= 0) checkRank("--root", options.root, size);
  if (!forGpu && gpus === 0) {
    hostByteLengthOf(elementType("uint8"), maxbytes);
    return size;
  }
  return devices ?? Array.from({ length: size }, (_, rank) => rank % Math.max(1, gpus));
}

/** Runs the sweep, as one rank of a host job or on all the GPUs. Returns whether every result was right. */
export async function runBench(
  pattern: Pattern,
  options: BenchOptions,
  ranks: number | readonly number[],
): Promise<boolean> {
  const where = (rank: number, pid: number): string =>
    `#  Rank ${String(rank).padStart(2)} Group  0 Pid ${String(pid).padStart(6)} on ${hostname().padStart(10)}`;

  if (typeof ranks === "number") {
    using comm = await init();
    const places = comm.allGatherValues(where(comm.rank, process.pid));
    const header = [
      `# transport: ${comm.transports.host ?? "nccl"} kernels: ${hostKernels().name} arrays: ${options.arrays ?? "ordinary"}`,
      "#\n# Using devices",
      ...places.map((place) => `${place} host memory`),
    ];
    const subject = hostSubject(comm, options.arrays === "shared");
    return report(pattern, options, subject, 4000, header, comm.rank === 0 ? console.log : () => {});
  }

  using gpus = await DeviceGroup.open(ranks, { transport: options.transport as "auto" | "ipc" | "nccl" });
  const header = [
    `# transport: ${gpus.transport}${gpus.transport === "nccl" ? ` nccl-library=${ncclVersion().code}` : ""}`,
    ...(new Set(ranks).size < ranks.length
      ? ["# Ranks share a GPU: these figures do not measure an interconnect."]
      : []),
    "#\n# Using devices",
    ...gpus.devices.map(
      ({ ordinal, pciBusId, name }, rank) =>
        `${where(rank, process.pid)} device ${String(ordinal).padStart(2)} [${pciBusId.slice(0, 10).toLowerCase()}] ${name}`,
    ),
  ];
  return report(pattern, options, groupSubject(gpus), 200, header, console.log);
}

function report(
  pattern: Pattern,
  options: BenchOptions,
  subject: Subject,
  warmUpCalls: number,
  header: readonly string[],
  print: (line: string) => void,
): boolean {
  const { minbytes, maxbytes, stepbytes, stepfactor, iters, warmup_iters, check } = options;
  const { reduces, rooted } = PATTERNS[pattern];
  const ops = !reduces ? ["sum" as const] : options.op === "all" ? OPERATORS : [options.op];
  const everyRank = Array.from({ length: subject.size }, (_, rank) => rank);
  const roots = !rooted ? [0] : options.root < 0 ? everyRank : [options.root];
  const step = stepfactor > 1 ? `${stepfactor}(factor)` : `${stepbytes}(bytes)`;

  print(`# bunccl version ${version} bun ${Bun.version}\n# Collective test starting: ${pattern}_perf`);
  print(
    `# nThread 1 nRanks ${subject.size} minBytes ${minbytes} maxBytes ${maxbytes} step: ${step} ` +
      `warmup iters: ${warmup_iters} iters: ${iters} agg iters: 1 validation: ${check} graph: 0`,
  );
  print([...header, "#", tableHeader()].join("\n"));

  const rows: Row[] = [];
  const kinds = options.datatype.flatMap((dtype) =>
    ops.flatMap((op) => roots.map((root) => ({ pattern, dtype, op, root }))),
  );
  for (const kind of kinds) {
    warmUp(subject, { ...kind, count: 0 }, rows.length === 0 ? warmUpCalls : 1);
    for (const bytes of sizesBetween(minbytes, maxbytes, stepbytes, stepfactor)) {
      const count = Math.floor(bytes / elementType(kind.dtype).bytes);
      rows.push(measure(subject, { ...kind, count }, { iterations: iters, warmups: warmup_iters, checks: check }));
      print(tableRow(rows.at(-1)!));
    }
  }
  print(tableFooter(rows));
  if (subject.size === 1) print("# One rank moves no data between ranks, so these are not bus figures.");
  print(`#\n# Collective test concluded: ${pattern}_perf\n#`);
  return wrongIn(rows) === 0;
}
