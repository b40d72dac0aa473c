// Our own JSON. Import this on demand: zod takes milliseconds to load.
import * as z from "zod/mini";
import { show } from "../core/error";
import { oneOf, parse, wholeNumber } from "../core/settings";
import { linksByNode } from "./describe";
import { lanesIn, MAX_NVLINKS } from "./inventory";
import { checkVersion } from "./stored";
import {
  checkGraph,
  gpuId,
  gpusOf,
  LINK_KINDS,
  NODE_KINDS,
  showGpus,
  TOPOLOGY_VERSION,
  type Topology,
} from "./topology";

const text = z.string().check(z.minLength(1, "must not be empty"), z.maxLength(200, "must be 200 characters at most"));
const between = (min: number, max: number, unit: string): z.ZodMiniNumber<number> => {
  const message = `must be a number of ${unit} from ${min} to ${max}`;
  return z.number(message).check(z.gte(min, message), z.lte(max, message));
};
const bandwidth = between(0.000001, 1_000_000, "GB/s");

const schema = z.object({
  version: z.literal(TOPOLOGY_VERSION),
  nodes: z.array(
    z.object({
      id: text,
      kind: oneOf(NODE_KINDS),
      name: z.optional(text),
      busId: z.optional(text),
      uuid: z.optional(text),
      device: z.optional(wholeNumber(0)),
      bandwidth: z.optional(bandwidth),
      machine: z.optional(wholeNumber(0)),
    }),
  ),
  links: z.array(
    z.object({
      a: text,
      b: text,
      kind: z.pipe(
        text,
        z.transform((kind) => kind.normalize("NFKC").trim().toLowerCase()),
      ),
      lanes: z._default(wholeNumber(1), 1),
      bandwidth,
      latency: z.optional(between(0, 10_000_000, "microseconds")),
    }),
  ),
  notes: z.optional(z.array(z.string())),
});

export function checkTopology(data: unknown): Topology {
  checkVersion(data, "topology", TOPOLOGY_VERSION);
  const topology = checkGraph(parse(schema, data, "The topology"));
  // Any kind is allowed, so a misspelt "nvlink" would otherwise pass in silence.
  const strange = new Set(topology.links.map(({ kind }) => kind).filter((kind) => !LINK_KINDS.has(kind)));
  const notes = [...strange].slice(0, 8).map((kind) => `Links of kind ${show(kind)} count as neither NVLink nor xGMI.`);
  // A user may describe a machine that nobody has built, so this is no error.
  const nvlinks = linksByNode(topology.links.filter(({ kind }) => kind === "nvlink"));
  const overfull = gpusOf(topology).filter((gpu) => lanesIn(nvlinks.get(gpuId(gpu)) ?? []) > MAX_NVLINKS);
  if (overfull.length > 0)
    notes.push(
      `More than a GPU's ${MAX_NVLINKS} NVLinks are listed for ${showGpus(overfull)}, so plans may promise too much.`,
    );
  return notes.length > 0 ? { ...topology, notes: [...new Set([...(topology.notes ?? []), ...notes])] } : topology;
}
