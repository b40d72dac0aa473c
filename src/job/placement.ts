import * as z from "zod/mini";
import { BuncclError } from "../core/error";
import { numberFromEnvironment, parse, wholeNumber } from "../core/settings";
import { MAX_RANKS } from "./roster";

/** This process's place in its job, as its launcher told it. */
export interface Placement {
  readonly rank: number;
  readonly size: number;
  /** Who holds the job's memory open. A process that runs alone has no launcher. */
  readonly launcher?: { readonly pid: number; readonly fd: number };
}

const OTHER_LAUNCHERS = {
  OMPI_COMM_WORLD_SIZE: "mpirun",
  PMI_SIZE: "mpirun",
  SLURM_STEP_NUM_TASKS: "srun",
  LOCAL_WORLD_SIZE: "torchrun",
};

export function readPlacement(): Placement {
  if (!process.env.BUNCCL_JOB) {
    // N separate jobs of one rank would look like success, with every sum wrong.
    for (const [name, launcher] of Object.entries(OTHER_LAUNCHERS)) {
      if (!(Number(process.env[name]) > 1)) continue;
      throw new BuncclError(
        "unavailable",
        `${name} says that ${launcher} started this process, but ranks can find each other only under \`bunccl run\`.`,
      );
    }
    return { rank: 0, size: 1 };
  }
  const job = parse(z.string().check(z.regex(/^\d+:\d+$/, "must be PID:FD")), process.env.BUNCCL_JOB, "BUNCCL_JOB");
  const [pid, fd] = job.split(":").map(Number) as [number, number];
  const required = (name: string, schema: z.ZodMiniType<number>): number =>
    parse(schema, numberFromEnvironment(name, schema), name);
  const size = required("BUNCCL_SIZE", wholeNumber(1, MAX_RANKS));
  return { rank: required("BUNCCL_RANK", wholeNumber(0, size - 1)), size, launcher: { pid, fd } };
}
