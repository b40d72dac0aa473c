// `bunccl plan` for a standard collective that is composed over a hierarchy.
import { usageError } from "../core/error";
import { formatBytes } from "../core/size";
import { Draft, describeComposed, formatSchedule, planComposed, Span } from "../plan";
import { checkProgramSize } from "../plan/compose/draft";
import { STANDARD_SHAPES, type StandardCollective, shapeIn } from "../plan/compose/standard";
import { evenTopology } from "../topology/even";
import { gpusOf, showGpus, type Topology } from "../topology/topology";
import { formatJson, printNotes, writeOutput } from "./output";
import type { PlanFlags } from "./plan";
import { topologyOrLocal } from "./topo";

const ELEMENT_BYTES = 4;
const MANY_MESSAGES = 500_000;

export async function planStandard(collective: StandardCollective, bytes: number, flags: PlanFlags): Promise<void> {
  const { hierarchy, helpers = "none", svg, json, save, form } = flags;
  if (helpers !== "none" || svg !== undefined)
    throw usageError(`${svg ? "--svg" : "--helpers"} is for planned trees, and cannot go with a composed collective.`);
  const ranks = hierarchy?.reduce((a, b) => a * b);
  if (ranks !== undefined) checkProgramSize(ranks);
  const topology =
    flags.topology === undefined && hierarchy ? assumed(hierarchy[0]!, ranks!) : await topologyOrLocal(flags.topology);
  printNotes(topology.notes);
  const all = gpusOf(topology);
  const gpus = flags.members ?? all;
  const stranger = gpus.find((gpu, i) => !all.includes(gpu) || gpus.indexOf(gpu) < i);
  if (stranger !== undefined)
    throw usageError(`--members lists GPU ${stranger} twice, or it is not among this topology's ${showGpus(all)}.`);
  const root = gpus.indexOf(flags.root ?? gpus[0]!);
  if (root < 0) throw usageError(`The root, GPU ${flags.root}, is not a member. The members are ${showGpus(gpus)}.`);

  const blocks = STANDARD_SHAPES[collective].map((isSplit) => (isSplit ? gpus.length : 1));
  const count = Math.ceil(bytes / ELEMENT_BYTES / Math.max(...blocks));
  const [input, output] = [new Span("input", count * blocks[0]!), new Span("output", count * blocks[1]!)];
  const draft = new Draft<Span>(gpus.length).add(collective, input, output, { root, form });
  const messages = draft.primitives.reduce((sum, { from, to }) => sum + from.length + to.length - 2, 0);
  if (messages > MANY_MESSAGES) {
    const advice = Math.max(...blocks) > 1 ? "" : " --form whole has far fewer.";
    printNotes([`Proving and simulating ${messages} messages may take a minute, and gigabytes of memory.${advice}`]);
  }
  const plan = planComposed(draft, topology, { ...shapeIn(flags), gpus, elementBytes: ELEMENT_BYTES });
  const { schedule, ...facts } = plan;
  if (save !== undefined) writeOutput(save, formatSchedule(schedule));
  const title = `${collective} of ${formatBytes(bytes)} among ${showGpus(gpus)}, composed`;
  console.log(
    json
      ? formatJson({ version: 1, collective, bytes, members: gpus, ...facts })
      : describeComposed(title, bytes, plan),
  );
}

function assumed(machines: number, ranks: number): Topology {
  const each = ranks / machines;
  const topology = evenTopology(
    Array.from({ length: machines }, (_, m) => Array.from({ length: each }, (_, i) => m * each + i)),
  );
  return {
    ...topology,
    notes: [
      `There is no --topology, so ${machines} machines are assumed, with 100 GB/s inside and a NIC of 25 GB/s for each GPU.`,
    ],
  };
}
