// `bun bench`: the microbenchmarks, then bunccl beside the peers that are installed.
import { cpus } from "node:os";
import { Device } from "bunccl";
import { Command, Option } from "commander";
import { integer } from "../src/cli/support";
import { MiB } from "../src/core/size";
import { hostKernels } from "../src/host/kernels";
import { parseSize } from "../src/measure/timing/sizes";
import type { Entry } from "./compare/contender";
import { hostEntries, mpiCompilers, mpiEntries } from "./compare/entries";
import { frameworkEntries, gpuEntries, processEntries, thinNcclEntries } from "./compare/gpu-entries";
import { race } from "./compare/race";
import { micro } from "./micro";
import { scratchFolder } from "./support";

const SIZES = {
  host: { short: "8,1K,64K,1M,16M", full: "8,64,256,1K,4K,16K,64K,256K,1M,4M,16M,64M,128M" },
  gpu: { short: "1K,64K,1M,16M,256M", full: "8,1K,64K,1M,4M,16M,64M,256M" },
};

const PATTERNS = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "alltoall", "pingpong"];

const list = (text: string): string[] => text.split(",");

const program = new Command("bun bench");
const options = program
  .option("--full", "more sizes and more rounds, without the microbenchmarks")
  .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
  .option("--ranks <list>", "such as 2,4,8", (text) => list(text).map(integer(2)))
  .option("--sizes <list>", "such as 1K,1M")
  .option("--patterns <list>", `on the host, any of ${PATTERNS.join(", ")}`, list, PATTERNS.slice(0, 2))
  .option("--processes", "on GPUs, a process for each rank in place of one for all")
  .option(
    "--bindings",
    "only what a call costs: bunccl/mpi and bunccl/nccl beside C, and a Communicator beside PyTorch",
  )
  .option("--rounds <N>", "turns that each library gets at each size", integer(1))
  .option("--mpi <list>", "the roots of MPI installations, in place of those on PATH", list, [])
  .option("--no-gloo", "leave out Gloo, which is slow to start")
  .option("--no-pin", "let the scheduler place the host ranks")
  .parse()
  .opts<{
    full?: true;
    on?: "host" | "gpu";
    ranks?: number[];
    sizes?: string;
    patterns: string[];
    processes?: true;
    bindings?: true;
    rounds?: number;
    mpi: string[];
    gloo: boolean;
    pin: boolean;
  }>();

const gpus = options.on === "host" ? 0 : Device.count();
const on = options.on ?? (gpus > 0 ? "gpu" : "host");
const sizes = list(options.sizes ?? SIZES[on][options.full ? "full" : "short"]).map(parseSize);
const unknown = options.patterns.find((pattern) => !PATTERNS.slice(0, on === "gpu" ? 2 : undefined).includes(pattern));
if (unknown) program.error(`There is no pattern ${unknown} for --on ${on}.`);
const rounds = options.rounds ?? (options.full || options.bindings ? 15 : 5);

const folder = scratchFolder();
if (options.bindings) {
  await bindings();
} else {
  if (!options.full) await micro();
  for (const ranks of options.ranks ?? [Math.max(2, gpus)]) await collectives(ranks);
}

/** Where a buffer has a block for each rank, the size is that of one block. */
async function collectives(ranks: number): Promise<void> {
  const course = { patterns: options.patterns, sizes, rounds };
  const blocks = options.patterns.some((pattern) => /gather|scatter|alltoall/.test(pattern)) ? ranks : 1;
  const setup = { folder, maxBytes: Math.max(MiB, ...sizes) * blocks };
  if (on === "host") {
    const title = `${ranks} processes, ${cpus()[0]?.model}, ${hostKernels().name}`;
    return await race(hostEntries(setup, ranks, options), folder, { ...course, title, minIterations: 1 });
  }
  using first = new Device(0);
  const title = `${ranks} ${options.processes ? "processes" : "ranks"} ${ranks > gpus ? `sharing ${gpus} ×` : "on"} ${first.name}`;
  const devices = Array.from({ length: ranks }, (_, rank) => rank % gpus);
  const entries = (options.processes ? processEntries : gpuEntries)(setup, devices);
  await race(entries, folder, { ...course, title, minIterations: 20 });
}

async function bindings(): Promise<void> {
  const setup = { folder, maxBytes: MiB };
  const compare = async (title: string, entries: Entry[]): Promise<void> => {
    const pinned = entries.map((entry) => ({ ...entry, pin: options.pin }));
    if (entries.length > 1)
      await race(pinned, folder, { title, patterns: ["loop"], sizes: [8], rounds, minIterations: 2000 });
  };
  for (const compiler of mpiCompilers(options.mpi))
    await compare("all-reduce on 2 processes", mpiEntries(setup, 2, compiler));
  if (on === "host") return;
  await compare("all-reduce on one GPU rank, out of place", thinNcclEntries(setup));
  await compare("all-reduce on one GPU rank, in place", frameworkEntries(setup));
}
