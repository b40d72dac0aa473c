// The tables of the OSU micro-benchmarks, in nccl-tests' terms where bunccl has the same pattern.
import { busFactorOf, PATTERNS, type Pattern } from "../timing/patterns";
import { hasWrongData, type LoadedRow, type UnnamedRun } from "./loaded";
import type { LogLine } from "./log-lines";
import { bytesOfType } from "./log-pattern";
import { notesOnDamage } from "./log-table";

/** Its library, any kind of accelerator, its test and its version. */
const TITLE = /^#*\s*OSU (MPI|[NR]CCL|OpenSHMEM|UPC\+*)(?:-([a-z]+))?[ _](.*?) ?Test\b(?: v(\S+))?/i;
const HEADER = /^#*\s*(Size\s+)?(?:(?:Avg )?Latency ?\(us\)|Overall ?\(us\)|(?:(?:Bi-)?Bandwidth ?\()?MB\/s)/;
const FIGURE = /^\d+\.\d\d+$/;
const LAUNCH = /\b(mpirun|mpiexec|srun|flux|aprun|jsrun|ibrun)\b.*osu/i;
/** What Intel MPI prints for each rank when it debugs. */
const STARTUP = /MPI startup\(\): (\d+)\s+\d+\s+\S+\s+\{?\d/;

/** Where in a line the first of a table's headings starts, or -1. */
export const osuHeadingAt = (line: string): number => line.search(/#\s*(?:OSU \w|Size\s.*(?:\(us\)|MB\/s))/);

const PATTERN_OF = new Map<string, Pattern>([
  ["latency", "pingpong"],
  ["multi", "multi_pingpong"],
  ["allreduce", "all_reduce"],
  ["allgather", "all_gather"],
  ["reduce_scatter_block", "reduce_scatter"],
  ...(["alltoall", "reduce_scatter", "broadcast", "reduce", "gather", "scatter"] as const).map(
    (name) => [name, name] as const,
  ),
]);
const TYPE_OF = new Map(Object.entries({ CHAR: "int8", SIGNED_CHAR: "int8", INT: "int32" }));

interface Table {
  readonly line: number;
  readonly title: readonly (string | undefined)[];
  readonly rows: {
    readonly size: number;
    readonly figure: number;
    readonly type: string | undefined;
    readonly wrong: number | undefined;
  }[];
  readonly damaged: number[];
  header?: string;
  onHost?: boolean;
  ranks?: number;
}

/** The runs in one process's lines, each with its first line. `log` has all lines, since a command has no label. */
export function osuRuns(
  stream: readonly LogLine[],
  log: readonly LogLine[],
  pattern: string | undefined,
): { line: number; run: UnnamedRun }[] {
  const tables = tablesOf(stream);
  let next = 0;
  return tables.flatMap((table) => {
    // OSU does not print the number of ranks, but the lines above its table may.
    let launched: number | undefined;
    for (; next < log.length && log[next]!.number < table.line; next++) {
      const { text } = log[next]!;
      const rank = STARTUP.exec(text)?.[1];
      const [command, launcher] = LAUNCH.exec(text) ?? [];
      if (rank) launched = Number(rank) + 1;
      // A command may start several programs, parted by colons.
      else if (command) launched = command.split(" : ").reduce((sum, part) => sum + ranksIn(part, launcher!), 0);
    }
    return table.header
      ? { line: table.line, run: runOf({ ...(launched && { ranks: launched }), ...table }, pattern) }
      : [];
  });
}

/** It is NaN if the launcher's options do not say. */
function ranksIn(options: string, launcher: string): number {
  const value = (names: string): number => Number(new RegExp(`(?:^|\\s)(?:${names})[ =]?(\\d+)\\s`).exec(options)?.[1]);
  if (launcher === "jsrun") return value("-p|--np") || value("-n|--nrs") * (value("-a|--tasks_per_rs") || 1);
  return value("-np?|--np|--ntasks") || value("-N|--nodes") * value("--n?tasks-per-node");
}

function tablesOf(stream: readonly LogLine[]): Table[] {
  const tables: Table[] = [];
  let [type, previous]: [string | undefined, number] = [undefined, -1];
  for (const { number, text } of stream) {
    const title = TITLE.exec(text)?.slice(1);
    const isHeader = HEADER.test(text) && (tables.length > 0 || /Size/.test(text));
    if (title || (isHeader && tables.length === 0)) {
      tables.push({ line: number, title: title ?? [], rows: [], damaged: [] });
      type = undefined;
    }
    const table = tables.at(-1);
    if (!table) continue;
    const [, datatype] = /^#*\s*Datatype: MPI_(\w+)/.exec(text) ?? [];
    const [, pairs] = /^#*\s*\[ pairs: (\d+)/.exec(text) ?? [];
    if (datatype) [type, previous] = [TYPE_OF.get(datatype) ?? datatype.toLowerCase(), -1];
    if (isHeader) [table.header, previous] = [text, -1];
    if (pairs) table.ranks = 2 * Number(pairs);
    if (/on HOST \(H\) and .* on HOST \(H\)/.test(text)) table.onHost = true;
    const cells = text.split(/\s+/);
    if (
      !table.header ||
      !/^\d[\d.,]*$/.test(cells[0]!) ||
      !/^\d/.test(cells[1] ?? "0") ||
      /^[a-z]/.test(cells[2] ?? "")
    )
      continue;
    // A barrier has no size. A non-blocking test also times some computing, which is left out.
    const size = /Size/.test(table.header) ? Number(cells.shift()) : 0;
    const figure = cells[(/^.*Pure Comm/.exec(table.header)?.[0] ?? "").split("(us)").length - 1] ?? "";
    if (FIGURE.test(figure) && Number.isSafeInteger(size) && size > previous) {
      const wrong = cells.includes("Fail") ? 1 : cells.includes("Pass") ? 0 : undefined;
      table.rows.push({ size, figure: Number(figure), type, wrong });
      previous = size;
    } else table.damaged.push(number);
  }
  return tables;
}

function runOf(table: Table, given: string | undefined): UnnamedRun {
  const [library = "MPI", accelerator, test, version] = table.title;
  const words = test?.toLowerCase().replace(/( personalized exchange)? latency$/, "");
  const name = words?.replace("all-to-all", "alltoall").replace(/\W+/g, "_") ?? given ?? "unknown";
  const known = test ? PATTERN_OF.get(name) : (given as Pattern | undefined);
  const { reduces, rooted, inBlocks } = known
    ? PATTERNS[known]
    : { reduces: /reduce/.test(name), rooted: false, inBlocks: false };
  const ranks = known === "pingpong" || /^(bi_directional_)?bandwidth$/.test(name) ? 2 : table.ranks;
  // nccl-tests' size is that of all ranks' blocks together. So is OSU's only for a reduce-scatter.
  const isPerRank = inBlocks && !reduces;
  const needsRanks = known && PATTERNS[known].busFactor;
  const factorOf = (count: number): number => (known === "multi_pingpong" ? count / 2 : busFactorOf(known!, count));
  const factor = needsRanks ? ranks && factorOf(ranks) : 1;
  const transport = /CCL/i.test(library) ? "nccl" : library.toLowerCase().replace(/\W/g, "");
  const rows = table.rows.map(({ size: printed, figure, type = reduces ? "float" : "int8", wrong }): LoadedRow => {
    const size = printed * (isPerRank ? (ranks ?? 1) : 1);
    const time = table.header!.includes("MB/s") ? undefined : figure;
    const algbw = time === undefined ? figure / 1000 : time > 0 ? size / time / 1000 : undefined;
    const busbw = algbw === undefined || factor === undefined ? undefined : algbw * factor;
    const count = Math.floor(size / (bytesOfType(type) || 1) / (inBlocks ? (ranks ?? 1) : 1));
    const outOfPlace = { time, algbw, busbw, wrong };
    return {
      size,
      count,
      type,
      redop: reduces ? "sum" : "none",
      root: rooted ? 0 : -1,
      transport,
      outOfPlace,
      inPlace: undefined,
    };
  });
  const lacks = `it has no bus bandwidth${isPerRank ? ", and its sizes are those of one rank's block" : ""}`;
  return {
    program: "osu",
    pattern: known ?? name,
    memory: (accelerator || transport === "nccl") && !table.onHost ? "gpu" : "host",
    ranks,
    devices: [],
    versions: version ? { osu: version } : {},
    rows,
    sharedGpu: false,
    interrupted: rows.length === 0,
    stoppedEarly: false,
    wrongData: rows.some(hasWrongData),
    notes: [
      ...(test || given ? [] : ["It does not name its collective. Say which it is with --pattern."]),
      ...(needsRanks && !ranks
        ? [`It does not say how many ranks ran, so ${lacks}. Put its command, such as "mpirun -n 8 osu_…", above it.`]
        : []),
      ...notesOnDamage(table.damaged),
    ],
  };
}
