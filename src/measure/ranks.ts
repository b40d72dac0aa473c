// Which ranks `bunccl bench` runs on, from its flags.

import { assignRoles } from "../comm/planned/roles";
import { checkRank } from "../core/arguments";
import { elementType } from "../core/element";
import { usageError } from "../core/error";
import { formatBytes, hostByteLengthOf } from "../core/size";
import { Device } from "../cuda/device";
import { readPlacement } from "../job/placement";
import { MAX_RANKS } from "../job/roster";
import { checkShapeFits } from "../plan/compose/factor";
import { shapeIn } from "../plan/compose/standard";
import { parsePaths } from "../plan/paths";
import { loadTopology } from "../topology/load";
import { gpusOf, showGpus, type Topology } from "../topology/topology";
import type { BenchOptions } from "./bench";

/** On the host, members, helpers and paths are ranks of the job. Otherwise they are GPU numbers. */
export interface Ranks {
  /** A composed collective has a process for each rank, also on GPUs. */
  readonly on: "host" | "gpu" | "gpu processes";
  /** How many to start on the host, if no launcher has. */
  readonly processes: number;
  /** On the host, undefined stands for every rank that is not a helper. */
  readonly members: readonly number[] | undefined;
  readonly helpers: readonly number[] | "rest" | "idle" | undefined;
  readonly paths: number[][] | undefined;
  readonly topology: Topology | undefined;
  /** A position among the members, or -1 for each in turn. */
  readonly root: number;
}

const ONE_INPUT = "Several processes cannot read one standard input. Give --topology a file.";

/** Checks the flags against each other. */
export async function chooseRanks(options: BenchOptions): Promise<Ranks> {
  const { ranks, ngpus, helpers } = options;
  checkSizes(options);
  if (shapeIn(options)) return await forComposed(options);
  const devices = options.devices ?? (ngpus === undefined ? undefined : [...Array(ngpus).keys()]);
  const gpus = gpusToUse(options, devices !== undefined);
  const on = gpus === undefined ? "host" : "gpu";
  if (on === "host" && options.topology === "-") throw usageError(ONE_INPUT);
  const topology = options.topology === undefined ? undefined : await loadTopology(options.topology);
  const described = topology && gpusOf(topology);
  const paths = options.paths === undefined ? undefined : parsePaths(options.paths);
  const listed = options.members ?? devices ?? (paths && [paths[0]![0]!, paths[0]!.at(-1)!]);
  if (!listed && typeof helpers === "string") throw usageError(`--helpers ${helpers} needs --members.`);
  if (on === "gpu" && listed && ranks !== undefined && ranks !== listed.length)
    throw usageError(`--ranks is ${ranks}, but ${listed.length} GPUs are listed.`);

  const named = typeof helpers === "string" ? [] : (helpers ?? []);
  const mentioned = [...(listed ?? []), ...named, ...(paths ?? []).flat()];
  const unknown = mentioned.find((gpu) => described?.includes(gpu) === false);
  if (unknown !== undefined)
    throw usageError(`There is no GPU ${unknown} in this topology, which has ${showGpus(described!)}.`);
  const rankOf = (gpu: number): number => described?.indexOf(gpu) ?? gpu;
  const needed = Math.max(2, ...mentioned.map((gpu) => rankOf(gpu) + 1));
  const processes =
    ranks ?? (listed && helpers !== "rest" ? needed : (described?.length ?? Math.max(needed, gpus ?? 0)));
  const everyone = Array.from(
    { length: processes },
    (_, r) => described?.[r] ?? (gpus === undefined ? r : r % Math.max(1, gpus)),
  );
  const members = listed ?? everyone.filter((gpu) => !named.includes(gpu));
  const root = rootAmong(members, options, listed === undefined && readPlacement().launcher !== undefined);
  if (on === "gpu") return { on, processes, members, helpers, paths, topology, root };

  // Every rank would say the same.
  assignRoles(
    members,
    typeof helpers === "string" ? undefined : helpers,
    { ...options, paths },
    topology ? "GPU" : "rank",
  );
  hostByteLengthOf(elementType("uint8"), options.maxbytes);
  const asRanks = typeof helpers === "string" ? helpers : helpers?.map(rankOf);
  return {
    on,
    processes,
    members: listed?.map(rankOf),
    helpers: asRanks,
    paths: paths?.map((path) => path.map(rankOf)),
    topology,
    root,
  };
}

async function forComposed(options: BenchOptions): Promise<Ranks> {
  const { hierarchy, transports = [], transport, on: asked, root = 0 } = options;
  const stray = (["devices", "ngpus", "members", "helpers", "paths", "shares", "algorithm", "rehearse"] as const).find(
    (flag) => options[flag],
  );
  if (stray) throw usageError(`--${stray} cannot go with a composed collective, which runs on all the ranks of a job.`);
  if (options.topology === "-") throw usageError(ONE_INPUT);
  const topology = options.topology === undefined ? undefined : await loadTopology(options.topology);
  const processes =
    options.ranks ??
    hierarchy?.reduce((a, b) => a * b) ??
    (topology ? gpusOf(topology).length : Math.max(2, Device.count()));
  const { launcher } = readPlacement();
  if (!launcher && processes > MAX_RANKS)
    throw usageError(`One machine takes up to ${MAX_RANKS} ranks, not ${processes}.`);
  if (!launcher) checkShapeFits(options, processes);
  const named = [transport, ...transports].join();
  const isOnGpu = asked
    ? asked === "gpu"
    : /ipc|nccl|staged/.test(named) || (!launcher && !/shm/.test(named) && !options.arrays && Device.count() > 0);
  const nobody = { members: undefined, helpers: undefined, paths: undefined };
  const position = topology && root >= 0 ? rootAmong(gpusOf(topology), options, false) : root;
  return { on: isOnGpu ? "gpu processes" : "host", processes, topology, root: position, ...nobody };
}

function checkSizes({ minbytes, maxbytes, stepbytes, stepfactor }: BenchOptions): void {
  if (minbytes > maxbytes) {
    throw usageError(`-b (${formatBytes(minbytes)}) is above -e (${formatBytes(maxbytes)}). Both are 32M by default.`);
  }
  if (stepfactor > 1 ? minbytes === 0 : stepbytes === 0) {
    throw usageError(`${stepfactor > 1 ? "-b 0 with a factor" : "-i 0"} would never reach the last size.`);
  }
}

/** How many GPUs there are, or undefined if the run is on the host. */
function gpusToUse({ on, transport, arrays, rehearse, helpers }: BenchOptions, listsGpus: boolean): number | undefined {
  const forGpu = [
    on === "gpu" && "--on gpu",
    listsGpus && "a list of GPUs",
    /ipc|nccl/.test(transport) && `--transport ${transport}`,
    rehearse && "--rehearse",
    helpers === "idle" && "--helpers idle",
  ].find(Boolean);
  const forHost = [
    on === "host" && "--on host",
    /shm|mpi/.test(transport) && `--transport ${transport}`,
    arrays && "--arrays",
    readPlacement().launcher,
  ].find(Boolean);
  if (forGpu && forHost) throw usageError(`${forGpu} is for GPUs in one process, and ${forHost} is for host arrays.`);
  const gpus = forHost ? 0 : Device.count();
  return forGpu || gpus > 0 ? gpus : undefined;
}

/** With a topology the flag is a GPU's number. Under a launcher, the members may not be known yet. */
function rootAmong(members: readonly number[], { root, topology }: BenchOptions, isUnknown: boolean): number {
  if (root === undefined || root < 0) return root ?? 0;
  if (topology === undefined) return isUnknown ? root : checkRank("--root", root, members.length);
  if (members.includes(root)) return members.indexOf(root);
  throw usageError(`--root is GPU ${root}, which is not a member. The members are ${showGpus(members)}.`);
}
