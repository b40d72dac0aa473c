// This process's place in its job, as its launcher told it.
import { hostname } from "node:os";
import { launchedFor } from "../../../ffi/mpi";
import { checkWhole } from "../../core/arguments";
import { MAX_JOB_RANKS } from "../../core/call";
import { fromEnvironment } from "../../core/environment";
import { show, usageError } from "../../core/error";
import type { FilePlace } from "../../host/shared-file";
import { MAX_RANKS } from "../health/rank-table";
import { parseAddress, portsFor, type Rendezvous } from "./rendezvous/address";
import type { Attempt } from "./rendezvous/protocol";

export interface Placement {
  readonly launcher: "bunccl run" | "torchrun" | "mpirun" | "srun" | undefined;
  /** Under mpirun, these two are MPI's to settle. */
  readonly rank: number;
  readonly size: number;
  /** The `bunccl run` above this process: where it holds its memory open, and which ranks it started. */
  readonly parent?: FilePlace & { readonly firstRank: number; readonly ranks: number };
  /** Where ranks meet, unless they have MPI or one parent. */
  readonly rendezvous?: Rendezvous;
  /** Whether it comes to a job that has started, and whether its launcher has started it in place of a rank that failed. */
  readonly isNewcomer?: boolean;
  readonly isReplacement?: boolean;
  /** Whether this rank is to run the rendezvous. */
  readonly hosts?: boolean;
  /** Whether the launcher says that all ranks are on this machine. */
  readonly isLocal?: boolean;
  /** Whether this is a step of srun on several machines, in which MPI could start. */
  readonly hasPmi?: boolean;
  /** Slurm's names for the step's nodes. */
  readonly nodes?: readonly string[];
  /** Under a launcher that restarts its ranks, which of its tries this rank belongs to. */
  readonly attempt?: Attempt;
}

/** What `bunccl run` starts a rank as, in a job that has a rendezvous. */
export type Role = "founder" | "newcomer" | "replacement";

/** Slurm numbers its batch, extern and interactive steps from here. None of them is a set of ranks. */
const SPECIAL_STEPS = 0xfffffff0;

/** Launchers nest, and each leaves its variables to the next. They are tried from the innermost that is usual. */
export function readPlacement(): Placement {
  const env = process.env;
  if (env.BUNCCL_JOB) return underBuncclRun();
  if (env.TORCHELASTIC_RUN_ID && env.RANK) return underTorchrun();
  const outer = underOthers();
  // Platforms also set these two for a whole machine, so they count only if they tell of more ranks.
  const isInner = env.RANK && env.WORLD_SIZE && (!outer.launcher || Number(env.WORLD_SIZE) > outer.size);
  return isInner ? underTorchrun() : outer;
}

function underOthers(): Placement {
  const env = process.env;
  if (env.OMPI_COMM_WORLD_SIZE) return underMpirun("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  const step = Number(env.SLURM_STEP_ID ?? env.SLURM_STEPID ?? (env.SLURM_STEP_NUM_TASKS && 0));
  const isSlurmTask =
    Boolean(env.SLURM_PROCID) && ((step >= 0 && step < SPECIAL_STEPS) || Number(env.SLURM_PROCID) > 0);
  // srun can set PMI_SIZE too, and MPICH's launcher starts its helpers with srun.
  if (env.PMI_SIZE && (env.MPI_LOCALRANKID || !isSlurmTask)) return underMpirun("PMI_RANK", "PMI_SIZE");
  if (isSlurmTask && !env.PMI_PORT) return underSrun();
  // Some launchers leave the size for MPI to tell.
  return launchedFor()
    ? { launcher: "mpirun", rank: 0, size: MAX_JOB_RANKS }
    : { launcher: undefined, rank: 0, size: 1 };
}

function numberIn(name: string, min: number, max: number, otherwise?: number): number {
  const value = (fromEnvironment(name) ?? otherwise) as number;
  checkWhole(name, value, min, max);
  return value;
}

function rankAndSize(rankName: string, sizeName: string, otherwise?: number): { rank: number; size: number } {
  const size = numberIn(sizeName, 1, MAX_JOB_RANKS);
  return { rank: numberIn(rankName, 0, size - 1, otherwise), size };
}

function rendezvousAt(host: string | undefined, hostName: string, defaultJob: string): Rendezvous {
  const { BUNCCL_RENDEZVOUS, BUNCCL_JOB_ID } = process.env;
  const job = BUNCCL_JOB_ID || defaultJob;
  if (BUNCCL_RENDEZVOUS) return { ...parseAddress(BUNCCL_RENDEZVOUS, "BUNCCL_RENDEZVOUS"), job };
  if (host) return { host, ports: portsFor(job), job };
  throw usageError(`${hostName} is not set, so ranks cannot find each other. Set it, or BUNCCL_RENDEZVOUS=HOST:PORT.`);
}

function underBuncclRun(): Placement {
  const job = process.env.BUNCCL_JOB!;
  const [, pid, fd, id] = /^(\d+):(\d+):([0-9a-f]{32})$/.exec(job) ?? [];
  if (!id) {
    throw usageError(
      `BUNCCL_JOB must be PID:FD:ID, but got ${show(job)}. The launcher and the script must use the same version of bunccl.`,
    );
  }
  const { rank, size } = rankAndSize("BUNCCL_RANK", "BUNCCL_SIZE");
  const ranks = numberIn("BUNCCL_LOCAL_SIZE", 1, Math.min(size, MAX_RANKS));
  const parent = {
    pid: Number(pid),
    fd: Number(fd),
    id,
    firstRank: rank - numberIn("BUNCCL_LOCAL_RANK", 0, ranks - 1),
    ranks,
  };
  const role = process.env.BUNCCL_ROLE as Role | undefined;
  const rendezvous = ranks < size || role ? rendezvousAt(undefined, "BUNCCL_RENDEZVOUS", "") : undefined;
  const [isNewcomer, isReplacement] = [role === "newcomer" || role === "replacement", role === "replacement"];
  return { launcher: "bunccl run", rank, size, parent, rendezvous, isNewcomer, isReplacement };
}

function underMpirun(rankName: string, sizeName: string): Placement {
  return { launcher: "mpirun", ...rankAndSize(rankName, sizeName, 0) };
}

function underTorchrun(): Placement {
  const { MASTER_ADDR, MASTER_PORT, TORCHELASTIC_RUN_ID, TORCHELASTIC_RESTART_COUNT, LOCAL_WORLD_SIZE } = process.env;
  const { rank, size } = rankAndSize("RANK", "WORLD_SIZE");
  const isLocal = size === 1 || Number(LOCAL_WORLD_SIZE) === size;
  // torchrun's own store holds MASTER_PORT, which therefore tells this job from any other on that host. Each agent
  // counts only the restarts that its own ranks caused, so the count can name the job only if there is one agent.
  const job = `torchrun ${MASTER_PORT} ${TORCHELASTIC_RUN_ID} ${isLocal ? TORCHELASTIC_RESTART_COUNT : ""}`;
  const master = MASTER_ADDR?.trim().replace(/^\[(.*)\]$/, "$1");
  const rendezvous = rendezvousAt(isLocal ? "127.0.0.1" : master, "MASTER_ADDR", job);
  const attempt = TORCHELASTIC_RESTART_COUNT
    ? {
        agent: `${hostname()} ${rank - numberIn("LOCAL_RANK", 0, size - 1, 0)}`,
        count: numberIn("TORCHELASTIC_RESTART_COUNT", 0, Number.MAX_SAFE_INTEGER),
      }
    : undefined;
  return { launcher: "torchrun", rank, size, rendezvous, hosts: rank === 0, isLocal, attempt };
}

function underSrun(): Placement {
  const env = process.env;
  const { rank, size } = rankAndSize(
    "SLURM_PROCID",
    env.SLURM_STEP_NUM_TASKS ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS",
  );
  const nodes = hostsIn(env.SLURM_STEP_NODELIST || env.SLURM_JOB_NODELIST || env.SLURM_NODELIST || "");
  const isLocal = size === 1 || Number(env.SLURM_STEP_NUM_NODES || env.SLURM_NNODES) === 1;
  const job = `srun ${env.SLURM_JOB_ID} ${env.SLURM_STEP_ID} ${env.SLURM_RESTART_COUNT}`;
  const rendezvous = rendezvousAt(isLocal ? "127.0.0.1" : nodes[0], "SLURM_STEP_NODELIST", job);
  const step = {
    launcher: "srun",
    rank,
    size,
    rendezvous,
    isLocal,
    nodes,
    hasPmi: !isLocal && launchedFor() !== undefined,
  } as const;
  if (!env.SLURM_NODEID || !env.SLURM_LOCALID) return { ...step, hosts: rank === 0 };

  // The list is sorted, but a heterogeneous step numbers its nodes by component, and some distributions put rank 0
  // on any node. So the node that the address names runs the rendezvous, and node 0 only if it names none.
  const nodeOf = (host: string): string | undefined => nodes.find((node) => `${host}.`.startsWith(`${node}.`));
  const [own, named] = [nodeOf(env.SLURMD_NODENAME || hostname()), nodeOf(rendezvous.host)];
  const isHost = own && named ? own === named : env.SLURM_NODEID === "0";
  return { ...step, hosts: isHost && env.SLURM_LOCALID === "0" };
}

/** The names in one of Slurm's lists, such as `gpu[007-009,012],login1`. */
export function hostsIn(list: string): string[] {
  return (list.match(/(?:[^,[\s]|\[[^\]]*\])+/g) ?? []).flatMap((name) => {
    const [, before, ranges, after] = /^([^[]*)\[([^\]]*)\](.*)$/.exec(name) ?? [];
    if (ranges === undefined) return [name];
    return ranges.split(",").flatMap((range) => {
      const [first = "", last = first] = range.split("-");
      const length = Math.min(Number(last) - Number(first) + 1, MAX_JOB_RANKS);
      const numbers = Array.from({ length }, (_, i) => String(Number(first) + i).padStart(first.length, "0"));
      return numbers.flatMap((number) => hostsIn(before + number + after));
    });
  });
}
