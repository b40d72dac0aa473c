// Whether a machine has what a topology says that it should.
import { BuncclError, orError } from "../../core/error";
import { onDemand, vendor } from "../../cuda/internal";
import { kindName, linksByNode, showCount } from "../../topology/describe";
import { gpuNumber, isFast, type Topology, type TopologyNode } from "../../topology/topology";
import { type Finding, finding, fine } from "./finding";

const TOPIC = "Topology";

/** This machine's topology as this process sees it, if it has a GPU. */
export function seenTopology(): Topology | undefined {
  const found = orError(() => onDemand.discovery().discoverTopology());
  return found instanceof BuncclError ? undefined : found;
}

/** Each GPU with the number of its NVLinks or xGMI links. */
function gpusIn({ nodes, links }: Topology): (TopologyNode & { readonly lanes: number })[] {
  const around = linksByNode(links.filter(isFast));
  const lanesOf = (id: string): number => (around.get(id) ?? []).reduce((sum, { lanes }) => sum + lanes, 0);
  return nodes.flatMap((node) => (node.kind === "gpu" ? { ...node, lanes: lanesOf(node.id) } : []));
}

/**
 * Holds one machine against the topology's `machine`. A launcher may show each rank only its own GPU, so `seen` has the view of
 * each rank there. With `ordinals`, only those GPUs are expected.
 */
export function examineExpected(
  topology: Topology,
  seen: readonly Topology[],
  machine = 0,
  ordinals?: readonly number[],
): Finding[] {
  const machines = [...new Set(gpusIn(topology).map((gpu) => gpu.machine))];
  const isHere = (node: TopologyNode): boolean => node.machine === machines[machine % machines.length];
  const expected = gpusIn(topology).filter((gpu) => isHere(gpu) && (ordinals?.includes(gpuNumber(gpu.id)) ?? true));
  const usable = seen
    .flatMap(gpusIn)
    .filter(({ device }) => device !== undefined && (ordinals?.includes(device) ?? true));
  const found = [...new Map(usable.map((gpu) => [gpu.uuid ?? gpu.busId ?? gpu.id, gpu])).values()];
  if (found.length < expected.length) {
    const text = `${showCount(expected.length, "GPU")} ${expected.length === 1 ? "was" : "were"} expected, and ${found.length || "none"} can be used.`;
    const advice = `Look for lost GPUs with \`lspci\` and \`dmesg\`, and check ${vendor.visibleDevicesVariable}. To measure between ranks on the host, add --on host.`;
    return [finding("failure", TOPIC, text, advice)];
  }

  // A file may number the GPUs in another way, so they are matched by how many links they have.
  const [wanted, present] = [expected, found].map((gpus) => gpus.toSorted((a, b) => b.lanes - a.lanes));
  const kind = kindName(topology.links.find(isFast)?.kind ?? "");
  const doubts = new Set(seen.flatMap(({ notes }) => notes?.filter((note) => note.includes("unknown")) ?? []));
  const findings = wanted!.flatMap(({ lanes }, i) => {
    const gpu = present![i]!;
    const text = `GPU ${gpuNumber(gpu.id)} has ${gpu.lanes} of the ${lanes} ${kind} links that were expected.`;
    return gpu.lanes < lanes ? finding("failure", TOPIC, text, [...doubts].join(" ") || vendor.advice.slowLink) : [];
  });
  const nics = topology.nodes.filter((node) => node.kind === "nic" && isHere(node)).length;
  const visible = Math.max(0, ...seen.map(({ nodes }) => nodes.filter(({ kind }) => kind === "nic").length));
  if (visible < nics && !ordinals) {
    const advice = "Check the others with `ibstat` or `ip link`. A container may hide them.";
    findings.push(finding("warning", TOPIC, `${visible} of the ${nics} NICs that were expected were found.`, advice));
  }
  return findings.length > 0
    ? findings
    : [fine(TOPIC, `${showCount(expected.length, "GPU")} with all links, as expected`)];
}
