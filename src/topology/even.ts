import { gpuId, type Link, TOPOLOGY_VERSION, type Topology } from "./topology";

/** Round figures for a machine's own links and for a network, in GB/s. */
const [INSIDE, BETWEEN] = [100, 25];

/** What is assumed when nothing is known: each machine's GPUs on one switch, and a network card for each. */
export function evenTopology(machines: readonly (readonly number[])[]): Topology {
  const link = (gpu: number, b: string, kind: string, bandwidth: number): Link => ({
    a: gpuId(gpu),
    b,
    kind,
    lanes: 1,
    bandwidth,
  });
  const switches = [...machines.map((_, m) => `switch${m}`), ...(machines.length > 1 ? ["network"] : [])];
  return {
    version: TOPOLOGY_VERSION,
    nodes: [
      ...machines.flatMap((gpus, machine) => gpus.map((gpu) => ({ id: gpuId(gpu), kind: "gpu" as const, machine }))),
      ...switches.map((id) => ({ id, kind: "switch" as const })),
    ],
    links: machines.flatMap((gpus, m) =>
      gpus.flatMap((gpu) => [
        link(gpu, switches[m]!, "nvlink", INSIDE),
        ...(machines.length > 1 ? [link(gpu, "network", "net", BETWEEN)] : []),
      ]),
    ),
  };
}
