// This process's place in a PyTorch job, from the variables that `init_process_group` reads.
import { BuncclError, usageError } from "../../core/error";
import { numberFromEnvironment, wholeNumber } from "../../core/settings";

export interface TorchJob {
  readonly rank: number;
  readonly size: number;
  readonly host: string;
  readonly port: number;
  /** How often this rank's agent has started it again. */
  readonly restarts: number;
  /** Whether torchrun's agent has the store. Otherwise rank 0 has it. */
  readonly usesAgentStore: boolean;
  /** Whether `init_process_group` ends with a barrier in the store. */
  readonly hasInitBarrier: boolean;
}

/** Settings under which PyTorch's ranks meet in another way than through one NCCL id, each with the values that do so. */
const OTHER_WAYS = {
  TORCH_DISTRIBUTED_DEBUG: /^detail$/i,
  TORCH_DISTRIBUTED_USE_TORCHCOMMS: /^1$/,
  TORCH_DIST_USE_NCCL2: /^1$/,
  ENABLE_INTRA_NODE_COMM: /^(1|y|yes|t|true)$/i,
};
const RANKS_PER_ROOT = 128;

function missing(name: string): never {
  throw usageError(
    `${name} is not set, so this process is no rank of a PyTorch job. Start it with torchrun --no-python, or set ` +
      "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.",
  );
}

const numberIn = (name: string, least: number, most?: number): number | undefined =>
  numberFromEnvironment(name, wholeNumber(least, most));

export function readTorchJob(): TorchJob {
  const { env } = process;
  const size = numberIn("WORLD_SIZE", 1, 2 ** 31 - 1) ?? missing("WORLD_SIZE");
  const job = {
    size,
    rank: numberIn("RANK", 0, size - 1) ?? missing("RANK"),
    host: env.MASTER_ADDR?.trim().replace(/^\[(.*)\]$/, "$1") || missing("MASTER_ADDR"),
    port: numberIn("MASTER_PORT", 1, 65535) ?? missing("MASTER_PORT"),
    restarts: numberIn("TORCHELASTIC_RESTART_COUNT", 0) ?? 0,
    usesAgentStore: env.TORCHELASTIC_USE_AGENT_STORE === "True",
    hasInitBarrier: numberIn("TORCH_DIST_INIT_BARRIER", 0) === 1,
  };
  const objection = objectionTo(job);
  if (objection) throw new BuncclError("unavailable", `Rank ${job.rank} cannot join this PyTorch job: ${objection}.`);
  return job;
}

function objectionTo({ rank, size, usesAgentStore }: TorchJob): string | undefined {
  if (rank === 0 && !usesAgentStore) {
    return (
      "here rank 0 must run the store, which only PyTorch can. Give rank 0 to a PyTorch process, or use " +
      "torchrun's --master-addr and --master-port, with which its agent runs the store"
    );
  }
  const ranksPerRoot = numberIn("TORCH_NCCL_RANKS_PER_ROOT", 0) ?? RANKS_PER_ROOT;
  if (size > ranksPerRoot)
    return `above ${ranksPerRoot} ranks, PyTorch uses several NCCL ids. Set TORCH_NCCL_RANKS_PER_ROOT=${size} for all ranks`;
  const [name] = Object.entries(OTHER_WAYS).find(([name, values]) => values.test(process.env[name] ?? "")) ?? [];
  return name && `with ${name}=${process.env[name]}, PyTorch's ranks meet in another way. Unset it for all ranks`;
}
