import { gpuId, isFast, type Link, type Topology } from "../topology/topology";
import { Heap } from "./heap";

/**
 * The part of a topology that a group may use, numbered for the algorithms. Members come first and helpers next,
 * so a GPU's node is its rank; switches, CPUs and NICs follow. Link i is the arcs 2i and 2i + 1.
 */
export class Network {
  readonly members: number;
  /** Members and helpers. */
  readonly gpus: number;
  readonly ids: readonly string[];
  readonly links: readonly Link[];
  /** The node that each arc leads to. */
  readonly head: Int32Array;
  readonly capacity: Float64Array;
  /** The arcs that leave each node. */
  readonly out: readonly (readonly number[])[];
  readonly #towards = new Map<number, { readonly distance: Float64Array; readonly known: Map<number, number[]> }>();

  constructor(
    topology: Topology,
    members: readonly number[],
    helpers: readonly number[],
    usable: (link: Link) => boolean,
  ) {
    this.members = members.length;
    this.gpus = members.length + helpers.length;
    const gpus = [...members, ...helpers].map(gpuId);
    const passive = topology.nodes.filter(({ kind }) => kind !== "gpu").map(({ id }) => id);
    const present = new Set([...gpus, ...passive]);
    this.links = topology.links.filter((link) => usable(link) && present.has(link.a) && present.has(link.b));
    const linked = new Set(this.links.flatMap(({ a, b }) => [a, b]));
    this.ids = [...gpus, ...passive.filter((id) => linked.has(id))];

    const nodeOf = new Map(this.ids.map((id, node) => [id, node]));
    this.head = Int32Array.from(this.links.flatMap(({ a, b }) => [nodeOf.get(b)!, nodeOf.get(a)!]));
    this.capacity = Float64Array.from(this.head, (_, arc) => this.links[arc >> 1]!.bandwidth);
    const out = this.ids.map((): number[] => []);
    for (const arc of this.head.keys()) out[this.tail(arc)]!.push(arc);
    this.out = out;
  }

  tail(arc: number): number {
    return this.head[arc ^ 1]!;
  }

  /** The cheapest paths from a node. They pass through nodes from `firstRelay` on, and only end at the others. */
  pathsFrom(source: number, price: (arc: number) => number, firstRelay: number): Paths {
    const distance = new Float64Array(this.ids.length).fill(Number.POSITIVE_INFINITY);
    const arrival = new Int32Array(this.ids.length);
    const heap = new Heap();
    distance[source] = 0;
    heap.push(0, source);
    while (!heap.isEmpty) {
      const node = heap.pop();
      if (heap.key > distance[node]! || (node < firstRelay && node !== source)) continue;
      for (const arc of this.out[node]!) {
        const next = this.head[arc]!;
        const further = distance[node]! + price(arc);
        if (further >= distance[next]!) continue;
        distance[next] = further;
        arrival[next] = arc;
        heap.push(further, next);
      }
    }
    const arcsTo = (target: number): number[] => {
      const arcs: number[] = [];
      for (let node = target; node !== source; node = this.tail(arrival[node]!)) arcs.push(arrival[node]!);
      return arcs.reverse();
    };
    return { distance, arcsTo };
  }

  /**
   * The arcs from a node towards a GPU as a driver would choose: a link to it, then NVLink or xGMI through switches,
   * then the fewest links. There are several where routes tie, and none where there is no route.
   */
  arcsTowards(node: number, gpu: number): readonly number[] {
    const price = (arc: number): number => (isFast(this.links[arc >> 1]!) ? 0.25 : 1);
    const { distance, known } = this.#towards.getOrInsertComputed(gpu, () => ({
      distance: this.pathsFrom(gpu, price, this.gpus).distance,
      known: new Map(),
    }));
    return known.getOrInsertComputed(node, () => {
      const isNearer = (arc: number): boolean =>
        this.head[arc]! >= this.gpus && distance[this.head[arc]!]! + price(arc) === distance[node];
      const direct = this.out[node]!.filter((arc) => this.head[arc] === gpu);
      return direct.length > 0 || !Number.isFinite(distance[node]) ? direct : this.out[node]!.filter(isNearer);
    });
  }

  /** GPUs take tied routes in turn, so that two behind one switch leave by different NICs, and arrive by different ones. */
  directRoute(from: number, to: number): number[] | undefined {
    const route: number[] = [];
    for (let node = from, chooser = from; node !== to; node = this.head[route.at(-1)!]!) {
      const arcs = this.arcsTowards(node, to);
      if (arcs.length === 0) return undefined;
      route.push(arcs[chooser % arcs.length]!);
      if (arcs.length > 1 || this.links[route.at(-1)! >> 1]!.kind === "net") chooser = to;
    }
    return route;
  }

  /** Whether the direct routes between all members are equally fast. */
  get isEven(): boolean {
    const speeds = new Set<number>();
    for (let from = 0; from < this.members && speeds.size < 2; from++) {
      for (let to = 0; to < from; to++)
        speeds.add(Math.min(...(this.directRoute(from, to)?.map((arc) => this.capacity[arc]!) ?? [0])));
    }
    return speeds.size < 2 && !speeds.has(0);
  }

  /** The members that the first one cannot reach. */
  unreachable(): number[] {
    const { distance } = this.pathsFrom(0, () => 1, 0);
    return [...distance.subarray(0, this.members).keys()].filter((node) => !Number.isFinite(distance[node]));
  }
}

export interface Paths {
  readonly distance: Float64Array;
  /** The target must be at a finite distance. */
  arcsTo(target: number): number[];
}
