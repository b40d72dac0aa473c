// Upper bounds. Each is a set of links that every tree must pay to cross.
import type { Network } from "../network";
import { EPSILON } from "./tree";

/** Less flow than this is rounding. */
const TINY = 1e-13;

/** One tree for each root pays at least `toll` in all, at these prices. */
export interface TollBound {
  readonly links: readonly { readonly capacity: number; readonly price: number }[];
  readonly toll: number;
}

/** How many trees of one weight fit in a link. */
export const roomFor = (capacity: number, weight: number): number => Math.floor(capacity / weight + EPSILON);

/** The best rate for each root that gets past a barrier, with `count` equal trees a root, or with any trees. */
export function ratePast({ links, toll }: TollBound, count?: number): number {
  const fluid = links.reduce((sum, { capacity, price }) => sum + capacity * price, 0) / toll;
  if (count === undefined) return fluid;
  let weight = fluid / count;
  while (
    links.reduce((sum, { capacity, price }) => sum + price * roomFor(capacity, weight), 0) <
    count * toll * (1 - 1e-6)
  ) {
    // The next weight at which some link takes one more tree.
    weight = links.reduce((next, { capacity }) => Math.max(next, capacity / (roomFor(capacity, weight) + 1)), 0);
  }
  return weight * count;
}

/**
 * The cut bound: whatever the roots inside a set send must leave it, if a member is outside. On full-duplex links
 * trees attain it, even through switches and helpers (Edmonds; Bang-Jensen, Frank and Jackson).
 */
export class Cuts {
  /** Those that have limited some rate so far. */
  readonly barriers: TollBound[];
  readonly #network: Network;
  readonly #roots: readonly number[];
  readonly #residual: Float64Array;
  readonly #level: Int32Array;

  constructor(network: Network, roots: readonly number[]) {
    this.#network = network;
    this.#roots = roots;
    this.#residual = new Float64Array(network.head.length);
    this.#level = new Int32Array(network.ids.length);
    this.barriers = [this.#barrierAround((node) => node === roots[0])];
  }

  /** At least `rate(count)`, and far quicker. */
  hope(count?: number): number {
    return Math.min(...this.barriers.map((barrier) => ratePast(barrier, count)));
  }

  /** A lower rate keeps earlier members supplied, so one pass that lowers it at each short cut finds the best. */
  rate(count?: number): number {
    let rate = this.hope(count);
    for (let member = 0; member < this.#network.members; member++) {
      while (!this.#supplies(member, rate, count)) {
        const barrier = this.#barrierAround((node) => this.#level[node]! < 0);
        const lower = ratePast(barrier, count);
        if (lower >= rate) break;
        this.barriers.push(barrier);
        rate = lower;
      }
    }
    return rate;
  }

  #barrierAround(inside: (node: number) => boolean): TollBound {
    const network = this.#network;
    const leaving = [...network.head.keys()].filter((arc) => inside(network.tail(arc)) && !inside(network.head[arc]!));
    return {
      links: leaving.map((arc) => ({ capacity: network.capacity[arc]!, price: 1 })),
      toll: this.#roots.filter(inside).length,
    };
  }

  /**
   * Whether every root can send to `sink` at once (Dinic's algorithm, searching back from the sink). If not, the
   * nodes left without a level are the side of the cut that holds the blocked roots.
   */
  #supplies(sink: number, rate: number, count: number | undefined): boolean {
    const { head, out, capacity } = this.#network;
    const [residual, level] = [this.#residual, this.#level];
    for (let arc = 0; arc < head.length; arc++) {
      residual[arc] = count ? roomFor(capacity[arc]!, rate / count) / count : capacity[arc]! / rate;
    }
    const supply = new Float64Array(level.length);
    for (const root of this.#roots) supply[root] = root === sink ? 0 : 1;
    const tried = new Int32Array(level.length);
    const pull = (node: number, wanted: number): number => {
      let got = Math.min(wanted, supply[node]!);
      supply[node]! -= got;
      for (const arcs = out[node]!; tried[node]! < arcs.length && wanted - got > TINY; tried[node]!++) {
        const arc = arcs[tried[node]!]!;
        if (level[head[arc]!] !== level[node]! + 1 || residual[arc ^ 1]! <= TINY) continue;
        const flow = pull(head[arc]!, Math.min(wanted - got, residual[arc ^ 1]!));
        residual[arc ^ 1]! -= flow;
        residual[arc]! += flow;
        got += flow;
        if (wanted - got <= TINY) break;
      }
      return got;
    };
    while (supply.some((left) => left > EPSILON)) {
      level.fill(-1);
      level[sink] = 0;
      const queue = [sink];
      for (const node of queue) {
        for (const arc of out[node]!) {
          if (level[head[arc]!]! >= 0 || residual[arc ^ 1]! <= TINY) continue;
          level[head[arc]!] = level[node]! + 1;
          queue.push(head[arc]!);
        }
      }
      tried.fill(0);
      if (pull(sink, this.#roots.length) <= TINY) return false;
    }
    return true;
  }
}
