// A plan as SVG: the machine once with its links' loads, and once more for each tree.
import { showCount, showFigure } from "../topology/describe";
import { type GraphLayout, layOutFast, layOutSlow, originalId, type Point } from "../topology/layout";
import {
  COLORS,
  drawLinks,
  drawNodes,
  FAINT,
  GPU_FILL,
  kindsIn,
  line,
  NODE_RADIUS,
  type Panel,
  page,
  round,
} from "../topology/picture";
import { gpuId, type Link, pairKey, type Topology, type TopologyNode } from "../topology/topology";
import { headline } from "./describe";
import { hopsOf, type PlanTree } from "./lower";
import type { Plan } from "./planner";

/** Over all the panels of trees. */
const MAX_DRAWN_GPUS = 256;
const LOAD_COLORS = { full: "#1d4ed8", part: "#93c5fd" };
const FLOW = {
  broadcast: "along",
  all_gather: "along",
  reduce: "against",
  reduce_scatter: "against",
  all_reduce: "against and then along",
};

/** The text of an SVG file: the machine with its links' loads, and again for each of the largest trees. */
export async function drawPlan(plan: Plan, topology: Topology): Promise<string> {
  const layout = await layOutFast(topology);
  const [members, helpers] = [new Set(plan.members.map(gpuId)), new Set(plan.helpers.map(gpuId))];
  const styleOf = ({ id }: TopologyNode): string =>
    members.has(id) ? `fill="${GPU_FILL}"` : helpers.has(id) ? 'fill="#fef3c7"' : 'fill="white" stroke-opacity="0.25"';

  const colorOf = loadColors(plan);
  const overviews = (plan.links === "all" ? [layout, await layOutSlow(topology)] : [layout])
    .filter(({ links }) => links.length > 0)
    .map(
      (part): Panel => ({
        title: `Load on ${kindsIn(part)}`,
        layout: part,
        body: `${drawLinks(part, colorOf)}\n${drawNodes(part, styleOf)}`,
      }),
    );
  const gpus = layout.nodes.filter(({ kind }) => kind === "gpu").length;
  const largest = new Set(plan.trees.toSorted((a, b) => b.share - a.share).slice(0, Math.ceil(MAX_DRAWN_GPUS / gpus)));
  const shown = [...plan.trees.entries()].filter(([, tree]) => largest.has(tree));
  const trees = shown.map(([i, tree]): Panel => {
    const body = [
      drawLinks(layout, () => FAINT),
      drawTree(layout, tree, COLORS[i % COLORS.length]!),
      drawNodes(layout, styleOf),
    ];
    return { title: `Tree ${i + 1}: ${showFigure(100 * tree.share)}% of the data`, layout, body: body.join("\n") };
  });

  const count =
    trees.length < plan.trees.length
      ? `the largest ${trees.length} of ${plan.trees.length} trees`
      : showCount(trees.length, "tree");
  const captions = [
    `${showFigure(plan.rate)} GB/s against a bound of ${showFigure(plan.bound)}. This shows ${count}. Data flows ${FLOW[plan.collective]} the arrows.`,
    `Members are blue${helpers.size > 0 ? ", helpers are yellow" : ""}, and a root has a ring. A full link is dark, and one partly used is light.`,
    ...(plan.links === "all" ? ["A dashed arrow goes over PCIe or the network."] : []),
  ];
  return page(headline(plan), captions, [...overviews, ...trees]);
}

function loadColors({ trees, rate, collective }: Plan): (link: Link) => string {
  const shares = new Map<string, number>();
  const keyOf = (a: string, b: string): string => (collective === "all_reduce" ? pairKey(a, b) : `${a}\0${b}`);
  for (const { share, edges } of trees)
    for (const [a, b] of edges) shares.set(keyOf(a, b), (shares.get(keyOf(a, b)) ?? 0) + share);
  return (link) => {
    const [a, b] = [originalId(link.a), originalId(link.b)];
    const load = (rate * Math.max(shares.get(keyOf(a, b)) ?? 0, shares.get(keyOf(b, a)) ?? 0)) / link.bandwidth;
    return load > 0.999 ? LOAD_COLORS.full : load > 0 ? LOAD_COLORS.part : FAINT;
  };
}

/** Arrows go from GPU to GPU. One that leaves the drawn links is bent, so that it is not taken for them. */
function drawTree({ at, links }: GraphLayout, tree: PlanTree, color: string): string {
  const drawn = new Set(links.map(({ a, b }) => pairKey(a, b)));
  const stroke = `stroke="${color}" stroke-width="2.5" fill="none"`;
  const arrows = hopsOf(tree).map(({ from, to, via }) => {
    const [a, b] = [at.get(from)!, at.get(to)!];
    const isFast = drawn.has(pairKey(from, via[0] ?? to));
    const bend = beside({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 }, a, isFast ? 0 : 0.3);
    const [start, tip, base] = [
      toward(a, bend, NODE_RADIUS),
      toward(b, bend, NODE_RADIUS + 1),
      toward(b, bend, NODE_RADIUS + 11),
    ];
    const shaft = isFast
      ? line(start, base, stroke)
      : `<path d="M${spell(start)} Q${spell(bend)} ${spell(base)}" stroke-dasharray="7 4" ${stroke}/>`;
    return `${shaft}<polygon points="${[tip, beside(base, tip, 0.5), beside(base, tip, -0.5)].map(spell).join(" ")}" fill="${color}"/>`;
  });
  const { x, y } = at.get(tree.root)!;
  return [...arrows, `<circle cx="${x}" cy="${y}" r="${NODE_RADIUS + 4}" ${stroke}/>`].join("\n");
}

const spell = ({ x, y }: Point): string => `${round(x)},${round(y)}`;

function toward(from: Point, to: Point, distance: number): Point {
  const part = distance / Math.hypot(to.x - from.x, to.y - from.y);
  return { x: from.x + part * (to.x - from.x), y: from.y + part * (to.y - from.y) };
}

/** From `at`, at right angles to the way to `other`, by a part of their distance. */
function beside(at: Point, other: Point, part: number): Point {
  return { x: at.x + part * (other.y - at.y), y: at.y - part * (other.x - at.x) };
}
