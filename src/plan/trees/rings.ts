// The yardstick: how much can go round rings through all the members, as NCCL's ring algorithm sends it.
import type { Network } from "../network";
import { Cuts } from "./cuts";
import { type Price, type Solver, TreeProgram } from "./program";
import { EPSILON, hopsAlong, type Tree } from "./tree";

/** The search for the cheapest ring doubles with each member. */
const MAX_SEARCHED = 12;

/** The GB/s that all rings carry together. If not `exact`, they can carry no more, and may carry less. */
export function packRings(solver: Solver, network: Network): { rate: number; exact: boolean } {
  if (network.unreachable().length > 0) return { rate: 0, exact: true };
  // Every ring crosses every cut.
  const bound = new Cuts(network, [0]).rate();
  if (network.members > MAX_SEARCHED) return { rate: bound, exact: false };
  const first = cheapestRing(network, (arc) => 1 / network.capacity[arc]!);
  if (!first) return { rate: 0, exact: true };
  using program = new TreeProgram(solver, { network, roots: [0], duplex: false });
  program.add(first);
  program.improve(bound * (1 - EPSILON), Number.POSITIVE_INFINITY, (price) => [cheapestRing(network, price)!]);
  return { rate: program.rate, exact: true };
}

/** Held and Karp's search. To the linear program a ring is just a tree with one more hop. */
function cheapestRing(network: Network, price: Price): Tree | undefined {
  const { members } = network;
  const paths = Array.from({ length: members }, (_, member) => network.pathsFrom(member, price, members));
  // A state is the set visited and the member reached. Member 0 joins the set last, which closes the ring.
  const all = 2 ** members - 1;
  const costs = new Float64Array((all + 1) * members).fill(Number.POSITIVE_INFINITY);
  const before = new Uint8Array(costs.length);
  costs[0] = 0;
  for (let visited = 0; visited < all; visited += 2) {
    for (let last = 0; last < members; last++) {
      const cost = costs[visited * members + last]!;
      if (cost === Number.POSITIVE_INFINITY) continue;
      const { distance } = paths[last]!;
      for (let next = visited === all - 1 ? 0 : 1; next < members; next++) {
        const state = (visited | (1 << next)) * members + next;
        if (visited & (1 << next) || cost + distance[next]! >= costs[state]!) continue;
        costs[state] = cost + distance[next]!;
        before[state] = last;
      }
    }
  }
  if (costs[all * members] === Number.POSITIVE_INFINITY) return undefined;
  const arcs: number[] = [];
  for (let [visited, at] = [all, 0]; visited > 0; ) {
    const from = before[visited * members + at]!;
    arcs.unshift(...paths[from]!.arcsTo(at));
    [visited, at] = [visited ^ (1 << at), from];
  }
  return { root: 0, hops: hopsAlong(network, arcs) };
}
