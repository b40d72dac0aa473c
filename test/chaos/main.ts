// The long form of the chaos run. `--help` lists its flags.
import { rmSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { InvalidArgumentError, Option, program } from "commander";
import { doubleEnvironment } from "../support/double";
import { newFolder } from "../support/processes";
import { upTo } from "./dice";
import { FAULTS } from "./fault";
import { jobOf, TRANSPORTS } from "./job";
import { runChaos } from "./run";

function count(text) {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError("It must be a whole number from 1 up.");
  return Number(text);
}

const { jobs, seed, parallel, on, transport, fault, seconds, show } = program
  .description("Runs random jobs, half of them with a fault, and checks how each ends.")
  .option("--jobs <n>", "how many jobs", count, 100)
  .option("--seed <s>", "the first job's seed; each next job's is one more", count, 1)
  .option("--parallel <k>", "how many jobs at a time", count, Math.ceil(availableParallelism() / 2))
  .addOption(new Option("--on <where>", "where buffers live").choices(["host", "gpu", "double"]).default("host"))
  .addOption(new Option("--transport <name>", "one for all jobs").choices(Object.values(TRANSPORTS).flat()))
  .addOption(new Option("--fault <kind>", "one for all jobs").choices(FAULTS))
  .option("--seconds <s>", "start no job after this long", count)
  .option("--show", "print the first job's steps, and run nothing")
  .parse()
  .opts();
const seeds = upTo(jobs).map((i) => seed + i);

if (show) {
  const { steps, ...rest } = jobOf(seed, { onGpu: on !== "host", transport, fault });
  console.log([JSON.stringify(rest), ...steps.map((step, i) => `${i} ${JSON.stringify(step)}`)].join("\n"));
  process.exit();
}

const folder = newFolder();
process.env.TMPDIR = folder;
process.env.BUNCCL_CACHE ??= join(folder, "cache");
process.on("exit", () => rmSync(folder, { recursive: true, force: true }));
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));
process.setMaxListeners(0);

const gpus = {
  gpu: () => ({ NCCL_SOCKET_IFNAME: "lo", NCCL_IB_DISABLE: "1" }),
  double: (n) => doubleEnvironment({ DOUBLE_GPUS: String(n) }),
}[on];
const settings = { seeds, parallel, transport, fault, gpus, isReal: on === "gpu", seconds };
const { summary, failures, unstarted } = await runChaos({ ...settings, onFailure: (text) => console.log(text) });
console.log(unstarted > 0 ? `${summary}, ${unstarted} not started` : summary);
process.exitCode = failures.length + unstarted > 0 ? 1 : 0;
