import { type Command, Option } from "commander";
import { type DataCallName, DATA_CALL_NAMES as NAMES } from "../core/call";
import { usageError } from "../core/error";
import { MiB } from "../core/size";
import { ACCUMULATIONS, hostHasChoice } from "../core/transports";
import { MAX_RANKS } from "../job/health/rank-table";
import type { TuneOptions } from "../measure/tune";
import { sizeFlag } from "./nccl-tests";
import { choice, gpuList, integer, listOf, runCommand } from "./support";

interface Flags extends TuneOptions {
  readonly ranks?: number;
  readonly devices?: readonly number[];
  readonly on?: "host" | "gpu";
}

export function addTune(program: Command): void {
  program
    .command("tune")
    .description(
      "time the transports on this machine, or under a launcher in its job, and store what auto is to choose",
    )
    .option("--ranks <N>", "how many ranks (default: one for each GPU, and at least 2)", integer(2, MAX_RANKS))
    .addOption(
      new Option("--devices <list>", "the GPU of each rank, such as 0,1").argParser(gpuList).conflicts("ranks"),
    )
    .addOption(new Option("--on <memory>", "the default is both").choices(["host", "gpu"]))
    .addOption(new Option("--collectives <list>", NAMES.join(", ")).argParser(collectivesFlag).default(NAMES, "all"))
    .addOption(new Option("-e, --maxbytes <size>", "the largest size").argParser(sizeFlag).default(64 * MiB, "64M"))
    .addOption(
      new Option("--accumulate <type>", "store the GPUs' choice for programs with this option")
        .choices(ACCUMULATIONS)
        .default("float32"),
    )
    .action((flags: Flags) => runCommand("tune", () => tune(flags)));
}

const collectivesFlag = (text: string): DataCallName[] => listOf(text, choice(NAMES));

/** A choice belongs to the way that ranks are started, so this tunes each way that the machine has. */
async function tune(flags: Flags): Promise<number> {
  const { tuneGroup, tuneJob } = await import("../measure/tune");
  const [{ Device }, { init }] = await Promise.all([import("../cuda/internal"), import("../comm/rank/init")]);
  const { checkRanksFlag, impliedMemory } = await import("../measure/flags");
  const { readPlacement } = await import("../job/bootstrap/placement");
  const { devices, on, maxbytes } = flags;
  impliedMemory([devices && "--devices"], [on === "host" && "--on host"]);
  if (maxbytes < 1024) throw usageError("--maxbytes must be 1K or more.");
  if (devices && devices.length < 2)
    throw usageError("--devices needs a GPU for each of 2 or more ranks, such as 0,1.");
  const gpus = on === "host" ? 0 : Device.count();
  const onGpus = gpus > 0 || on === "gpu" || devices !== undefined;

  if (readPlacement().launcher) {
    using job = await init();
    checkRanksFlag(flags.ranks, job.size);
    if (job.size < 2) throw usageError("One rank has nothing to tune. Start 2 or more.");
    // The first call settles whether host arrays need MPI.
    if (on !== "gpu" && job.context.job.mpiOnDemand) job.allReduce(new Float32Array(1));
    const hasChoice = hostHasChoice(job.context.hasMpi);
    if (on !== "gpu" && hasChoice) await tuneJob(job, "host", flags);
    if (job.allGatherValues(onGpus).every(Boolean)) {
      using comm = await init(devices && { device: devices[job.localRank % devices.length]! });
      await tuneJob(comm, "gpu", flags);
    } else if (!hasChoice && job.rank === 0) {
      console.log(NO_CHOICE);
    }
    return 0;
  }

  const [{ startRanks }, { findMpirun }] = await Promise.all([import("./ranks"), import("../job/launch/mpirun")]);
  const size = devices?.length ?? flags.ranks ?? Math.max(2, gpus);
  if (onGpus) await tuneGroup(devices ?? Array.from({ length: size }, (_, rank) => rank % Math.max(1, gpus)), flags);
  const hasChoice = onGpus || hostHasChoice(false);
  const status = hasChoice ? (await startRanks(size, false, onGpus))! : 0;
  if (status === 0 && findMpirun()) await startRanks(size, true, onGpus);
  if (!hasChoice) console.log(NO_CHOICE);
  return status;
}

const NO_CHOICE = "There is nothing to choose: without a GPU or MPI, arrays have only one way to go.";
