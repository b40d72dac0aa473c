// The cheapest tree at given prices, exactly. It is what lets the linear program prove that it has finished.
import type { Network, Paths } from "../network";
import { hopsAlong, type Problem, type Tree, treeWithin } from "./tree";

/** Sets of helpers to try as the points where an all-reduce tree branches. */
const MAX_BRANCH_SETS = 1024;

interface Cheapest {
  /** One for each root. */
  readonly trees: readonly Tree[];
  /** False if there were too many helpers to be sure. */
  readonly exact: boolean;
}

export function cheapestTrees({ network, roots, duplex }: Problem, price: (arc: number) => number): Cheapest {
  // Helpers that only forward lose a broadcast nothing, so a path through them serves as one edge between members.
  const ends = duplex ? network.gpus : network.members;
  const paths = Array.from({ length: ends }, (_, gpu) => network.pathsFrom(gpu, price, network.members));
  const treeOf = (root: number, edges: readonly Edge[]): Tree =>
    treeWithin(
      network,
      root,
      edges.flatMap(([from, to]) => hopsAlong(network, paths[from]!.arcsTo(to))),
    );
  if (!duplex) {
    const costs = paths.map(({ distance }) => [...distance.subarray(0, ends)]);
    const edgesFrom = (root: number): Edge[] =>
      arborescence(costs, root).flatMap((from, to): Edge[] => (to === root ? [] : [[from, to]]));
    return { trees: roots.map((root) => treeOf(root, edgesFrom(root))), exact: true };
  }
  const { edges, exact } = steinerTree(network, paths);
  return { trees: [treeOf(0, edges)], exact };
}

type Edge = readonly [from: number, to: number];

/** Each node's parent in the cheapest tree out of `root` (Chu and Liu; Edmonds). */
function arborescence(costs: readonly (readonly number[])[], root: number): number[] {
  const nodes = [...costs.keys()];
  const parents = nodes.map((to) =>
    to === root
      ? root
      : nodes.reduce((best, from) => (from !== to && costs[from]![to]! < costs[best]![to]! ? from : best), root),
  );
  // Walking as many steps as there are nodes ends at the root or on a cycle.
  const onCycle = nodes.map((node) => nodes.reduce((at) => parents[at]!, node)).find((node) => node !== root);
  if (onCycle === undefined) return parents;
  const cycle = [onCycle];
  while (parents[cycle.at(-1)!] !== onCycle) cycle.push(parents[cycle.at(-1)!]!);

  // The cycle becomes one node, and an edge into it costs what it adds over the edge that it replaces.
  const outside = nodes.filter((node) => !cycle.includes(node));
  const extra = (from: number, to: number): number => costs[from]![to]! - costs[parents[to]!]![to]!;
  const entries = outside.map((from) => cycle.reduce((a, b) => (extra(from, b) < extra(from, a) ? b : a)));
  const exits = outside.map((to) => cycle.reduce((a, b) => (costs[b]![to]! < costs[a]![to]! ? b : a)));
  const smaller = [
    ...outside.map((from, i) => [...outside.map((to) => costs[from]![to]!), extra(from, entries[i]!)]),
    [...outside.map((to, i) => costs[exits[i]!]![to]!), 0],
  ];
  for (const [i, parent] of arborescence(smaller, outside.indexOf(root)).entries()) {
    if (i < outside.length) parents[outside[i]!] = outside[parent] ?? exits[i]!;
    else parents[entries[parent]!] = outside[parent]!;
  }
  return parents;
}

/** A tree over m members branches at m - 2 helpers at most, and between those points it takes cheapest paths. */
function steinerTree({ members }: Network, paths: readonly Paths[]): Spanning & { exact: boolean } {
  const nodes = [...paths.keys()];
  const base = nodes.slice(0, members);
  const helpers = nodes.slice(members);
  const sets = [base];
  for (const set of sets) {
    if (sets.length > MAX_BRANCH_SETS || set.length >= 2 * members - 2) break;
    for (const helper of helpers) if (helper > set.at(-1)!) sets.push([...set, helper]);
  }
  const cheapestOf = (options: readonly number[][]): Spanning =>
    options.map((set) => spanningTree(paths, set)).reduce((a, b) => (b.cost < a.cost ? b : a));
  if (sets.length <= MAX_BRANCH_SETS) return { ...cheapestOf(sets), exact: true };

  for (let best = spanningTree(paths, base); ; ) {
    const { nodes: chosen } = best;
    const better = cheapestOf([
      chosen,
      ...helpers.filter((helper) => !chosen.includes(helper)).map((helper) => [...chosen, helper]),
    ]);
    if (better.cost >= best.cost) return { ...best, exact: false };
    best = better;
  }
}

interface Spanning {
  readonly nodes: number[];
  readonly edges: readonly Edge[];
  readonly cost: number;
}

/** Prim's algorithm, from the first node. */
function spanningTree(paths: readonly Paths[], nodes: number[]): Spanning {
  const waiting = nodes.slice(1).map((to) => ({ from: nodes[0]!, to, cost: paths[nodes[0]!]!.distance[to]! }));
  const edges: Edge[] = [];
  let cost = 0;
  while (waiting.length > 0) {
    const nearest = waiting.reduce((a, b) => (b.cost < a.cost ? b : a));
    waiting.splice(waiting.indexOf(nearest), 1);
    edges.push([nearest.from, nearest.to]);
    cost += nearest.cost;
    const { distance } = paths[nearest.to]!;
    for (const other of waiting) {
      if (distance[other.to]! >= other.cost) continue;
      other.from = nearest.to;
      other.cost = distance[other.to]!;
    }
  }
  return { nodes, edges, cost };
}
