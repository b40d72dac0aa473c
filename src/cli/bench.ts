import { Argument, type Command, InvalidArgumentError, Option } from "commander";
import { ALGORITHMS } from "../comm/planned/chooser";
import { type DType, ELEMENT_TYPES } from "../core/element";
import type { BuncclError } from "../core/error";
import { OPERATORS } from "../core/operator";
import { MiB } from "../core/size";
import { MAX_RANKS } from "../job/roster";
import type { BenchOptions } from "../measure/bench";
import { PATTERNS, type Pattern, parseSize } from "../measure/sweep";
import { NCCL_TESTS_NAMES } from "../measure/table";
import { addShapeFlags } from "./shape";
import { gpuList, integer, runCommand } from "./support";

/** nccl-tests' exit statuses. */
const STATUS = { internal: 1, cuda: 2, nccl: 3, timeout: 4, unavailable: 5, misuse: 6, wrong: 7 } as const;

export function addBench(program: Command): void {
  const size = (flags: string, help: string, bytes: number): Option =>
    new Option(flags, help).argParser(sizeFlag).default(bytes, `${bytes / MiB}M`);
  const command = program
    .command("bench")
    .description("time and verify a collective, with nccl-tests' flags and table")
    .addArgument(new Argument("<pattern>", "the collective").choices(Object.keys(PATTERNS)))
    .addOption(size("-b, --minbytes <size>", "the first size", 32 * MiB))
    .addOption(size("-e, --maxbytes <size>", "the last size", 32 * MiB))
    .addOption(size("-i, --stepbytes <size>", "added at each step", MiB))
    .option("-f, --stepfactor <N>", "multiplies at each step, in place of -i", integer(1), 1)
    .option("-n, --iters <N>", "timed iterations", integer(1), 20)
    .option("-w, --warmup_iters <N>", "untimed iterations", integer(0), 1)
    .option("-c, --check <N>", "verification passes", integer(0), 1)
    .addOption(
      new Option("-d, --datatype <type>", "an element type, or all").argParser(typesFlag).default(["float32"], "float"),
    )
    .addOption(new Option("-o, --op <op>", "the operator").choices([...OPERATORS, "all"]).default("sum"))
    .option("-r, --root <rank>", "the root, or all (default: the first)", (text) =>
      text === "all" ? -1 : integer(-1)(text),
    )
    .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
    .option("--ranks <N>", "how many ranks (default: one for each GPU, and at least 2)", integer(1, MAX_RANKS))
    .addOption(
      new Option("-g, --ngpus <N>", "use the first N GPUs").argParser(integer(1, MAX_RANKS)).conflicts("devices"),
    )
    .option("--devices <list>", "the GPU of each rank, such as 0,1 or 0,0", (text) => text.split(",").map(integer(0)))
    .addOption(
      new Option("--transport <name>", "how data moves").choices(["auto", "shm", "mpi", "ipc", "nccl"]).default("auto"),
    )
    .addOption(new Option("--arrays <kind>", "on the host, shared means comm.alloc").choices(["ordinary", "shared"]))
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
  addShapeFlags(command)
    .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : STATUS.misuse))
    .action((pattern: Pattern, options: BenchOptions) => runCommand("bench", () => bench(pattern, options), statusOf));
}

async function bench(pattern: Pattern, options: BenchOptions): Promise<number> {
  const { runBench } = await import("../measure/bench");
  const { chooseRanks } = await import("../measure/ranks");
  const { readPlacement } = await import("../job/placement");
  const ranks = await chooseRanks(options);
  if (ranks.on !== "gpu" && !readPlacement().launcher) {
    const { launch } = await import("../job/launcher");
    return await launch(ranks.processes, Bun.main, process.argv.slice(2));
  }
  return (await runBench(pattern, options, ranks)) ? 0 : STATUS.wrong;
}

function statusOf({ code, native }: BuncclError): number {
  if (code === "usage") return STATUS.misuse;
  if (code === "timeout" || code === "unavailable") return STATUS[code];
  if (native?.function.startsWith("nccl")) return STATUS.nccl;
  return native?.function.startsWith("cu") ? STATUS.cuda : STATUS.internal;
}

function sizeFlag(text: string): number {
  try {
    return parseSize(text);
  } catch (error) {
    throw new InvalidArgumentError((error as BuncclError).message);
  }
}

function sharesFlag(text: string): number[] {
  const shares = text
    .trim()
    .split(/\s*[,:]\s*|\s+/)
    .map(Number);
  if (shares.every((share) => share > 0 && Number.isFinite(share))) return shares;
  throw new InvalidArgumentError("It must list numbers above 0, such as 2,1,1.");
}

function typesFlag(text: string): DType[] {
  const names = ELEMENT_TYPES.map(({ name }) => name);
  const chosen = names.filter((name) => ["all", name, NCCL_TESTS_NAMES[name]].includes(text));
  if (chosen.length > 0) return chosen;
  throw new InvalidArgumentError(`Use one of: ${[...names, ...Object.values(NCCL_TESTS_NAMES)].join(", ")}, all.`);
}
