import { show, usageError } from "../core/error";
import {
  checkGraph,
  checkGraphSize,
  gpuId,
  gpuNumber,
  gpusOf,
  type Link,
  type Topology,
  type TopologyNode,
} from "./topology";

const NETWORK = "network";
const ASSUMED_NIC = 12.5;

/** `count` copies of a machine, with every NIC on one non-blocking network. GPU numbers run on from copy to copy. */
export function cluster(machine: Topology, count: number): Topology {
  if (!Number.isSafeInteger(count) || count < 1)
    throw usageError(`A cluster needs 1 machine or more, but got ${show(count)}.`);
  if (count === 1) return machine;
  if (machine.nodes.some((node) => node.machine !== undefined))
    throw usageError("This is a cluster already. Give one machine.");
  const nics = machine.nodes.filter(({ kind }) => kind === "nic");
  if (nics.length === 0)
    throw usageError('This machine has no NIC to join others by. Add a node of kind "nic" to its JSON.');
  checkGraphSize(count * machine.nodes.length + 1, count * (machine.links.length + nics.length));

  const stride = gpusOf(machine).at(-1)! + 1;
  const gpus = new Set(gpusOf(machine).map(gpuId));
  const nodes: TopologyNode[] = [];
  const links: Link[] = [];
  for (let copy = 0; copy < count; copy++) {
    const rename = (id: string): string => (gpus.has(id) ? gpuId(copy * stride + gpuNumber(id)) : `m${copy}.${id}`);
    // A UUID or an ordinal belongs to the original alone.
    for (const { uuid: _uuid, device: _device, ...node } of machine.nodes)
      nodes.push({ ...node, id: rename(node.id), machine: copy });
    for (const link of machine.links) links.push({ ...link, a: rename(link.a), b: rename(link.b) });
  }
  return withNetwork({ ...machine, nodes, links });
}

/** Puts every NIC on one non-blocking network. */
export function withNetwork(machines: Topology): Topology {
  const nics = machines.nodes.filter(({ kind }) => kind === "nic");
  if (nics.length === 0) return machines;
  const nodes: TopologyNode[] = [...machines.nodes, { id: NETWORK, kind: "switch", name: "network" }];
  const links = nics.map(
    ({ id, bandwidth = ASSUMED_NIC }): Link => ({ a: id, b: NETWORK, kind: "net", lanes: 1, bandwidth }),
  );
  const notes = [...(machines.notes ?? []), "The network is assumed to join every NIC to every other at full speed."];
  if (nics.some(({ bandwidth }) => !bandwidth))
    notes.push(`A NIC whose speed is not given is assumed to carry ${ASSUMED_NIC} GB/s.`);
  // Plans and stored tunings depend on the order of links, which is machine by machine.
  const machineOf = new Map(nodes.map(({ id, machine = 0 }) => [id, machine]));
  const all = [...machines.links, ...links].sort((p, q) => machineOf.get(p.a)! - machineOf.get(q.a)!);
  return checkGraph({ ...machines, nodes, links: all, notes });
}
