// The paths that `bunccl check` tries. Each is one run of `bunccl bench`, of `bunccl doctor` or of training.ts.
import { vendor } from "../../cuda/internal";
import type { Pattern } from "../timing/patterns";
import type { Machine } from "./machine";

export interface Path {
  /** For `--only`, the table and its files. `group/` is one process for all the ranks, and `ranks/` is one for each. */
  readonly name: string;
  /** For people. */
  readonly about: string;
  /** A path that has none is `doctor`'s, unless it has `processes`. */
  readonly patterns: readonly Pattern[];
  /** How many run training.ts, with `flags` as its arguments. */
  readonly processes?: number;
  /** Words without spaces, parted by spaces. */
  readonly flags: string;
  readonly env?: Readonly<Record<string, string>>;
  /** Why it cannot work here. */
  readonly objection?: string | undefined;
  /** The path that runs NCCL on the same GPUs, in as many processes. */
  readonly against?: string;
  /** Whether it is there to relay through helpers. */
  readonly relays?: boolean;
}

type Kind = "group" | "ranks";

const PLANNED: readonly Pattern[] = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"];
const EVEN: readonly Pattern[] = [...PLANNED, "gather", "scatter", "alltoall"];
const EVERY: readonly Pattern[] = [...EVEN, "alltoallv", "sendrecv"];

/** In the order in which they run. A quick check leaves out `auto`, and replays, plans and composes two collectives. */
export function pathsOn(machine: Machine, isQuick: boolean): Path[] {
  const { gpus, ranks, noKernels } = machine;
  const [even, planned] = isQuick ? [EVEN.slice(0, 2), PLANNED.slice(0, 2)] : [EVEN, PLANNED];
  const trio = machine.helped?.slice(0, 3) ?? [0, 1, 2].map((rank) => gpus[rank % gpus.length]);
  const hierarchy = ranks.length > 2 && ranks.length % 2 === 0 ? `2x${ranks.length / 2}` : String(ranks.length);
  const training = (name: string, about: string, processes: number, objection: string | undefined): Path => ({
    name,
    about,
    patterns: [],
    processes,
    flags: `${name} ${ranks}`,
    objection,
  });
  return [
    { name: "links", about: "libraries, and peer copies", patterns: [], flags: `--devices ${gpus}` },
    ...transports("group", machine, isQuick),
    ...graphs("group", machine, even),
    ...(machine.helped ? plans(machine.helped, machine, planned) : rehearsals(machine, planned)),
    training("group/fused", "a list of arrays, fused", 1, machine.noNccl && machine.noIpc),
    ...transports("ranks", machine, isQuick),
    ...graphs("ranks", machine, even),
    training("ranks/fused", "a list of arrays, fused", ranks.length, undefined),
    training("ranks/sparse", "sparse gradients, against the host's", ranks.length, noKernels),
    {
      name: "ranks/paths",
      about: "two paths, one through a helper",
      patterns: planned,
      flags: `--devices ${trio} --processes --paths 0-1,0-2-1`,
      objection: noKernels,
      relays: true,
    },
    {
      name: "ranks/composed",
      about: `composed over ${hierarchy} ranks`,
      patterns: even,
      flags: `${allRanks("ranks", machine)} --hierarchy ${hierarchy} --pipeline 2`,
      objection: noKernels,
      against: "ranks/baseline",
    },
  ];
}

const allRanks = (kind: Kind, { ranks }: Machine): string =>
  `--devices ${ranks}${kind === "ranks" ? " --processes" : ""}`;

/** Without an algorithm, `nccl` and `mpi` would be those libraries by themselves. */
const over = (transport: string): string =>
  `--transport ${transport}${transport === "auto" ? "" : " --algorithm direct"}`;

function baseline(name: string, about: string, patterns: readonly Pattern[], where: string, { noNccl }: Machine): Path {
  return { name, about, patterns, flags: `${where} --transport nccl`, objection: noNccl };
}

function transports(kind: Kind, machine: Machine, isQuick: boolean): Path[] {
  const { noNccl, noIpc, noMpi } = machine;
  const objections = {
    nccl: noNccl,
    ipc: noIpc,
    ...(kind === "ranks" && { staged: undefined, mpi: noMpi }),
    ...(!isQuick && { auto: kind === "group" ? noNccl && noIpc : undefined }),
  };
  return [
    baseline(`${kind}/baseline`, `${vendor.collectives} by itself`, EVERY, allRanks(kind, machine), machine),
    ...Object.entries(objections).map(([transport, objection]) => ({
      name: `${kind}/${transport}`,
      about: `every call over ${transport}`,
      patterns: EVERY,
      flags: `${allRanks(kind, machine)} ${over(transport)}`,
      objection,
      against: `${kind}/baseline`,
    })),
  ];
}

/** A replay over nccl runs only NCCL's work, so it is the baseline of the other. */
function graphs(kind: Kind, machine: Machine, patterns: readonly Pattern[]): Path[] {
  const replay = (transport: string): Path => ({
    name: `${kind}/graph-${transport}`,
    about: `graph replay over ${transport}`,
    patterns,
    flags: `${allRanks(kind, machine)} ${over(transport)} -G 1`,
  });
  const shares = kind === "group" && machine.gpus.length === 1;
  const noCapture = shares ? `${vendor.collectives}'s ranks in one process cannot share a GPU in a graph.` : undefined;
  const noWaits = kind === "ranks" && machine.gpus.length === 1 ? vendor.whyNoCapturedWaits : undefined;
  return [
    { ...replay("nccl"), objection: machine.noNccl ?? noCapture },
    { ...replay("ipc"), objection: machine.noIpc ?? noWaits, against: `${kind}/graph-nccl` },
  ];
}

function plan(transport: string, [a, b, ...helpers]: readonly number[], patterns: readonly Pattern[]): Path {
  return {
    name: `group/planned-${transport}`,
    about: `multi-path plans over ${transport}`,
    patterns,
    flags: `--members ${a},${b} --helpers ${helpers} --transport ${transport} --algorithm planned`,
    relays: true,
  };
}

/** On a switch the planner has no use for helpers, so one is also made to relay by hand. */
function plans(helped: readonly number[], machine: Machine, patterns: readonly Pattern[]): Path[] {
  const [[a, b, helper], { noKernels, noNccl }] = [helped, machine];
  const common = { objection: noKernels, against: "group/pair" };
  return [
    baseline(
      "group/pair",
      `${vendor.collectives} by itself, on GPUs ${a} and ${b}`,
      patterns,
      `--devices ${a},${b}`,
      machine,
    ),
    { ...plan("ipc", helped, patterns), ...common },
    { ...plan("nccl", helped, patterns), ...common, objection: noKernels ?? noNccl },
    {
      name: "group/paths",
      about: "two paths, one through a helper",
      patterns,
      flags: `--transport ipc --paths ${a}-${b},${a}-${helper}-${b}`,
      relays: true,
      ...common,
    },
  ];
}

function rehearsals({ gpus, noKernels, noSharing }: Machine, patterns: readonly Pattern[]): Path[] {
  // A rehearsal takes the first GPU that it sees.
  const { visibleDevicesVariable: visible } = vendor;
  const env = { [visible]: vendor.visibleList()?.split(",")[gpus[0]!] ?? String(gpus[0]) };
  return Object.entries({ ipc: noKernels, nccl: noKernels ?? noSharing }).map(([transport, objection]) => {
    const path = plan(transport, [0, 1, 2, 3], patterns);
    const flags = `${path.flags} --topology dgx1-v100 --rehearse`;
    return { ...path, about: `DGX-1 plans on one GPU, over ${transport}`, flags, env, objection };
  });
}
