import type { Command } from "commander";
import { MAX_JOB_RANKS } from "../core/call";
import { usageError } from "../core/error";
import type { Role } from "../job/bootstrap/placement";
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
  readonly restarts?: number;
  readonly join?: string;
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
    .option("--rendezvous <HOST:PORT>", "where node 0 listens for the other machines, and for --join")
    .option("--job-id <name>", "keeps out the machines of another job that is given the same rendezvous")
    .option("-k, --keep-going", "let the survivors of a failed rank go on, as they can with comm.shrink()")
    .option(
      "--restarts <K>",
      "start up to K failed ranks again, for comm.grow() to take in; implies --keep-going",
      integer(0, MAX_JOB_RANKS),
    )
    .option(
      "--join <HOST:PORT>",
      "bring these ranks to the running job that has this rendezvous, for comm.grow() to take in",
    )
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
  const { restarts, join } = options;
  // A job on one machine that only restarts its ranks tells nobody else its secret.
  const secret = restarts && !options.rendezvous && !join ? crypto.randomUUID() : undefined;
  const joining = join === undefined ? undefined : joiningVariables(join, options);
  using trace = await openTrace(options);
  using nodes = await joinNodes(options, secret);
  const status = await launch(options.ranks, command, {
    nodes,
    environment: { ...trace?.environment, ...joining, ...(secret && { BUNCCL_SECRET: secret }) },
    files: trace?.files,
    keepGoing: options.keepGoing || restarts !== undefined,
    restarts,
    joins: joining !== undefined,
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

const jobOf = ({ jobId }: RunOptions): string => jobId || process.env.BUNCCL_JOB_ID || "bunccl run";

function joiningVariables(address: string, options: RunOptions): Record<string, string> {
  if (options.nodes > 1 || options.nodeRank !== undefined || options.rendezvous !== undefined)
    throw usageError("--join takes the place of --nodes, --node-rank and --rendezvous.");
  parseAddress(address, "--join");
  return { BUNCCL_RENDEZVOUS: address, BUNCCL_JOB_ID: jobOf(options), BUNCCL_ROLE: "newcomer" satisfies Role };
}

async function joinNodes(options: RunOptions, secret: string | undefined): Promise<Nodes | undefined> {
  const { ranks, nodes, nodeRank, rendezvous } = options;
  if ((nodeRank ?? 0) >= nodes)
    throw usageError(`--node-rank is ${nodeRank}, but it must be below --nodes, which is ${nodes}.`);
  if (nodes > 1 && (nodeRank === undefined || rendezvous === undefined))
    throw usageError("--nodes needs --node-rank and --rendezvous too.");
  if (rendezvous === undefined && secret === undefined) return undefined;
  const address =
    rendezvous === undefined ? { host: "127.0.0.1", ports: [0] } : parseAddress(rendezvous, "--rendezvous");
  const { Nodes } = await import("../job/launch/nodes");
  return await Nodes.join({ ...address, job: jobOf(options) }, nodeRank ?? 0, nodes, ranks, secret);
}
