// nccl-tests' flags, under its own short and long names.
import { type Command, InvalidArgumentError, Option } from "commander";
import type { BuncclError } from "../core/error";
import { MiB } from "../core/size";
import { MAX_RANKS } from "../job/health/rank-table";
import { EXIT_STATUS } from "../measure/bench/options";
import { CASE_OPS, CASE_TYPES, type CaseType, printedName } from "../measure/timing/elements";
import { parseSize } from "../measure/timing/sizes";
import { integer, listOf } from "./support";

const MAX_ITERATIONS = 100_000_000;
const DEVICE_API =
  "It is for kernels written against NCCL's device API, which only nccl-tests has. For bunccl's own kernels, use --transport ipc.";

function refusal(message: string, exitCode: number): InvalidArgumentError {
  return Object.assign(new InvalidArgumentError(message), { exitCode });
}

/** A flag that is accepted only with the value that changes nothing. */
function refused(flags: string, harmless: string | undefined, why: string, status: number): Option {
  return new Option(flags).hideHelp().argParser((text) => {
    if (text !== harmless) throw refusal(why, status);
  });
}

export function addTestsFlags(command: Command): Command {
  const size = (flags: string, help: string, bytes: number): Option =>
    new Option(flags, help).argParser(sizeFlag).default(bytes, `${bytes / MiB}M`);
  const threads = "bunccl drives GPUs from one thread. Use -g for several GPUs, or --processes for a process for each.";
  return command
    .addOption(refused("-t, --nthreads <N>", "1", threads, EXIT_STATUS.unavailable))
    .option("-g, --ngpus <N>", "the GPUs of each process", integer(1, MAX_RANKS))
    .addOption(size("-b, --minbytes <size>", "the first size", 32 * MiB))
    .addOption(size("-e, --maxbytes <size>", "the last size", 32 * MiB))
    .addOption(size("-i, --stepbytes <size>", "added at each step", MiB))
    .option("-f, --stepfactor <N>", "multiplies at each step, in place of -i", integer(1), 1)
    .option(
      "-n, --iters <N>",
      "timed iterations, not ranks (default: samples of 20 or more)",
      integer(1, MAX_ITERATIONS),
    )
    .option("-w, --warmup_iters <N>", "untimed iterations", integer(0, MAX_ITERATIONS), 1)
    .option("-m, --agg_iters <N>", "calls in each iteration", integer(1, MAX_ITERATIONS), 1)
    .option("-N, --run_cycles <N>", "repeats of the sweep; 0 is for ever", integer(0), 1)
    .addOption(new Option("-o, --op <op>", "the operator").choices([...CASE_OPS, "all"]).default("sum"))
    .addOption(
      new Option("-d, --datatype <type>", "element types, with commas, or all")
        .argParser((text) => listOf(text, typesFlag))
        .default(["float32"], "float"),
    )
    .option("-r, --root <rank>", "the root, or all (default: the first)", (text) =>
      text === "all" ? -1 : integer(-1)(text),
    )
    .option("-c, --check <N>", "verification passes", integer(0), 1)
    .option("-p, --parallel_init <0|1>", "has no effect on one thread", integer(0, 1), 0)
    .option("-z, --blocking <0-3>", "1: wait and meet after each call; 2: only wait; 3: meet untimed", integer(0, 3), 0)
    .option("-y, --stream_null <0|1>", "run NCCL on the default stream", integer(0, 1), 0)
    .option("-T, --timeout <seconds>", "for any one wait (default: BUNCCL_TIMEOUT, or 10 minutes)", integer(0), 0)
    .option(
      "-G, --cudagraph <N>",
      "capture the iterations in a graph, and launch it N times",
      integer(0, MAX_ITERATIONS),
      0,
    )
    .option("-C, --report_cputime <0|1>", "show the time to enqueue", integer(0, 1), 0)
    .option("-a, --average <0-3>", "the time of: 0 rank 0, 1 the mean, 2 the fastest, 3 the slowest", integer(0, 3), 3)
    .option(
      "-R, --local_register <0-2>",
      "1 registers buffers with NCCL, and 2 makes symmetric windows",
      integer(0, 2),
      0,
    )
    .option("-x, --cta_policy <0-2>", "NCCL's policy: 0 default, 1 efficiency, 2 zero", integer(0, 2))
    .addOption(refused("-D, --device_implementation <N>", "0", DEVICE_API, EXIT_STATUS.badFlag))
    .addOption(refused("-V, --device_cta_count <N>", undefined, DEVICE_API, EXIT_STATUS.badFlag))
    .option("-S, --report_timestamps <0|1>", "add the time of day to each row", integer(0, 1), 0)
    .option("-J, --output_file <file>", "also write the results as JSON", jsonName)
    .option("-M, --memory <0|1>", "add the GPU's memory in use to the footer", integer(0, 1), 0)
    .option("-u, --unalign <N>", "shift the buffers by this many elements", integer(0, MiB), 0)
    .option(
      "-I, --per_iter_timing <0|1>",
      "also time each iteration alone, for percentiles and samples",
      integer(0, 1),
      0,
    )
    .option("-K, --per_iter_skip <N>", "leave the first samples out of those statistics", integer(0), 0);
}

export function sizeFlag(text: string): number {
  try {
    return parseSize(text);
  } catch (error) {
    throw refusal((error as BuncclError).message, EXIT_STATUS.badFlag);
  }
}

export function jsonName(text: string): string {
  if (/\.json$/i.test(text)) return text;
  throw new InvalidArgumentError("The name must end in .json.");
}

function typesFlag(text: string): CaseType[] {
  const chosen = CASE_TYPES.filter((name) => ["all", name, printedName(name)].includes(text));
  if (chosen.length > 0) return chosen;
  throw new InvalidArgumentError(
    `Use one of: ${[...new Set(CASE_TYPES.flatMap((name) => [name, printedName(name)]))].join(", ")}, all.`,
  );
}
