// Finds a few equal trees by negotiated congestion, as FPGA routers find wires (McMurchie and Ebeling): every tree
// takes its cheapest, shallowest route, and links that too many want get dearer until some trees move.
import { roomFor } from "./cuts";
import { grow } from "./grow";
import { addLoad, depthOf, headroom, type Packing, type Problem, packingOf, resourceOf, type Tree } from "./tree";

interface Target {
  /** Trees for each root. */
  readonly count: number;
  readonly rate: number;
  readonly maxDepth: number;
}

/** Effort is counted in links priced, never in time, so that every rank arrives at the same plan. */
const EFFORT = 2e7;
const MAX_PASSES = 60;
/** Passes without progress before giving up. */
const PATIENCE = 16;
const DEPTH_PRICE = 0.5;
/** How much dearer a link is when full than when empty. */
const BALANCE = 0.05;
/** Members that can send on cheaply join a tree first, and so become its parents. */
const FORESIGHT = 0.05;

/** The best packing found within the depth, which may fall short of the rate. */
export function negotiate(problem: Problem, { count, rate, maxDepth }: Target): Packing | undefined {
  const { network, roots, duplex } = problem;
  const room = network.capacity.map((capacity) => roomFor(capacity, rate / count));
  const widest = network.capacity.reduce((a, b) => Math.max(a, b));
  const scarcity = network.capacity.map((capacity) => widest / capacity);
  const history = new Float64Array(room.length);
  const loads = new Float64Array(room.length);
  const onward = new Float64Array(network.ids.length);
  let pressure = 0.5;
  let effort = 0;
  const price = (arc: number): number => {
    effort++;
    const at = resourceOf(problem, arc);
    const excess = Math.max(0, loads[at]! + 1 - room[at]!);
    return (scarcity[at]! * (1 + (BALANCE * loads[at]!) / (room[at]! + 1)) + history[at]!) * (1 + pressure * excess);
  };
  const take = (arc: number): void => void loads[resourceOf(problem, arc)]!++;
  const offends = (tree: Tree): boolean =>
    depthOf(tree) > maxDepth ||
    tree.hops.some(({ arcs }) =>
      arcs.some((arc) => loads[resourceOf(problem, arc)]! > room[resourceOf(problem, arc)]!),
    );

  // Saving a hop is worth less than reaching the rate.
  const budget = Number.isFinite(maxDepth) ? EFFORT / 25 : EFFORT;
  const total = count * roots.length;
  const trees: Tree[] = [];
  let best = { trees, headroom: 0 };
  let [leastExcess, lastProgress] = [Number.POSITIVE_INFINITY, 0];
  for (let pass = 0; pass < MAX_PASSES && pass - lastProgress <= PATIENCE && effort < budget; pass++) {
    for (let turn = 0; turn < total; turn++) {
      const i = (turn + pass) % total;
      const old = trees[i];
      if (old && !offends(old)) continue;
      if (old) addLoad(problem, loads, old, -1);
      const root = duplex ? i % network.members : roots[i % roots.length]!;
      for (let member = 0; member < network.members; member++) {
        const arcs = network.out[member]!;
        onward[member] = (FORESIGHT * arcs.reduce((sum, arc) => sum + price(arc), 0)) / arcs.length;
      }
      trees[i] = grow(network, root, {
        price: (arc) => price(arc) + onward[network.head[arc]!]!,
        take,
        depthPrice: DEPTH_PRICE,
        maxDepth,
      });
    }
    const isShallow = trees.every((tree) => depthOf(tree) <= maxDepth);
    if (isShallow && headroom(network, loads) > best.headroom)
      best = { trees: [...trees], headroom: headroom(network, loads) };
    let excess = 0;
    for (const [at, load] of loads.entries()) {
      if (load <= room[at]!) continue;
      excess += load - room[at]!;
      history[at]! += 0.5 * scarcity[at]!;
    }
    if (excess === 0) break;
    if (excess < leastExcess) [leastExcess, lastProgress] = [excess, pass];
    pressure *= 1.15;
  }
  return best.headroom > 0
    ? packingOf(
        problem,
        best.trees.map((tree) => ({ tree, weight: 1 })),
      )
    : undefined;
}

/** One tree a root, through as few GPUs as the links allow. It is the plan for small messages. */
export function direct(problem: Problem): Packing {
  const { network, roots } = problem;
  const loads = new Float64Array(network.head.length);
  const narrowest = network.capacity.reduce((a, b) => Math.min(a, b), Number.POSITIVE_INFINITY);
  const price = (arc: number): number => ((loads[arc]! + 1) * narrowest) / network.capacity[arc]!;
  const growth = {
    price,
    take: (arc: number) => void loads[arc]!++,
    depthPrice: 1e9,
    maxDepth: Number.POSITIVE_INFINITY,
  };
  return packingOf(
    problem,
    roots.map((root) => ({ tree: grow(network, root, growth), weight: 1 })),
  );
}
