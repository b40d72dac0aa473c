// Packs trees for a collective. The result is a ladder: from the one direct tree that suits small messages, through a
// few equal trees, to a packing that meets the bound.
import type { Network } from "../network";
import { cheapestTrees } from "./cheapest";
import { Cuts, ratePast, type TollBound } from "./cuts";
import { grow } from "./grow";
import { direct, negotiate } from "./negotiate";
import { type Price, type Solver, TreeProgram } from "./program";
import { costOf, depthOf, EPSILON, type Packing, type Problem, packingOf, type Tree } from "./tree";

interface Ladder {
  readonly packings: readonly Packing[];
  /** GB/s for each root. */
  readonly bound: number;
}

/** Up to this many GPUs the search goes on to the optimum. Above, it stops within `TOLERANCE` of the bound. */
const EXACT_GPUS = 16;
const TOLERANCE = 0.005;
/** The linear program's time grows with the cube of its rows. */
const MAX_PROGRAM_ARCS = 2000;
const MAX_PROGRAM_GPUS = 64;
/** Each rung of the ladder is at least this much faster than the one below. */
const RUNG = 1.4;
/** Limits on equal trees: for each root where the linear program can take over, where it cannot, and in all. */
const MAX_TREES = { withProgram: 32, without: 256 };
const MAX_HOPS = 70_000;

/** For a broadcast from one root, or an all-gather from every member. Reversed, they reduce. */
export function packTrees(solver: Solver, network: Network, roots: readonly number[]): Ladder {
  const problem = { network, roots, duplex: false };
  const cuts = new Cuts(network, roots);
  const bound = cuts.rate();
  const packings = climb(problem, cuts, goalFor(network, bound));
  // Unequal shares reach the rate that equal ones may miss, and need hardly more trees than there are arcs.
  const isCrowded = packings.at(-1)!.trees.length > network.head.length;
  if ((bestRate(packings) < goalFor(network, bound) || isCrowded) && suitsProgram(network)) {
    packings.push(optimize(solver, problem, packings, bound).packing);
  }
  return { packings, bound };
}

/**
 * An all-gather's trees, each run up and then down, are a reduce-scatter and an all-gather. So that algorithm is
 * one packing of all-reduce trees among others, and the search starts from it.
 */
export function packDuplexTrees(solver: Solver, network: Network, allGather: Ladder): Ladder {
  const problem = { network, roots: [0], duplex: true };
  const cuts = new Cuts(network, [0]);
  cuts.rate();
  cuts.barriers.push(...evidentBarriers(problem));
  const packings = allGather.packings.map(({ trees }) => packingOf(problem, trees));
  if (bestRate(packings) < goalFor(network, cuts.hope()) && suitsProgram(network)) {
    const { packing, barrier } = optimize(solver, problem, packings, cuts.hope());
    packings.push(packing);
    if (barrier) cuts.barriers.push(barrier);
  }
  const bound = cuts.hope();
  const goal = goalFor(network, suitsProgram(network) ? bestRate(packings) : bound);
  return { packings: [...climb(problem, cuts, goal), ...packings], bound };
}

const bestRate = (packings: readonly Packing[]): number => Math.max(...packings.map(({ rate }) => rate));
const goalFor = ({ gpus }: Network, bound: number): number => bound * (1 - (gpus <= EXACT_GPUS ? EPSILON : TOLERANCE));
const suitsProgram = ({ gpus, head }: Network): boolean => gpus <= MAX_PROGRAM_GPUS && head.length <= MAX_PROGRAM_ARCS;

/** Tries more and more equal trees. It keeps each count that is a real step up, and stops at the goal. */
function climb(problem: Problem, cuts: Cuts, goal: number): Packing[] {
  const { network, roots } = problem;
  const packings = [direct(problem)];
  const shallowest = packings[0]!.depth;
  const affordable = Math.max(1, Math.floor(MAX_HOPS / (roots.length * network.members)));
  const most = Math.min(affordable, suitsProgram(network) ? MAX_TREES.withProgram : MAX_TREES.without);
  // Where no linear program follows, the best that equal trees can do is the top of the ladder.
  const best = Math.max(...Array.from({ length: most }, (_, i) => cuts.hope(i + 1)));
  let [count, misses] = [0, 0];
  while (++count <= most && bestRate(packings) < goal && misses < 3) {
    const wanted = Math.min(goal, bestRate(packings) * RUNG, suitsProgram(network) ? goal : best);
    const rate = cuts.hope(count) >= wanted ? cuts.rate(count) : 0;
    if (rate < wanted || rate <= bestRate(packings) * (1 + EPSILON)) continue;
    const packing = negotiate(problem, { count, rate, maxDepth: Number.POSITIVE_INFINITY })!;
    if (packing.rate > bestRate(packings)) packings.push(flatten(problem, packing, count, shallowest));
    if (packing.rate < wanted) misses++;
  }
  // More trees can be much shallower: on a switch, a chain becomes a scatter and an all-gather.
  const top = packings.at(-1)!;
  if (roots.length === 1 && top.depth > shallowest + 2) {
    const counts = [network.members - 1, 4 * (count - 1), 2 * (count - 1)];
    const more = counts.find(
      (more) => more >= count && more <= 2 * most && cuts.rate(more) >= top.rate * (1 - EPSILON),
    );
    const flatter = more ? flatten(problem, top, more, shallowest) : top;
    if (flatter !== top) packings.push(flatter);
  }
  return packings;
}

/** The shallowest packing of `count` trees a root that is found at the same rate. */
function flatten(problem: Problem, packing: Packing, count: number, shallowest: number): Packing {
  let best = packing;
  // Duplex trees are grown from a member and centred later, which can halve their depth.
  let [failed, worked] = [shallowest - 1, packing.depth * (problem.duplex ? 2 : 1)];
  while (worked - failed > 1 && best.depth > shallowest) {
    const maxDepth = (failed + worked + 1) >> 1;
    const found = negotiate(problem, { count, rate: packing.rate, maxDepth });
    if (!found || found.rate < packing.rate * (1 - EPSILON)) {
      failed = maxDepth;
    } else {
      worked = problem.duplex ? maxDepth : found.depth;
      if (found.depth < best.depth) best = found;
    }
  }
  return best;
}

/** Solves the linear program, then looks for the same rate among ever shallower trees. */
function optimize(
  solver: Solver,
  problem: Problem,
  seeds: readonly Packing[],
  bound: number,
): { packing: Packing; barrier?: TollBound } {
  const { network, roots, duplex } = problem;
  const rounds = network.gpus <= EXACT_GPUS ? 2000 : 300;
  const starts = duplex ? Array.from({ length: network.members }, (_, member) => member) : roots;
  const grown = (price: Price, maxDepth: number): Tree[] =>
    starts.map((root) => grow(network, root, { price, depthPrice: 1e-9, maxDepth }));
  using program = new TreeProgram(solver, problem);
  for (const { trees } of seeds) for (const { tree } of trees) program.add(tree);
  program.improve(goalFor(network, bound), rounds, (price) => [
    ...grown(price, Number.POSITIVE_INFINITY),
    ...cheapestTrees(problem, price).trees,
  ]);
  const { trees, exact } = cheapestTrees(problem, program.price);
  const barrier = program.barrier(trees);

  let packing = packingOf(problem, program.solution);
  const goal = packing.rate * (1 - EPSILON);
  while (network.gpus <= EXACT_GPUS) {
    const depth = Math.max(...program.solution.map(({ tree }) => depthOf(tree))) - 1;
    program.forbidDeeperThan(depth);
    program.improve(goal, 30, (price) => grown(price, depth).filter((tree) => depthOf(tree) <= depth));
    if (program.rate < goal) break;
    const flatter = packingOf(problem, program.solution);
    if (flatter.depth <= packing.depth) packing = flatter;
  }
  return exact && barrier.toll > 0 ? { packing, barrier } : { packing };
}

/** Any prices on the links bound an all-reduce. These find the usual limits: the members' ports, the largest switch, or one kind of link. */
function evidentBarriers(problem: Problem): TollBound[] {
  const { links, head, out, members } = problem.network;
  const hub = out.reduce((best, arcs, node) => (arcs.length > out[best]!.length ? node : best), 0);
  const spokes = links.map((_, i) => Number(head[2 * i] === hub || head[2 * i + 1] === hub));
  const ports = links.map((_, i) => Number(head[2 * i]! < members) + Number(head[2 * i + 1]! < members));
  const kinds = [...new Set(links.map(({ kind }) => kind))]
    .slice(0, 8)
    .map((kind) => links.map((link) => Number(link.kind === kind)));
  return [ports, spokes, ...kinds].flatMap((prices) => {
    const price: Price = (arc) => prices[arc >> 1]!;
    const { trees, exact } = cheapestTrees(problem, price);
    const priced = links
      .map(({ bandwidth }, i) => ({ capacity: bandwidth, price: prices[i]! }))
      .filter(({ price }) => price > 0);
    const barrier = { links: priced, toll: costOf(trees[0]!, price) };
    return exact && Number.isFinite(ratePast(barrier)) ? [barrier] : [];
  });
}
