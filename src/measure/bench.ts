// The body of `bunccl bench`: the report that its ranks print.
import { hostname } from "node:os";
import { version } from "../../package.json";
import type { CompileOptions } from "../comm/composed/composition";
import { DeviceGroup } from "../comm/device-group";
import { init } from "../comm/init";
import type { Algorithm } from "../comm/planned/chooser";
import { type DType, elementType } from "../core/element";
import { OPERATORS, type Op } from "../core/operator";
import { formatBytes } from "../core/size";
import { hostKernels } from "../host/kernels";
import { ncclVersion } from "../nccl/status";
import { type ShapeFlags, shapeIn } from "../plan/compose/standard";
import { showGpus } from "../topology/topology";
import type { Ranks } from "./ranks";
import { composedSubject, groupSubject, hostSubject } from "./subjects";
import { measure, PATTERNS, type Pattern, type Row, type Subject, sizesBetween, warmUp } from "./sweep";
import { tableFooter, tableHeader, tableRow, wrongIn } from "./table";

/** The command's flags, under their long names. */
export interface BenchOptions extends ShapeFlags {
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
  readonly root?: number;
  readonly on?: "host" | "gpu";
  readonly ranks?: number;
  readonly ngpus?: number;
  readonly devices?: readonly number[];
  readonly transport: "auto" | "shm" | "mpi" | "ipc" | "nccl";
  readonly arrays?: "ordinary" | "shared";
  readonly topology?: string;
  readonly members?: readonly number[];
  readonly helpers?: readonly number[] | "rest" | "idle";
  readonly paths?: string;
  readonly shares?: readonly number[];
  readonly algorithm?: Algorithm;
  readonly rehearse?: boolean;
}

/** Runs the sweep, as one rank of a host job or on all the GPUs. Returns whether every result was right. */
export function runBench(pattern: Pattern, options: BenchOptions, ranks: Ranks): Promise<boolean> {
  return (shapeIn(options) ? composed : ranks.on === "host" ? onHost : onGpus)(pattern, options, ranks);
}

const SHARED = "# Ranks share a GPU: these figures do not measure an interconnect.";

const where = (rank: number, pid: number): string =>
  `#  Rank ${String(rank).padStart(2)} Group  0 Pid ${String(pid).padStart(6)} on ${hostname().padStart(10)}`;

async function onHost(pattern: Pattern, options: BenchOptions, ranks: Ranks): Promise<boolean> {
  const { algorithm, transport, shares } = options;
  const { topology, paths } = ranks;
  using job = await init({ topology, algorithm, transport });
  const helpers = ranks.helpers as number[] | "rest" | undefined;
  const members = ranks.members ?? [...Array(job.size).keys()].filter((rank) => !(helpers as number[])?.includes(rank));
  using part = ranks.members || helpers ? job.subset(members, { helpers, paths, shares }) : undefined;
  const comm = part ?? job;
  if (!comm.isMember) {
    comm.serve();
    return true;
  }
  const places = comm.allGatherValues(where(comm.rank, process.pid));
  const header = [
    `# transport: ${comm.transports.host ?? "nccl"} kernels: ${hostKernels().name} arrays: ${options.arrays ?? "ordinary"}`,
    ...planLines(comm, pattern, options, ranks),
    "#\n# Using devices",
    ...places.map((place) => `${place} host memory`),
  ];
  const subject = hostSubject(comm, options.arrays === "shared");
  // Between machines, the time of a call is not the JIT's.
  const isLocal = comm.transports.host === "shm" && !paths && algorithm !== "planned";
  return report(pattern, options, ranks, subject, isLocal ? 4000 : 5, header, comm.rank === 0 ? console.log : () => {});
}

async function composed(pattern: Pattern, options: BenchOptions, ranks: Ranks): Promise<boolean> {
  using comm = await init({ topology: ranks.topology, transport: options.transport });
  const device = ranks.on === "host" ? undefined : comm.gpu;
  const places = comm.allGatherValues(
    `${where(comm.rank, process.pid)} ${device ? `device ${device.ordinal} ${device.name}` : "host memory"}`,
  );
  const gpus = comm.allGatherValues(device?.uuid ?? comm.rank);
  const shape = shapeIn(options) as CompileOptions;
  const subject = composedSubject(comm, { ...shape, form: options.form, memory: device ? "gpu" : options.arrays });
  const flags = Object.entries({ ...shape, form: options.form }).map(([name, value]) => `${name}: ${value ?? "auto"}`);
  const header = [
    `# composed ${flags.join(" ")}`,
    ...(new Set(gpus).size < gpus.length ? [SHARED] : []),
    "#\n# Using devices",
    ...places,
  ];
  return report(pattern, options, ranks, subject, 1, header, comm.rank === 0 ? console.log : () => {});
}

async function onGpus(pattern: Pattern, options: BenchOptions, ranks: Ranks): Promise<boolean> {
  const { algorithm, rehearse, shares } = options;
  const { topology, helpers, paths } = ranks;
  const transport = options.transport as "auto" | "ipc" | "nccl";
  using gpus = await DeviceGroup.open(ranks.members!, {
    transport,
    algorithm,
    topology,
    helpers,
    paths,
    shares,
    rehearse,
  });
  const header = [
    `# transport: ${gpus.transport}${gpus.transport === "nccl" ? ` nccl-library=${ncclVersion().code}` : ""}`,
    ...planLines(gpus, pattern, options, ranks),
    ...(new Set(gpus.devices.map(({ ordinal }) => ordinal)).size < gpus.size ? [SHARED] : []),
    "#\n# Using devices",
    ...gpus.devices.map(
      ({ ordinal, pciBusId, name }, rank) =>
        `${where(rank, process.pid)} device ${String(ordinal).padStart(2)} [${pciBusId.slice(0, 10).toLowerCase()}] ${name}`,
    ),
  ];
  const isDirect = gpus.explain(pattern, { bytes: 1 }).algorithm === "direct";
  return report(pattern, options, ranks, groupSubject(gpus), isDirect ? 200 : 5, header, console.log);
}

/** What the last size runs on, if the flags give anything to choose from. */
function planLines(
  subject: Pick<DeviceGroup, "explain">,
  pattern: Pattern,
  options: BenchOptions,
  { root }: Ranks,
): string[] {
  if (!(options.topology || options.helpers || options.paths || options.algorithm)) return [];
  const bytes = Math.max(1, options.maxbytes);
  const { algorithm, helpers, reason } = subject.explain(pattern, { bytes, root: Math.max(0, root) });
  const through = helpers.length > 0 ? `, through ${showGpus(helpers)}` : "";
  return [`# algorithm at ${formatBytes(bytes)}: ${algorithm}${through}. ${reason}`];
}

function report(
  pattern: Pattern,
  options: BenchOptions,
  ranks: Ranks,
  subject: Subject,
  warmUpCalls: number,
  header: readonly string[],
  print: (line: string) => void,
): boolean {
  const { minbytes, maxbytes, stepbytes, stepfactor, iters, warmup_iters, check } = options;
  const { reduces, rooted } = PATTERNS[pattern];
  const ops = !reduces ? ["sum" as const] : options.op === "all" ? OPERATORS : [options.op];
  const everyRank = Array.from({ length: subject.size }, (_, rank) => rank);
  const roots = !rooted ? [0] : ranks.root < 0 ? everyRank : [ranks.root];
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
