// `bun bench`: the microbenchmarks, then bunccl beside the peers that are installed.
import { cpus } from "node:os";
import { Device } from "bunccl";
import { Command, Option } from "commander";
import { choice, integer } from "../src/cli/support";
import { MiB } from "../src/core/size";
import { ACCUMULATIONS, type Accumulation, STREAM_TRANSPORTS, type StreamTransportName } from "../src/core/transports";
import { hostKernels } from "../src/host/kernels";
import { parseSize } from "../src/measure/timing/sizes";
import type { Entry } from "./compare/contender";
import { mpiEntries } from "./compare/entries";
import { frameworkEntries, thinNcclEntries } from "./compare/gpu-entries";
import { findMpis } from "./compare/mpis";
import { race } from "./compare/race";
import { compareOnGpus, INTERFACES } from "./gpu/compare";
import { CLOCKS, DTYPES } from "./gpu/measure";
import { DEFAULT_PATTERNS as GPU_DEFAULTS, PATTERNS as GPU_PATTERNS } from "./gpu/patterns";
import { compare, DEFAULT_PATTERNS, EFFORTS, libraries, PATTERNS } from "./loop/compare";
import { micro } from "./micro";
import { scratchFolder } from "./support";

const SIZES = {
  host: { short: "8,1K,64K,1M,16M", full: "8,64,512,4K,32K,256K,2M,16M" },
  gpu: { short: "4K,64K,1M,16M", full: "4K,16K,64K,256K,1M,4M,16M,64M" },
};

const list = (text: string): string[] => text.split(",");

const someOf =
  (names: readonly string[]) =>
  (text: string): string[] =>
    list(text).map(choice(names));

const program = new Command("bun bench");
const options = program
  .option("--full", "more sizes and rounds, and on the host the warm loop too, without the microbenchmarks")
  .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
  .option("--ranks <list>", "such as 2,4,8", (text) => list(text).map(integer(2)))
  .option("--sizes <list>", "such as 1K,1M")
  .option("--patterns <list>", `any of ${PATTERNS.join(", ")}; on GPUs, defined_sum too`, list)
  .addOption(new Option("--loop <length>", "on the host, only this one").choices(Object.keys(EFFORTS)))
  .option("--through <list>", `on GPUs, any of ${INTERFACES.join(", ")}`, someOf(INTERFACES), ["group", "threads"])
  .option("--clocks <list>", `on GPUs, any of ${CLOCKS.join(", ")}`, someOf(CLOCKS), ["host", "device"])
  .option("--dtypes <list>", "on GPUs", someOf(DTYPES), [...DTYPES])
  .addOption(new Option("--transport <name>", "on GPUs, in place of auto").choices(STREAM_TRANSPORTS))
  .addOption(new Option("--accumulate <type>", "on GPUs").choices(ACCUMULATIONS))
  .option("--skew <elements>", "on GPUs, how much later each rank's views start than the last's", integer(0, 15), 0)
  .option(
    "--bindings",
    "only what a call costs: bunccl/mpi and bunccl/nccl beside C, and a Communicator beside PyTorch",
  )
  .option("--rounds <N>", "turns that each library gets", integer(1))
  .option("--mpi <list>", "the roots of MPI installations, in place of those on PATH", list, [])
  .parse()
  .opts<{
    full?: true;
    on?: "host" | "gpu";
    ranks?: number[];
    sizes?: string;
    patterns?: string[];
    loop?: keyof typeof EFFORTS;
    through: (typeof INTERFACES)[number][];
    clocks: (typeof CLOCKS)[number][];
    dtypes: (typeof DTYPES)[number][];
    transport?: StreamTransportName;
    accumulate?: Accumulation;
    skew: number;
    bindings?: true;
    rounds?: number;
    mpi: string[];
  }>();

// Ranks that share a GPU then have a hardware queue each.
process.env.CUDA_DEVICE_MAX_CONNECTIONS ??= "32";
const gpus = options.on === "host" ? 0 : Device.count();
const on = options.on ?? (gpus > 0 ? "gpu" : "host");
const sizes = list(options.sizes ?? SIZES[on][options.full ? "full" : "short"]).map(parseSize);
const known = on === "gpu" ? Object.keys(GPU_PATTERNS) : PATTERNS;
const patterns = options.patterns ?? (on === "gpu" ? GPU_DEFAULTS : DEFAULT_PATTERNS);
const unknown = patterns.find((pattern) => !known.includes(pattern));
if (unknown) program.error(`There is no pattern ${unknown} for --on ${on}.`);

const folder = scratchFolder();
if (options.bindings) {
  await bindings();
} else {
  if (!options.full) await micro();
  for (const ranks of options.ranks ?? [Math.max(2, gpus)]) await (on === "host" ? onHost : onGpus)(ranks);
}

function onHost(ranks: number): void {
  const all = libraries(ranks, findMpis(options.mpi, folder));
  const rounds = options.rounds ?? (options.full ? 3 : 1);
  for (const loop of options.loop ? [options.loop] : options.full ? (["cold", "warm"] as const) : (["cold"] as const)) {
    const title = `The user's loop, ${loop}: ${ranks} processes, ${cpus()[0]?.model}, ${hostKernels().name}`;
    compare(all, folder, { title, ranks, effort: EFFORTS[loop], patterns, sizes, rounds });
  }
}

async function onGpus(ranks: number): Promise<void> {
  const { dtypes, clocks, transport, accumulate, skew } = options;
  const rounds = options.rounds ?? (options.full ? 7 : 3);
  for (const through of options.through)
    await compareOnGpus({ ranks, through, transport, accumulate, patterns, dtypes, sizes, clocks, rounds, skew });
}

async function bindings(): Promise<void> {
  const setup = { folder, maxBytes: MiB };
  const course = { patterns: ["loop"], sizes: [8], rounds: options.rounds ?? 15, minIterations: 2000 };
  const run = async (title: string, entries: Entry[]): Promise<void> => {
    if (entries.length > 1) await race(entries, folder, { ...course, title });
  };
  for (const mpi of findMpis(options.mpi, folder)) await run("all-reduce on 2 processes", mpiEntries(mpi));
  if (on === "host") return;
  await run("all-reduce on one GPU rank, out of place", thinNcclEntries(setup));
  await run("all-reduce on one GPU rank, in place", frameworkEntries(setup));
}
