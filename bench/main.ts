// `bun bench`: the microbenchmarks, then bunccl beside the peers that are installed.
import { mkdtempSync, rmSync } from "node:fs";
import { cpus, tmpdir } from "node:os";
import { join } from "node:path";
import { Device } from "bunccl";
import { Command, Option } from "commander";
import { integer } from "../src/cli/support";
import { MiB } from "../src/core/size";
import { hostKernels } from "../src/host/kernels";
import { parseSize } from "../src/measure/sweep";
import { gpuEntries, hostEntries } from "./entries";
import { micro } from "./micro";
import { race } from "./race";

const SIZES = {
  host: { short: "8,1K,64K,1M,16M", full: "8,64,256,1K,4K,16K,64K,256K,1M,4M,16M,64M,128M" },
  gpu: { short: "1K,64K,1M,16M,256M", full: "8,1K,64K,1M,4M,16M,64M,256M" },
};

const list = (text: string): string[] => text.split(",");

const options = new Command("bun bench")
  .option("--full", "more sizes and more rounds, without the microbenchmarks")
  .addOption(new Option("--on <memory>", "the default is gpu if there is one").choices(["host", "gpu"]))
  .option("--ranks <list>", "such as 2,4,8", (text) => list(text).map(integer(2)))
  .option("--sizes <list>", "such as 1K,1M")
  .option("--patterns <list>", "the collectives", list, ["all_reduce", "broadcast"])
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
    rounds?: number;
    mpi: string[];
    gloo: boolean;
    pin: boolean;
  }>();

const gpus = options.on === "host" ? 0 : Device.count();
const on = options.on ?? (gpus > 0 ? "gpu" : "host");
const sizes = list(options.sizes ?? SIZES[on][options.full ? "full" : "short"]).map(parseSize);
if (!options.full) await micro();

const setup = { folder: mkdtempSync(join(tmpdir(), "bunccl-bench-")), maxBytes: Math.max(MiB, ...sizes) };
try {
  for (const ranks of options.ranks ?? [Math.max(2, gpus)]) {
    const course = { patterns: options.patterns, sizes, rounds: options.rounds ?? (options.full ? 15 : 5) };
    if (on === "host") {
      const title = `${ranks} processes, ${cpus()[0]?.model}, ${hostKernels().name}`;
      await race(hostEntries(setup, ranks, options), setup.folder, { ...course, title, minIterations: 1 });
    } else {
      using first = new Device(0);
      const title = `${ranks} ranks ${ranks > gpus ? `sharing ${gpus} ×` : "on"} ${first.name}`;
      const devices = Array.from({ length: ranks }, (_, rank) => rank % gpus);
      await race(gpuEntries(setup, devices), setup.folder, { ...course, title, minIterations: 20 });
    }
  }
} finally {
  rmSync(setup.folder, { recursive: true });
}
