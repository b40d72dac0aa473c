import { readPlacement } from "../job/bootstrap/placement";
import { launch } from "../job/launch/launcher";
import { becomeMpirun, findMpirun } from "../job/launch/mpirun";
import { ownCommand } from "./command";

/**
 * Runs this command again as a job on this machine, and gives its status. It is an MPI job if that is wanted and can be
 * had. In a process that is already a rank, it gives nothing.
 */
export async function startRanks(size: number, wantsMpi: boolean, onGpus: boolean): Promise<number | undefined> {
  if (readPlacement().launcher) return undefined;
  // Flags such as -g mean something else under a launcher, and these ranks must read them as this process has.
  process.env.BUNCCL_OWN_RANKS = "1";
  const mpirun = wantsMpi && findMpirun();
  const command = [...ownCommand(), ...process.argv.slice(2)];
  return mpirun ? becomeMpirun(mpirun, size, command, onGpus) : await launch(size, command);
}
