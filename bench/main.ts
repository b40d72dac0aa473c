// `bun bench`: the microbenchmarks, then bunccl beside the peers that are installed.
import { cpus } from "node:os";
import { Device } from "bunccl";
import { Command, Option } from "commander";
import { integer } from "../src/cli/support";
import { MiB } from "../src/core/size";
import { hostKernels } from "../src/host/kernels";
import { parseSize } from "../src/measure/timing/sizes";
import type { Entry } from "./compare/contender";
import { mpiEntries } from "./compare/entries";
import { frameworkEntries, gpuEntries, processEntries, thinNcclEntries } from "./compare/gpu-entries";
import { findMpis } from "./compare/mpis";
import { race } from "./compare/race";
import { compare, DEFAULT_PATTERNS, EFFORTS, libraries, PATTERNS } from "./loop/compare";
import { micro } from "./micro";
import { scratchFolder } from "./support";

const SIZES = {
  host: { short: "8,1K,64K,1M,16M", full: "8,64,512,4K,32K,256K,2M,16M" },
  gpu: { short: "1K,64K,1M,16M,256M", full: "8,1K,64K,1M,4M,16M,64M,256M" },
};

/** All that the GPU's workers and Gloo's have. */
const BASIC_PATTERNS = ["all_reduce", "broadcast"];

const list = (text: string): string[] => text.split(",");

const program = new Command("bun bench");
const options = program
  .option("--full", "more sizes and rounds, and on the host the warm loop too, without the microbenchmarks")
  .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
  .option("--ranks <list>", "such as 2,4,8", (text) => list(text).map(integer(2)))
  .option("--sizes <list>", "such as 1K,1M")
  .option("--patterns <list>", `on the host, any of ${PATTERNS.join(", ")}`, list)
  .addOption(new Option("--loop <length>", "on the host, only this one").choices(Object.keys(EFFORTS)))
  .option("--processes", "on GPUs, a process for each rank in place of one for all")
  .option(
    "--bindings",
    "only what a call costs: bunccl/mpi and bunccl/nccl beside C, and a Communicator beside PyTorch",
  )
  .option("--rounds <N>", "turns that each library gets", integer(1))
  .option("--mpi <list>", "the roots of MPI installations, in place of those on PATH", list, [])
  .option("--gloo", `on the host, Gloo too, for ${BASIC_PATTERNS.join(" and ")}`)
  .parse()
  .opts<{
    full?: true;
    on?: "host" | "gpu";
    ranks?: number[];
    sizes?: string;
    patterns?: string[];
    loop?: keyof typeof EFFORTS;
    processes?: true;
    bindings?: true;
    rounds?: number;
    mpi: string[];
    gloo?: true;
  }>();

const gpus = options.on === "host" ? 0 : Device.count();
const on = options.on ?? (gpus > 0 ? "gpu" : "host");
const sizes = list(options.sizes ?? SIZES[on][options.full ? "full" : "short"]).map(parseSize);
const isBasic = on === "gpu" || options.gloo;
const patterns = options.patterns ?? (isBasic ? BASIC_PATTERNS : DEFAULT_PATTERNS);
const unknown = patterns.find((pattern) => !(isBasic ? BASIC_PATTERNS : PATTERNS).includes(pattern));
if (unknown) program.error(`There is no pattern ${unknown} for ${options.gloo ? "--gloo" : `--on ${on}`}.`);

const folder = scratchFolder();
if (options.bindings) {
  await bindings();
} else {
  if (!options.full) await micro();
  for (const ranks of options.ranks ?? [Math.max(2, gpus)]) await (on === "host" ? onHost : onGpus)(ranks);
}

function onHost(ranks: number): void {
  const all = libraries(ranks, findMpis(options.mpi, folder), options.gloo === true);
  const rounds = options.rounds ?? (options.full ? 3 : 1);
  for (const loop of options.loop ? [options.loop] : options.full ? (["cold", "warm"] as const) : (["cold"] as const)) {
    const title = `The user's loop, ${loop}: ${ranks} processes, ${cpus()[0]?.model}, ${hostKernels().name}`;
    compare(all, folder, { title, ranks, effort: EFFORTS[loop], patterns, sizes, rounds });
  }
}

async function onGpus(ranks: number): Promise<void> {
  using first = new Device(0);
  const title = `${ranks} ${options.processes ? "processes" : "ranks"} ${ranks > gpus ? `sharing ${gpus} ×` : "on"} ${first.name}`;
  const devices = Array.from({ length: ranks }, (_, rank) => rank % gpus);
  const setup = { folder, maxBytes: Math.max(MiB, ...sizes) };
  const entries = (options.processes ? processEntries : gpuEntries)(setup, devices);
  const rounds = options.rounds ?? (options.full ? 15 : 5);
  await race(entries, folder, { title, patterns, sizes, rounds, minIterations: 20 });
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
