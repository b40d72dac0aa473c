import { Argument, type Command, InvalidArgumentError, Option } from "commander";
import { type BuncclError, note } from "../core/error";
import { formatBytes } from "../core/size";
import { ALGORITHMS, asksForMpi, infoOf } from "../core/transports";
import { readPlacement } from "../job/bootstrap/placement";
import { MAX_RANKS } from "../job/health/rank-table";
import { BENCH_TRANSPORTS, type BenchOptions, EXIT_STATUS } from "../measure/bench/options";
import { PATTERNS, type Pattern } from "../measure/timing/patterns";
import { addTestsFlags } from "./nccl-tests";
import { addShapeFlags, factors } from "./shape";
import { choice, gpuList, integer, listOf, runCommand } from "./support";

/** Up to here, a number is likelier to count one machine's ranks than a benchmark's iterations. */
const FEW_ITERATIONS = 16;

export function addBench(program: Command): void {
  benchFlags(program.command("bench"))
    .exitOverride(({ exitCode }) => process.exit(exitCode === 1 ? EXIT_STATUS.misuse : exitCode))
    .action((patterns: Pattern[], options: BenchOptions, command: Command) => {
      checkSizes(command);
      return runCommand("bench", () => bench(patterns, options), statusOf);
    });
}

/** For a command with `benchFlags`, once it has been parsed. */
export function checkSizes(command: Command): void {
  const { minbytes, maxbytes } = command.opts<BenchOptions>();
  const sizes = `-b (${formatBytes(minbytes)}) is above -e (${formatBytes(maxbytes)}). Both are 32M by default.`;
  if (minbytes > maxbytes) command.error(`error: ${sizes}`, { exitCode: EXIT_STATUS.badFlag });
}

/** `bunccl sweep` checks its files with these too. */
export function benchFlags(command: Command): Command {
  command
    .description("time and verify traffic patterns, with nccl-tests' flags and table")
    .addArgument(
      new Argument("[patterns]", `one or more, with commas, of ${Object.keys(PATTERNS).join(", ")}`)
        .argParser((text) => listOf(text, patternFlag))
        .default(["all_reduce"], "all_reduce"),
    );
  addTestsFlags(command.optionsGroup("As in nccl-tests:"))
    .optionsGroup("Ranks, transports and output:")
    .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
    .option("--ranks <N>", "how many ranks (default: one for each GPU, and at least 2)", integer(1, MAX_RANKS))
    .addOption(
      new Option("--devices <list>", "the GPU of each rank, such as 0,1 or 0,0").argParser(gpuList).conflicts("ngpus"),
    )
    .option("--processes", "on GPUs, a process for each rank in place of one for all")
    .addOption(
      new Option("--transport <list>", `one or more of ${BENCH_TRANSPORTS.join(", ")}`)
        .argParser((text) => listOf(text, choice(BENCH_TRANSPORTS)))
        .default(["auto"], "auto"),
    )
    .addOption(new Option("--arrays <kind>", "on the host, shared means comm.alloc").choices(["ordinary", "shared"]))
    .option("--peers <list>", "whom the root talks to in pingpong, incast and one_to_many", gpuList)
    .option("--pairs <N>", "of multi_pingpong (default: all)", integer(1))
    .option("--grid <factors>", "the ranks along each axis of halo, such as 2x2x1", factors)
    .option("--warmup_ms <N>", "the most to spend on short calls before a pattern is timed", integer(0), 300)
    .option("--csv <file>", "also write the rows as CSV")
    .option("--trace <file>", "write a timeline of all ranks, for ui.perfetto.dev; it slows the calls")
    .optionsGroup("Multi-path collectives:")
    .option("--topology <source>", "a preset or a file, whose GPU numbers the flags then use")
    .addOption(
      new Option("--members <list>", "the GPUs or ranks that hold data (default: all but the helpers)")
        .argParser(gpuList)
        .conflicts(["devices", "ngpus"]),
    )
    .option("--helpers <list>", "those that relay: a list, rest, idle or none", (text) =>
      text === "rest" || text === "idle" ? text : text === "none" ? [] : gpuList(text),
    )
    .option("--paths <list>", "paths picked by hand, such as 0-1,0-2-1,0-3-1")
    .option("--shares <list>", "each path's part of the data, such as 2,1,1", sharesFlag)
    .addOption(new Option("--algorithm <name>", "planned skips the timing, and plans every size").choices(ALGORITHMS))
    .option("--rehearse", "run all the topology's GPUs on GPU 0");
  return addShapeFlags(command.optionsGroup("Composed collectives:"));
}

async function bench(patterns: readonly Pattern[], options: BenchOptions): Promise<number> {
  const { setUp } = await import("../measure/bench/setup");
  const { startRanks } = await import("./ranks");
  const setup = await setUp(patterns, options);
  noteIfRanksWereMeant(options);
  const wantsMpi =
    setup.transports.some((name) => name === "aggregated" || asksForMpi(name)) ||
    (options.transports ?? []).some((name) => infoOf(name)?.needsMpi);
  const status = setup.isJob ? await startRanks(setup.processes, wantsMpi, setup.on === "gpu") : undefined;
  return status ?? (await (await import("../measure/bench/run")).runBench(patterns, options, setup));
}

/** `bunccl run`, mpirun and srun all take -n for the ranks. */
function noteIfRanksWereMeant({ iters = 0, ranks, ngpus, devices, members }: BenchOptions): void {
  if (iters < 2 || iters > FEW_ITERATIONS || (ranks ?? ngpus ?? devices ?? members) || readPlacement().launcher) return;
  if (process.argv.some((word) => word.startsWith("-n")))
    note(`-n ${iters} means ${iters} timed iterations, as in nccl-tests. For ${iters} ranks, use --ranks ${iters}.`);
}

function statusOf({ code, native }: BuncclError): number {
  if (code === "usage") return EXIT_STATUS.misuse;
  if (code === "timeout" || code === "unavailable") return EXIT_STATUS[code];
  if (native?.function.startsWith("nccl")) return EXIT_STATUS.nccl;
  const { vendor } = require("../cuda/internal") as typeof import("../cuda/internal");
  return native && vendor.ownsFunction(native.function) ? EXIT_STATUS.gpu : EXIT_STATUS.internal;
}

function patternFlag(text: string): Pattern {
  const name = text.replace(/_perf(_mpi)?$/, "");
  if (Object.hasOwn(PATTERNS, name)) return name as Pattern;
  throw new InvalidArgumentError(`Allowed choices are ${Object.keys(PATTERNS).join(", ")}.`);
}

function sharesFlag(text: string): number[] {
  const shares = text
    .trim()
    .split(/\s*[,:]\s*|\s+/)
    .map(Number);
  if (shares.every((share) => share > 0 && Number.isFinite(share))) return shares;
  throw new InvalidArgumentError("It must list numbers above 0, such as 2,1,1.");
}
