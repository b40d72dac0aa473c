import { Argument, type Command, Option } from "commander";
import { formatBytes, GiB, KiB } from "../core/size";
import { busFactorOf } from "../measure/timing/patterns";
import { parseSize, sizesBetween } from "../measure/timing/sizes";
import type { Plan, Planner, PlanOptions } from "../plan";
import { type ShapeFlags, STANDARD_SHAPES, type StandardCollective, shapeIn } from "../plan/compose/standard";
import { COLLECTIVES, type Collective } from "../plan/schedule/format";
import { showCount, showFigure } from "../topology/describe";
import { addShapeFlags } from "./shape";
import { gpuList, integer, runCommand } from "./support";
import { SOURCE_HELP, topologyOrLocal } from "./topo";

/** Few GPUs hold a larger message. */
const LARGEST_ASKED = 64 * GiB;

export interface PlanFlags extends Omit<PlanOptions, "bytes">, ShapeFlags {
  readonly bytes: string;
  readonly topology?: string;
  readonly json?: boolean;
  readonly svg?: string;
  readonly save?: string;
}

export function addPlan(program: Command): void {
  const command = program
    .command("plan")
    .description("plan, verify and simulate a collective on a topology")
    .addArgument(new Argument("<collective>", "what to plan").choices(Object.keys(STANDARD_SHAPES)))
    .option("--topology <source>", `${SOURCE_HELP} (default: this machine)`)
    .option("--members <list>", "the GPUs that hold data, such as 0,1 or 0-3 (default: all but the helpers)", gpuList)
    .option("--helpers <list>", "idle GPUs that may relay: a list, rest or none (default: none)", (text) =>
      text === "rest" || text === "none" ? text : gpuList(text),
    )
    .option("--root <gpu>", "of a broadcast or a reduce (default: the first member)", integer(0))
    .option("--bytes <size>", "all the data, such as 64K", "1G")
    .addOption(
      new Option("--links <which>", "fast is NVLink or xGMI alone, when they connect the members")
        .choices(["fast", "all"])
        .default("fast"),
    )
    .option("--json", "print the plan as JSON")
    .option("--svg <file>", "draw the trees on the machine")
    .option("--save <file>", "write the schedule");
  addShapeFlags(command).action((collective: StandardCollective, flags: PlanFlags) =>
    runCommand("plan", () => plan(collective, flags)),
  );
}

async function plan(name: StandardCollective, flags: PlanFlags): Promise<number> {
  const { topology: source, bytes, json, svg, save, ...rest } = flags;
  const { checkOutputs, formatJson, printNotes, svgOutput, writeOutput } = await import("./output");
  const { describePlan, drawPlan, formatSchedule, Planner, simulate, verify } = await import("../plan");
  const options = { ...rest, bytes: parseSize(bytes) };
  await checkOutputs([svgOutput(svg), { flag: "--save", path: save, begins: /^\{"version":\d+,"goal":/ }]);
  const collective = COLLECTIVES.find((known): known is Collective => known === name);
  if (!collective || shapeIn(flags)) {
    await (await import("./plan-composed")).planStandard(name, options.bytes, flags);
    return 0;
  }
  const topology = await topologyOrLocal(source);
  printNotes(topology.notes);

  const planner = await Planner.open(topology);
  const plan = planner.plan(collective, options);
  const { schedule, ...facts } = plan;
  verify(schedule);
  const rings = planner.rings(collective, options);
  const simulation = simulate(schedule, topology, { count: plan.blockBytes, chunks: plan.chunks });

  if (svg !== undefined) writeOutput(svg, await drawPlan(plan, topology));
  if (save !== undefined) writeOutput(save, formatSchedule(schedule));
  const { microseconds, links: loads } = simulation;
  console.log(
    json ? formatJson({ version: 1, ...facts, rings, microseconds, loads }) : describePlan(plan, rings, simulation),
  );
  // Users hold these rates against nccl-tests' busbw, which is another figure.
  const factor = busFactorOf(collective, plan.members.length);
  if (!json && factor !== 1)
    console.log(`To compare a rate with nccl-tests' busbw, multiply it by ${showFigure(factor)}.`);
  printNotes(notesOn(plan, options, planner));
  return 0;
}

function notesOn(plan: Plan, options: PlanOptions, planner: Planner): string[] {
  const { links, root } = options;
  const candidates = planner.candidates(plan.collective, options);
  const notes: string[] = [];
  const best = candidates.reduce((a, b) => (b.rate > a.rate ? b : a));
  const reached = new Set(best.trees.flatMap(({ edges }) => edges.flat()));
  if (plan.links !== links) notes.push("NVLink and xGMI alone do not connect these members, so all links are used.");
  if (root !== undefined && plan.root === undefined)
    notes.push(`${plan.collective} has no root, so --root is not used.`);
  if (plan.helpers.length > 0 && !plan.helpers.some((gpu) => reached.has(`gpu${gpu}`)))
    notes.push("The helpers add nothing here, and are left idle.");
  if (best.rate > plan.rate)
    notes.push(whyNotBest(plan, best, (bytes) => planner.plan(plan.collective, { ...options, bytes })));
  const quickest = candidates.reduce((a, b) => (b.estimate < a.estimate ? b : a));
  if (quickest.rate < plan.rate && 2 * quickest.estimate < plan.estimate) {
    notes.push(
      `This plan keeps the best rate, but at this size one with fewer messages and ${showFigure(quickest.rate)} GB/s is estimated to take under half the time.`,
    );
  }
  return notes;
}

/** The planner itself is asked about larger messages, since some plans are never worth their many trees. */
function whyNotBest(plan: Plan, best: Plan, planAt: (bytes: number) => Plan): string {
  const offer = ({ trees, rate }: Plan): string => `${showCount(trees.length, "tree")} and ${showFigure(rate)} GB/s`;
  const sizes = [...sizesBetween(KiB, LARGEST_ASKED, 0, 4)].filter((bytes) => bytes > plan.bytes);
  const larger = sizes.map(planAt).reduce((a, b) => (b.rate > a.rate ? b : a), plan);
  if (larger !== plan)
    return `At this size fewer trees finish sooner. A message of ${formatBytes(larger.bytes)} gets ${offer(larger)}.`;
  const range = sizes.length > 0 ? `, and at every size up to ${formatBytes(LARGEST_ASKED)}` : "";
  return `A plan with ${offer(best)} exists, but its many messages are estimated to cost more than they gain at this size${range}.`;
}
