// MPI's life in this process: it starts once, and at exit either finalizes or aborts the job.
import {
  GPU_QUERIES,
  launchedFor,
  libmpi,
  MPI_ROOM,
  type MpiAbi,
  type MpiConstants,
  mpiAbi,
  mpiConstants,
} from "../../ffi/mpi";
import { readInt, textOf } from "../../ffi/struct";
import { gpuVendor } from "../../ffi/vendor";
import { BuncclError, nativeError } from "../core/error";
import { endMpiAtExit } from "./ending";
import { claimMpi } from "./owner";

export function mpiError(name: string, status: number): BuncclError {
  const text = new Uint8Array(MPI_ROOM.MPI_MAX_ERROR_STRING);
  libmpi.raw.MPI_Error_string(status, text, new Int32Array(1));
  const failure = { function: name, status, text: textOf(text).replace(/\s+/g, " ").trim() };
  return nativeError("native", failure, `The library is ${libmpi.path}.`);
}

export const mpi = libmpi.checked(mpiError);

/** The MPI that this process has loaded: its real file, and how it spells handles. */
export interface MpiLibrary {
  readonly path: string;
  readonly abi: MpiAbi;
  /** The first line of what the library says of itself. */
  readonly version: string;
}

/** Loads MPI without starting it, and says which it is. */
export function mpiLibrary(): MpiLibrary {
  const text = new Uint8Array(MPI_ROOM.MPI_MAX_LIBRARY_VERSION_STRING);
  mpi.MPI_Get_library_version(text, new Int32Array(1));
  return { path: libmpi.path, abi: mpiAbi(), version: textOf(text).split(/[\n,]/)[0]!.replace(/\s+/g, " ").trim() };
}

/** Whether the library says that it can take GPU pointers. MPI must have started. */
export function isGpuAware(): boolean {
  return GPU_QUERIES[gpuVendor()].some((query) => libmpi.has(query) && libmpi.raw[query]() === 1);
}

/** The variables in which launchers give the job's size, most telling first. */
const SIZES = {
  OMPI_COMM_WORLD_SIZE: "Open MPI's launcher",
  PMI_SIZE: "MPICH's launcher or srun",
  SLURM_STEP_NUM_TASKS: "srun",
};

/** Those in which launchers that give no size give the rank. */
const RANKS = ["PMIX_RANK", "PMI_ID"];

let started: MpiConstants | undefined;

export const hasMpiStarted = (): boolean => started !== undefined;

/** Each runs before MPI starts, and may start it itself. */
export const beforeMpiStarts: (() => void)[] = [];

/** Starts MPI unless it has started, and returns its constants. It waits for the job's other ranks, with no deadline. */
export function startMpi(): MpiConstants {
  if (!started) for (const prepare of beforeMpiStarts) prepare();
  if (!started) {
    refuseOtherLaunchers();
    claimMpi();
    const constants = mpiConstants();
    // If another library in this process started MPI, that one ends it too.
    if (!readInt(mpi.MPI_Initialized)) {
      // One thread enters MPI. At any higher thread level, Open MPI 4 takes locks that nearly double its latency.
      mpi.MPI_Init(null, null);
      endMpiAtExit();
    }
    for (const comm of [constants.MPI_COMM_WORLD, constants.MPI_COMM_SELF]) {
      mpi.MPI_Comm_set_errhandler(comm, constants.MPI_ERRORS_RETURN);
    }
    started = constants;
  }
  checkSize(readInt((out) => mpi.MPI_Comm_size(started!.MPI_COMM_WORLD, out)));
  return started;
}

/** N separate jobs of one rank would look like success, with every sum wrong. */
function checkSize(size: number): void {
  const [name, launcher] = Object.entries(SIZES).find(([variable]) => process.env[variable]) ?? [];
  const beyond = RANKS.find((variable) => Number(process.env[variable]) >= size);
  if (name ? Number(process.env[name]) === size : !beyond) return;
  const claim = name
    ? `${launcher} started ${process.env[name]} ranks (${name})`
    : `${beyond} is ${process.env[beyond!]}`;
  const { path, version } = mpiLibrary();
  throw new BuncclError(
    "unavailable",
    `${claim}, but ${path} (${version}) sees ${size}. ` +
      "The launcher and the library must come from one MPI: use its own mpirun, or set MPI_HOME or BUNCCL_LIBMPI.",
  );
}

function refuseOtherLaunchers(): void {
  const { BUNCCL_SIZE, WORLD_SIZE } = process.env;
  if (!(Number(BUNCCL_SIZE) > 1 || (Number(WORLD_SIZE) > 1 && !launchedFor()))) return;
  throw new BuncclError(
    "unavailable",
    `MPI cannot join the ranks that ${BUNCCL_SIZE ? "bunccl run" : "torchrun"} started. Start the script with mpirun.`,
  );
}
