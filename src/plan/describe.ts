// A plan as text for a terminal.

import { formatBytes } from "../core/size";
import { printable, showCount, showFigure } from "../topology/describe";
import { gpuNumber, showGpus, showNumbers } from "../topology/topology";
import type { ComposedPlan } from "./compose/plan";
import { hopsOf, type PlanTree } from "./lower";
import type { Plan, RingRate } from "./planner";
import type { Simulation } from "./time/simulate";

const MAX_TREES_SHOWN = 32;
const MAX_HOPS_SHOWN = 40;
const MAX_LINKS_SHOWN = 8;

export function headline({ collective, bytes, members, helpers, root }: Plan): string {
  const from = root === undefined ? "" : ` ${collective === "reduce" ? "to" : "from"} GPU ${root}`;
  const helped = helpers.length > 0 ? `, helped by ${showNumbers(helpers)}` : "";
  return `${collective} of ${formatBytes(bytes)}${from} among ${showGpus(members)}${helped}`;
}

/** The text of `bunccl plan`. `rings` comes from `planner.rings()`, and `simulation` from `simulate()`. */
export function describePlan(plan: Plan, rings: RingRate, simulation: Simulation): string {
  const { rate, bound, trees, depth, bytes } = plan;
  const { microseconds, chunks, links } = simulation;
  const speed = (value: number): string => `${showFigure(value).padStart(6)} GB/s`;
  const verdict =
    rate >= bound * (1 - 1e-7) ? "the plan is optimal" : `the plan reaches ${Math.floor((1000 * rate) / bound) / 10}%`;
  const ringsSay = `${rings.exact ? "" : "at most, "}over the members alone${rings.links === plan.links ? "" : `, on ${rings.links} links`}`;
  const lines = [
    headline(plan),
    "",
    `  plan       ${speed(rate)}  ${showCount(trees.length, "tree")}, at most ${showCount(depth, "hop")} deep, in ${showCount(chunks, "chunk")}`,
    `  bound      ${speed(bound)}  ${verdict}`,
    `  rings      ${rings.rate > 0 ? `${speed(rings.rate)}  ${ringsSay}` : "  none       no ring joins the members alone"}`,
    `  simulated  ${speed(bytes / microseconds / 1000)}  ${showMicroseconds(microseconds)}`,
    "",
    "Trees, from the root outwards",
    ...abridged(
      trees,
      MAX_TREES_SHOWN,
      (tree) => `  ${`${showFigure(100 * tree.share)}%`.padStart(7)}  ${describeTree(tree)}`,
    ),
    "",
    ...describeLoads(links),
    "",
    ...legend(["plan", "bound", "rings", "simulated"]),
  ];
  return lines.map(printable).join("\n");
}

/** The text of `bunccl plan` for a composed collective. `bytes` is all the data, which gives the rate. */
export function describeComposed(title: string, bytes: number, plan: ComposedPlan): string {
  const { hierarchy, transports, stripes, ring, pipeline, stages, levels, scratch, microseconds, loads } = plan;
  return [
    title,
    "",
    `  hierarchy  ${hierarchy.join("×")}, ${showCount(stripes, "stripe")}, ${ring > 1 ? `a ring of ${ring}` : "no ring"}`,
    `  pipeline   ${showCount(pipeline, "chunk")} through ${showCount(stages, "stage")}`,
    `  scratch    ${formatBytes(scratch)} on a rank, at most`,
    `  simulated  ${showFigure(bytes / microseconds / 1000)} GB/s  ${showMicroseconds(microseconds)}`,
    "",
    "Levels, from the outermost",
    ...levels.map(
      ({ messages, bytes }, level) =>
        `  ${String(hierarchy[level]).padStart(4)} ways  ${transports[level]!.padEnd(6)}  ${formatBytes(bytes).padStart(10)} in ${showCount(messages, "message")} for each chunk`,
    ),
    "",
    ...describeLoads(loads),
    "",
    ...legend(["simulated"]),
  ].join("\n");
}

const MEANINGS = {
  plan: "what these trees carry once their pipeline is full, if messages cost nothing to start",
  bound: "the most that any trees can carry over these links",
  rings: "what the best rings carry, as in NCCL's ring algorithm",
  simulated: "this size from start to end, with the cost of each message and of filling the pipeline",
} as const;

function legend(rates: readonly (keyof typeof MEANINGS)[]): string[] {
  return [
    "Rates are all the data over the time, like nccl-tests' algbw. They come from the links' speeds, and are not measured.",
    ...rates.map((name) => `  ${`${name}:`.padEnd(11)}${MEANINGS[name]}`),
  ];
}

function showMicroseconds(microseconds: number): string {
  return microseconds < 1000 ? `${showFigure(microseconds)} µs` : `${showFigure(microseconds / 1000)} ms`;
}

function describeLoads(links: Simulation["links"]): string[] {
  const edge = Math.max(...links.slice(0, MAX_LINKS_SHOWN).map(({ from, to }) => from.length + to.length));
  const lines = abridged(links, MAX_LINKS_SHOWN, ({ from, to, bytes, utilization }) => {
    return `  ${`${from} → ${to}`.padEnd(edge + 3)}  ${formatBytes(bytes).padStart(10)}  busy ${Math.round(100 * utilization)}%`;
  });
  return ["Busiest links", ...lines.map(printable)];
}

function abridged<T>(items: readonly T[], most: number, lineOf: (item: T) => string): string[] {
  return [
    ...items.slice(0, most).map(lineOf),
    ...(items.length > most ? [`  and ${items.length - most} more; --json lists all`] : []),
  ];
}

/** Such as `0 → (1 → 4, 2, 3)`. */
function describeTree(tree: PlanTree): string {
  const hops = hopsOf(tree);
  const children = Map.groupBy(hops, ({ from }) => from);
  if (hops.length > MAX_HOPS_SHOWN)
    return `${gpuNumber(tree.root)} → ${hops.length} GPUs, ${children.size - 1} of which pass it on`;
  const spell = (id: string): string => {
    const below = (children.get(id) ?? [])
      .map(({ to }) => to)
      .sort((a, b) => gpuNumber(a) - gpuNumber(b))
      .map(spell);
    return `${gpuNumber(id)}${below.length > 1 ? ` → (${below.join(", ")})` : below.length > 0 ? ` → ${below[0]}` : ""}`;
  };
  return spell(tree.root);
}
