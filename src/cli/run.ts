import type { Command } from "commander";
import { MAX_JOB_RANKS } from "../core/call";
import { usageError } from "../core/error";
import { parseAddress } from "../job/bootstrap/rendezvous/address";
import { MAX_RANKS } from "../job/health/rank-table";
import { launch } from "../job/launch/launcher";
import type { Nodes } from "../job/launch/nodes";
import type { JobTrace } from "../measure/trace/job";
import { DEFAULT_LIMIT, MAX_BUFFER_SCALE, MAX_LIMIT } from "../measure/trace/options";
import { resolveCommand } from "./command";
import { integer, runCommand } from "./support";

interface RunOptions {
  readonly ranks: number;
  readonly nodes: number;
  readonly nodeRank?: number;
  readonly rendezvous?: string;
  readonly jobId?: string;
  readonly keepGoing?: boolean;
  readonly trace?: string;
  readonly traceLimit?: number;
  readonly traceBufferScale?: number;
}

export function addRun(program: Command, ownNames: readonly string[]): void {
  program
    .command("run")
    .description("start several ranks of a script or command on this machine")
    .requiredOption("-n, --ranks <N>", "how many processes to start on this machine", integer(1, MAX_RANKS))
    .option("--nodes <N>", "how many machines the job has; run the command on each", integer(1, MAX_JOB_RANKS), 1)
    .option("--node-rank <I>", "which of them this is, from 0", integer(0))
    .option("--rendezvous <HOST:PORT>", "where node 0 listens")
    .option("--job-id <name>", "keeps out the machines of another job that is given the same rendezvous")
    .option("-k, --keep-going", "let the survivors of a failed rank go on, as they can with comm.shrink()")
    .option("--trace <FILE>", "write a timeline of all ranks' calls, for ui.perfetto.dev")
    .option("--trace-limit <N>", `the most events that a rank keeps (default: ${DEFAULT_LIMIT})`, integer(1, MAX_LIMIT))
    .option("--trace-buffer-scale <N>", "multiplies CUPTI's buffers on the GPU", integer(1, MAX_BUFFER_SCALE))
    .argument(
      "<command...>",
      "what every rank runs, with its arguments: a script, after Bun's flags if any; a program; or a command such as doctor",
    )
    .allowUnknownOption()
    .passThroughOptions()
    .action((words: string[], options: RunOptions) =>
      runCommand("run", () => run(resolveCommand(words, ownNames), options)),
    );
}

async function run(command: string[], options: RunOptions): Promise<number> {
  using trace = await openTrace(options);
  using nodes = await joinNodes(options);
  const status = await launch(options.ranks, command, {
    nodes,
    environment: trace?.environment,
    files: trace?.files,
    keepGoing: options.keepGoing,
  });
  const saved = trace?.save(nodes);
  if (saved) (await import("../measure/trace/timeline")).noteTrace(saved);
  return status;
}

async function openTrace({
  trace,
  traceLimit,
  traceBufferScale,
  ranks,
  nodeRank,
}: RunOptions): Promise<JobTrace | undefined> {
  if (trace !== undefined) {
    const { JobTrace } = await import("../measure/trace/job");
    return new JobTrace(nodeRank ? undefined : trace, ranks, { limit: traceLimit, bufferScale: traceBufferScale });
  }
  if (traceLimit ?? traceBufferScale) throw usageError("--trace-limit and --trace-buffer-scale need --trace too.");
  return undefined;
}

async function joinNodes({ ranks, nodes, nodeRank, rendezvous, jobId }: RunOptions): Promise<Nodes | undefined> {
  if ((nodeRank ?? 0) >= nodes)
    throw usageError(`--node-rank is ${nodeRank}, but it must be below --nodes, which is ${nodes}.`);
  if (nodes === 1) return undefined;
  if (nodeRank === undefined || rendezvous === undefined)
    throw usageError("--nodes needs --node-rank and --rendezvous too.");
  const job = jobId || process.env.BUNCCL_JOB_ID || "bunccl run";
  const { Nodes } = await import("../job/launch/nodes");
  return await Nodes.join({ ...parseAddress(rendezvous, "--rendezvous"), job }, nodeRank, nodes, ranks);
}
