import type { Network } from "../network";

/** From one GPU to the next, through switches alone. A switch neither stores nor copies, so each hop pays in full. */
export interface Hop {
  readonly from: number;
  readonly to: number;
  readonly arcs: readonly number[];
}

/** It reaches every member. A hop comes after the hop that feeds it. */
export interface Tree {
  readonly root: number;
  readonly hops: readonly Hop[];
}

/** Every root sends at one rate, which is to be as high as the links allow. */
export interface Problem {
  readonly network: Network;
  readonly roots: readonly number[];
  /** An all-reduce: a tree loads both directions of its links, and may be rooted anywhere. */
  readonly duplex: boolean;
}

export interface Weighted {
  readonly tree: Tree;
  readonly weight: number;
}

/** Trees whose weights add up to 1 for each root. */
export interface Packing {
  readonly trees: readonly Weighted[];
  /** GB/s for each root. */
  readonly rate: number;
  readonly depth: number;
}

/** Rates this close are the same but for rounding. */
export const EPSILON = 1e-9;

/** The arc whose capacity `arc` uses up. In a duplex problem the even arc stands for its link. */
export const resourceOf = ({ duplex }: Problem, arc: number): number => (duplex ? arc & ~1 : arc);

/** The position in `roots` of the root that a tree sends for. */
export const groupOf = ({ roots }: Problem, { root }: Tree): number => (roots.length === 1 ? 0 : root);

export function addLoad(problem: Problem, loads: Float64Array, { hops }: Tree, weight: number): void {
  for (const { arcs } of hops) for (const arc of arcs) loads[resourceOf(problem, arc)]! += weight;
}

export function costOf({ hops }: Tree, price: (arc: number) => number): number {
  let cost = 0;
  for (const { arcs } of hops) for (const arc of arcs) cost += price(arc);
  return cost;
}

/** How many times the loads fit into the capacities. */
export function headroom({ capacity }: Network, loads: Float64Array): number {
  return loads.reduce((least, load, arc) => Math.min(least, capacity[arc]! / load), Number.POSITIVE_INFINITY);
}

export function depthOf({ root, hops }: Tree): number {
  const depths: number[] = [];
  depths[root] = 0;
  let deepest = 0;
  for (const { from, to } of hops) {
    depths[to] = depths[from]! + 1;
    deepest = Math.max(deepest, depths[to]);
  }
  return deepest;
}

/** The same for trees that put the same load on the same links. */
export function keyOf(problem: Problem, tree: Tree): string {
  const resources = Int32Array.from(tree.hops.flatMap(({ arcs }) => arcs.map((arc) => resourceOf(problem, arc))));
  return `${groupOf(problem, tree)}:${resources.sort()}`;
}

/** Merges equal trees, scales the weights, and works out the rate from the loads themselves. */
export function packingOf(problem: Problem, weighted: readonly Weighted[]): Packing {
  const totals = new Float64Array(problem.roots.length);
  for (const { tree, weight } of weighted) totals[groupOf(problem, tree)]! += weight;
  const rooted = new Int32Array(problem.network.gpus);
  const trees = Array.from(Map.groupBy(weighted, ({ tree }) => keyOf(problem, tree)).values(), (same): Weighted => {
    const { tree } = same[0]!;
    const weight = same.reduce((sum, one) => sum + one.weight, 0) / totals[groupOf(problem, tree)]!;
    return { tree: problem.duplex ? centred(problem.network, tree, rooted) : tree, weight };
  });
  const loads = new Float64Array(problem.network.head.length);
  for (const { tree, weight } of trees) addLoad(problem, loads, tree, weight);
  const depth = trees.reduce((deepest, { tree }) => Math.max(deepest, depthOf(tree)), 0);
  return { trees, rate: headroom(problem.network, loads), depth };
}

/** Cuts paths into hops at each GPU. */
export function hopsAlong(network: Network, arcs: readonly number[]): Hop[] {
  const hops: Hop[] = [];
  let start = 0;
  for (const [i, arc] of arcs.entries()) {
    if (network.head[arc]! >= network.gpus) continue;
    hops.push({ from: network.tail(arcs[start]!), to: network.head[arc]!, arcs: arcs.slice(start, i + 1) });
    start = i + 1;
  }
  return hops;
}

/** The shallowest tree within some hops. A helper that several of them feed keeps one, and copies. */
export function treeWithin({ members }: Network, root: number, hops: readonly Hop[]): Tree {
  const leaving = Map.groupBy(hops, ({ from }) => from);
  const reached = new Set([root]);
  const kept: Hop[] = [];
  for (const node of reached) {
    for (const hop of leaving.get(node) ?? []) {
      if (!reached.has(hop.to)) kept.push(hop);
      reached.add(hop.to);
    }
  }
  const feeding = new Set<number>();
  const useful = kept.reverse().filter(({ from, to }) => (to < members || feeding.has(to)) && feeding.add(from));
  return { root, hops: useful.reverse() };
}

/** Roots a duplex tree in the middle of its longest path. Of two middles, a member wins, then the less used. */
function centred(network: Network, tree: Tree, rooted: Int32Array): Tree {
  const reversed = tree.hops.map(
    ({ from, to, arcs }): Hop => ({ from: to, to: from, arcs: arcs.map((arc) => arc ^ 1).reverse() }),
  );
  const from = (root: number): Tree => treeWithin(network, root, [...tree.hops, ...reversed]);
  const farthest = ({ root, hops }: Tree): number => hops.at(-1)?.to ?? root;
  const across = from(farthest(from(tree.root)));
  const path = [farthest(across)];
  for (const hop of across.hops.toReversed()) if (hop.to === path.at(-1)) path.push(hop.from);
  const [root] = [path[(path.length - 1) >> 1]!, path[path.length >> 1]!].sort(
    (a, b) => Number(a >= network.members) - Number(b >= network.members) || rooted[a]! - rooted[b]! || a - b,
  );
  rooted[root!]!++;
  return from(root!);
}
