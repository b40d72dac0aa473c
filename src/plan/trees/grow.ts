import { Heap } from "../heap";
import type { Network } from "../network";
import { type Hop, hopsAlong, type Tree } from "./tree";

interface Growth {
  readonly price: (arc: number) => number;
  /** Called for each arc as it joins the tree. It may raise that arc's price. */
  readonly take?: (arc: number) => void;
  /** Added for each GPU between the root and a member, which trades cheap links for a shallow tree. */
  readonly depthPrice: number;
  /** Going deeper is the last resort. */
  readonly maxDepth: number;
}

const LAST_RESORT = 1e12;
/** A path whose price has risen by less since it was found is still taken. */
const STALE = 1.05;

/** Grows a cheap tree by adding the nearest member each time. One search serves until a price rises under it. */
export function grow(network: Network, root: number, { price, take, depthPrice, maxDepth }: Growth): Tree {
  const { head, out, members, gpus } = network;
  const distance = new Float64Array(out.length);
  const arrival = new Int32Array(out.length);
  const paid = new Float64Array(out.length);
  const depth = new Int32Array(out.length);
  const inTree = new Uint8Array(out.length);
  const hops: Hop[] = [];
  const heap = new Heap();

  const offer = (node: number): void => {
    inTree[node] = 1;
    distance[node] = depthPrice * depth[node]!;
    heap.push(distance[node], node);
  };
  const restart = (): void => {
    heap.clear();
    distance.fill(Number.POSITIVE_INFINITY);
    offer(root);
    for (const { to } of hops) offer(to);
  };
  const expand = (node: number): void => {
    const relaying = node < gpus && !inTree[node] ? depthPrice : 0;
    const base = distance[node]! + relaying + (node < gpus && depth[node]! >= maxDepth ? LAST_RESORT : 0);
    for (const arc of out[node]!) {
      const next = head[arc]!;
      if (inTree[next] || base >= distance[next]!) continue;
      const cost = price(arc);
      if (base + cost >= distance[next]!) continue;
      distance[next] = base + cost;
      arrival[next] = arc;
      paid[next] = cost;
      depth[next] = depth[node]! + (next < gpus ? 1 : 0);
      heap.push(base + cost, next);
    }
  };

  restart();
  for (let missing = members - (root < members ? 1 : 0); missing > 0; ) {
    const node = heap.pop();
    if (heap.key > distance[node]!) continue;
    if (node >= members || inTree[node]) {
      expand(node);
      continue;
    }
    const arcs: number[] = [];
    let [then, now] = [0, 0];
    for (let at = node; !inTree[at]; at = network.tail(arrival[at]!)) {
      arcs.unshift(arrival[at]!);
      then += paid[at]!;
      now += price(arrival[at]!);
    }
    if (now > then * STALE) {
      restart();
      continue;
    }
    if (take) for (const arc of arcs) take(arc);
    for (const hop of hopsAlong(network, arcs)) {
      hops.push(hop);
      depth[hop.to] = depth[hop.from]! + 1;
      offer(hop.to);
    }
    missing--;
  }
  return { root, hops };
}
