import { type Command, Option } from "commander";
import { asksForMpi, TRANSPORTS } from "../core/transports";
import { MAX_RANKS } from "../job/health/rank-table";
import type { DoctorOptions } from "../measure/doctor/run";
import { jsonName } from "./nccl-tests";
import { gpuList, integer, runCommand } from "./support";

export function addDoctor(program: Command): void {
  program
    .command("doctor")
    .description("check this machine's libraries, GPUs and links, or under a launcher, those of a job")
    .addOption(new Option("--devices <list>", "the GPUs to check (default: all)").argParser(gpuList).conflicts("ranks"))
    .option("--ranks <N>", "measure between this many processes, in place of peer copies", integer(2, MAX_RANKS))
    .addOption(
      new Option("--on <memory>", "what ranks send; the default is gpu if there is one").choices(["host", "gpu"]),
    )
    .addOption(new Option("--transport <name>", "between ranks").choices(TRANSPORTS).default("auto"))
    .option("--topology <source>", "the GPUs and links that this machine should have; what it lacks is a failure")
    .option("--timeout <seconds>", "the deadline for each pair", integer(1, 86_400), 10)
    .addOption(new Option("--no-matrix", "measure no pairs").conflicts(["save", "output_file"]))
    .option("--save <file>", "write the measured topology, for the planner")
    .option("-J, --output_file <file>", "write the matrix, for bunccl report", jsonName)
    .option("--json", "print the findings and the matrix as JSON")
    .option("--strict", "fail on a warning too, such as a slow link")
    .option("--verbose", "list the paths at which each missing library was sought")
    .action((options: DoctorOptions) => runCommand("doctor", () => doctor(options)));
}

async function doctor(options: DoctorOptions): Promise<number> {
  const { checkDoctorFlags, runDoctor } = await import("../measure/doctor/run");
  const { startRanks } = await import("./ranks");
  const { ranks } = options;
  checkDoctorFlags(options);
  const status = ranks && (await startRanks(ranks, asksForMpi(options.transport), options.on !== "host"));
  const { formatJson } = await import("./output");
  return status ?? (await runDoctor(options, formatJson));
}
