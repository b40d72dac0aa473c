// What the two commands of this folder share.
import { rmSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { Option, program } from "commander";
import { doubleEnvironment } from "../support/double";
import { count } from "../support/flags";
import { newFolder } from "../support/processes";
import { TRANSPORTS } from "./job";

export const command = program
  .option("--seed <s>", "the first job's seed; each next job's is one more", count, 1)
  .option("--parallel <k>", "how many jobs at a time", count, Math.ceil(availableParallelism() / 2))
  .addOption(new Option("--on <where>", "where buffers live").choices(["host", "gpu", "double"]).default("host"))
  .addOption(new Option("--transport <name>", "one for all jobs").choices(Object.values(TRANSPORTS).flat()))
  .option("--seconds <s>", "start no job after this long", count);

/** Keeps this process's files in a folder that goes with it. Returns the settings for `--on`, as `onGpus` gives them. */
export function prepareFor(on) {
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
  return { gpus, isReal: on === "gpu", onFailure: (text) => console.log(text) };
}
