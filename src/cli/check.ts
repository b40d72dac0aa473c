import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import type { Command } from "commander";
import { show, usageError } from "../core/error";
import { readPlacement } from "../job/bootstrap/placement";
import type { CheckOptions } from "../measure/check/run";
import { ownCommand } from "./command";
import { gpuList, integer, listOf, runCommand } from "./support";

const DEFAULT_FOLDER = "bunccl-check";

interface CheckFlags extends CheckOptions {
  readonly out?: string;
}

export function addCheck(program: Command): void {
  const command = program
    .command("check")
    .description("verify every GPU path on this machine, and write a report against NCCL")
    .option("--devices <list>", "the only GPUs to touch (default: all)", gpuList)
    .option("--quick", "fewer sizes, types and iterations, for CI")
    .option("--only <list>", "paths, or words of their names, such as group/ipc or graph,staged", (text) =>
      listOf(text, String),
    )
    .option("--timeout <seconds>", "the deadline for each path (default: 900, or 120 with --quick)", integer(1, 86_400))
    .option(
      "-o, --out <folder>",
      `a new or empty folder (default: ${DEFAULT_FOLDER}, then ${DEFAULT_FOLDER}.0 and so on)`,
    )
    .action((flags: CheckFlags) => runCommand("check", () => check(flags)));
  command
    .command("training <what> <devices>", { hidden: true })
    .action((what: string, devices: string) =>
      runCommand("check", async () =>
        (await import("../measure/check/training")).checkTraining(what, gpuList(devices)),
      ),
    );
}

async function check(flags: CheckFlags): Promise<number> {
  const { launcher, size } = readPlacement();
  if (size > 1 || launcher === "mpirun" || launcher === "bunccl run")
    throw usageError(`It starts its own ranks, so run it without ${launcher}.`);
  const { prepareCheck, runCheck } = await import("../measure/check/run");
  const { makeFolder } = await import("./output");
  const prepared = prepareCheck(flags);
  const folder = flags.out ?? unusedName();
  makeFolder(folder, "--out");
  if (readdirSync(folder).length > 0)
    throw usageError(`--out names ${show(folder)}, which is not empty. Name another folder, or leave it out.`);
  makeFolder(join(folder, "logs"), "--out");
  return await runCheck(prepared, ownCommand(), folder);
}

function unusedName(): string {
  let name = DEFAULT_FOLDER;
  for (let number = 0; existsSync(name); number++) name = `${DEFAULT_FOLDER}.${number}`;
  return name;
}
