// The flags that `plan` and `bench` share for composed collectives.
import { type Command, Option } from "commander";
import { TRANSPORTS } from "../core/transports";
import { MAX_PIPELINE } from "../plan/compose/draft";
import { FORMS } from "../plan/compose/standard";
import { choice, integer } from "./support";

export function addShapeFlags(command: Command): Command {
  return command
    .option("--hierarchy <factors>", "compose the collective over these levels, such as 2x4x2", factors)
    .option("--transports <list>", "one for each level, such as mpi,shm,shm", transportsFlag)
    .option("--stripes <N>", "slices of the data that leaves a run of N ranks", integer(1))
    .option("--ring <N>", "pass the data through N blocks of ranks in turn", integer(1))
    .option("--pipeline <N>", "chunks of each range", integer(1, MAX_PIPELINE))
    .addOption(new Option("--form <form>", "along one tree, or a block for each rank").choices(FORMS));
}

export function factors(text: string): number[] {
  return text
    .trim()
    .split(/\s*[,x×]\s*/i)
    .map(integer(1));
}

const transportsFlag = (text: string): string[] => text.split(",").map((name) => choice(TRANSPORTS)(name.trim()));
