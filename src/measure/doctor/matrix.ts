// Bandwidth and latency between every two GPUs, or every two ranks.

import type { Communicator } from "../../comm/rank/communicator";
import { checkOptionNames } from "../../core/arguments";
import { BuncclError, usageError } from "../../core/error";
import { checkOrdinal, Device, onDemand, vendor } from "../../cuda/internal";
import { HOST_RANK, kindName, showFigure } from "../../topology/describe";
import { evenTopology } from "../../topology/even";
import { gpuNumber, gpusOf, isFast, type Topology } from "../../topology/topology";
import type { MemoryKind } from "../backends/own";
import type { MatrixRecord } from "../results/format";
import { modelScale } from "../results/records";
import { type Finding, finding, fine } from "./finding";
import { type Ends, type Pair, type PairLayout, type Reading, type Survey, surveyPairs } from "./links";
import { probeGpuPairs } from "./probes";
import { probeRankPairs } from "./rank-pairs";

/** For `measureGpuMatrix` and `measureRankMatrix`. */
export interface MatrixOptions {
  /** What the links should be. For GPUs, the default is this machine's. For ranks, rank r is its GPU r. */
  readonly topology?: Topology | undefined;
  /** Milliseconds that a pair may take. The default is 10 seconds. */
  readonly deadline?: number | undefined;
}

/** Each direction of every pair, and the findings drawn from them. A pair that fails is a finding, not an error. */
export interface Matrix extends MatrixRecord {
  readonly findings: readonly Finding[];
  /** With the bandwidths that were measured, for the planner. */
  readonly topology: Topology;
}

const DEADLINE_MS = 10_000;
/** The pairs take turns, so the time grows with the square of this. */
const MAX_ENDS = 256;
/** A pair that looks slow may have met a busy moment. */
const RETRIES = 2;
/** Peer copies get more of an NVLink's stated speed than this. */
const NVLINK_FLOOR = 0.7;
const LISTED = 12;
const BETWEEN_MACHINES = /network|between machines/;
const CROWDED = finding(
  "note",
  "Cores",
  "ranks share cores, so no pair within a machine is judged slow",
  "To compare those pairs, start no more ranks than there are cores.",
);

/** Verified peer copies between these GPUs, or all. One GPU is paired with itself. */
export async function measureGpuMatrix(ordinals?: readonly number[], options: MatrixOptions = {}): Promise<Matrix> {
  checkOptionNames(options, ["topology", "deadline"]);
  const { topology, deadline = DEADLINE_MS } = options;
  const listed = ordinals ?? [...Array(Math.max(1, Device.count())).keys()];
  for (const ordinal of listed) checkOrdinal(ordinal);
  const described = topology ?? onDemand.discovery().discoverTopology();
  const gpus = listed.map((ordinal) => {
    const node = topology ? undefined : described.nodes.find(({ device }) => device === ordinal);
    return node ? gpuNumber(node.id) : ordinal;
  });
  const unknown = gpus.find((gpu) => !gpusOf(described).includes(gpu));
  if (unknown !== undefined) throw usageError(`There is no GPU ${unknown} in this topology.`);
  const layout = { topology: described, gpus, isDescribed: true, floor: NVLINK_FLOOR };
  const probe = (ends: Ends): Promise<Reading[]> =>
    probeGpuPairs(
      ends.map(([a, b]) => [listed[a]!, listed[b]!]),
      deadline,
    );
  return await survey(
    layout,
    listed.map((ordinal) => `GPU ${ordinal}`),
    probe,
    true,
  );
}

/** Verified messages between the ranks of a communicator, over its transport. Every rank calls it, and gets the same. */
export async function measureRankMatrix(
  comm: Communicator,
  memory: MemoryKind = "host",
  options: MatrixOptions = {},
): Promise<Matrix> {
  checkOptionNames(options, ["topology", "deadline"]);
  const { topology, deadline = DEADLINE_MS } = options;
  const described = topology ?? standIn(comm.context.control.members.machines, memory);
  const gpus = gpusOf(described).slice(0, comm.size);
  if (gpus.length < comm.size)
    throw usageError(`There are ${comm.size} ranks, but the topology has only ${gpus.length} GPUs.`);
  if (comm.size < 2) throw usageError("A matrix over ranks needs two or more.");
  const sharesCores = memory === "host" && !topology && comm.context.control.ring.shared.spins === 0;
  const isCrowded = comm.allGatherValues(sharesCores).includes(true);
  const layout = { topology: described, gpus, isDescribed: topology !== undefined, isCrowded };
  const probe = async (ends: Ends): Promise<Reading[]> => probeRankPairs(comm, memory, ends, deadline);
  const labels = gpus.map((_, rank) => `rank ${rank}`);
  const matrix = await survey(layout, labels, probe, memory === "gpu");
  return isCrowded ? { ...matrix, findings: [...matrix.findings, CROWDED] } : matrix;
}

/** Ranks of which only the machines are known. It claims no kind of link within one, and no GPU for a rank on the host. */
function standIn(machines: readonly (readonly number[])[], memory: MemoryKind): Topology {
  const even = evenTopology(machines);
  return {
    ...even,
    nodes: even.nodes.map((node) => (node.kind === "gpu" && memory === "host" ? { ...node, name: HOST_RANK } : node)),
    links: even.links.map((link) => (isFast(link) ? { ...link, kind: "local" } : link)),
  };
}

async function survey(
  layout: PairLayout,
  labels: readonly string[],
  probe: (ends: Ends) => Promise<Reading[]>,
  onGpus: boolean,
): Promise<Matrix> {
  if (labels.length > MAX_ENDS)
    throw new BuncclError(
      "usage",
      `A matrix is for up to ${MAX_ENDS} ranks, not ${labels.length}. Start one on each machine.`,
    );
  const ends: Ends = labels.flatMap((_, a) =>
    labels.flatMap((_, b) => (a === b && labels.length > 1 ? [] : [[a, b] as const])),
  );
  const readings = await probe(ends);
  let found = surveyPairs(layout, ends, readings);
  for (let retry = 0; retry < RETRIES && found.pairs.some(({ slow }) => slow); retry++) {
    const doubted = [...ends.keys()].filter((i) => found.pairs[i]!.slow);
    for (const [i, again] of (await probe(doubted.map((each) => ends[each]!))).entries())
      if ("error" in again || again.bandwidth > found.pairs[doubted[i]!]!.bandwidth!) readings[doubted[i]!] = again;
    found = surveyPairs(layout, ends, readings);
  }
  return {
    labels,
    pairs: found.pairs.map(({ route: _, relative: _relative, usual: _usual, ...record }) => record),
    findings: findingsOf(found, readings, labels, onGpus),
    topology: found.measuredTopology(modelScale()),
  };
}

/** What to do about a pair of this kind that failed. */
export function cureFor(
  { error, isUntried }: Extract<Reading, { error: string }>,
  kind: string,
  onGpus: boolean,
): string {
  if (/out of (host )?memory/i.test(error)) return "Free some memory, and run it again. The link was not tried.";
  if (isUntried) return "Correct that, and run it again. The link was not tried.";
  if (BETWEEN_MACHINES.test(kind)) return "Check the network between their machines, and its firewall.";
  if (!onGpus) return "Look for a rank that was stopped or starved of CPU, and for memory errors in `dmesg`.";
  if (kind === "within one GPU") return "Look for other work on that GPU, and for Xid errors in `dmesg`.";
  return "Turn off ACS and the IOMMU, or put it in pass-through mode. Until then, set NCCL_P2P_DISABLE=1, and avoid the ipc transport.";
}

function findingsOf(
  { pairs, suspects }: Survey,
  readings: readonly Reading[],
  labels: readonly string[],
  onGpus: boolean,
): Finding[] {
  const between = ({ from, to }: Pair): string => `${labels[from]} to ${labels[to]}`;
  const speed = ({ bandwidth, relative }: Pair): string =>
    `${showFigure(bandwidth!)} GB/s, ${Math.round(100 * relative)}% of what is usual for its kind`;
  const check = (kind: string): string => {
    if (/NVLink|xGMI/.test(kind)) return vendor.advice.slowLink;
    if (BETWEEN_MACHINES.test(kind))
      return "Check the port's speed, its error counters and the cable, and look for other traffic.";
    if (/PCIe/.test(kind)) return "Check its width and generation with `lspci -vv` (LnkSta), and whether ACS is on.";
    return "Look for other work on those cores or GPUs, and for ranks on different NUMA nodes.";
  };
  const explained = new Set(suspects.flatMap((suspect) => suspect.pairs));
  const apart = pairs.filter(({ kind }) => kind.endsWith("no peer access"));
  const findings = [
    ...pairs.flatMap((pair, i) => {
      const reading = readings[i]!;
      if (!("error" in reading)) return [];
      return finding(
        "failure",
        "Pairs",
        `${between(pair)} failed. ${reading.error}`,
        cureFor(reading, pair.kind, onGpus),
      );
    }),
    ...suspects.map(({ links, best }) => {
      const names = links.map(({ a, b, kind }) => `the ${kindName(kind)} link between ${a} and ${b}`).join(", or ");
      return finding(
        "warning",
        "Slow link",
        `${names}: ${speed(best)}`,
        `${check(kindName(links[0]!.kind))} --save gives a topology that plans around it.`,
      );
    }),
    ...pairs.flatMap((pair) =>
      pair.slow && !explained.has(pair)
        ? finding("warning", "Slow pair", `${between(pair)} (${pair.kind}): ${speed(pair)}`, check(pair.kind))
        : [],
    ),
  ];
  if (findings.length === 0)
    findings.push(fine("Pairs", `all ${pairs.length} verified, and none is slow for its kind`));
  if (apart.length === 0) return findings;
  const listed = `${apart.slice(0, LISTED).map(between).join(", ")}${apart.length > LISTED ? ` and ${apart.length - LISTED} more` : ""}`;
  return [
    ...findings,
    finding(
      "note",
      "Peer access",
      `there is none from ${listed}`,
      "Their copies pass through the host. Use the nccl transport between them.",
    ),
  ];
}
