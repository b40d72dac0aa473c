// Factors one multicast over a hierarchy. A reduction takes the same tree backwards.

import { usageError } from "../../core/error";
import { carrying, infoOf } from "../../core/transports";

/** How a program is laid over the ranks. */
export interface Shape {
  /** The factors of the number of ranks, outermost first. The groups of each level are consecutive ranks. */
  readonly hierarchy: readonly number[];
  /** For each level, what carries the messages between its subgroups. */
  readonly transports: readonly string[];
  /** Data that leaves a run of this many ranks is cut into as many slices, and each of those ranks sends one. */
  readonly stripes: number;
  /** Data passes in turn through this many equal blocks of ranks, and then spreads within each. */
  readonly ring: number;
}

export function checkShapeFits({ hierarchy, transports, stripes = 1, ring = 1 }: Partial<Shape>, size: number): void {
  const product = hierarchy?.reduce((a, b) => a * b, 1) ?? size;
  if (product !== size)
    throw usageError(
      `The hierarchy ${hierarchy!.join("×")} is for ${product} ranks, but there are ${size}. Its factors must multiply to that.`,
    );
  if (hierarchy && transports && transports.length !== hierarchy.length)
    throw usageError(
      `The hierarchy ${hierarchy.join("×")} has ${hierarchy.length} levels, but transports lists ${transports.length}. Give one for each level.`,
    );
  for (const [name, count] of Object.entries({ stripes, ring }))
    if (size % count !== 0) throw usageError(`${name} is ${count}, which does not divide the ${size} ranks.`);
}

/** A level joins all the ranks of each of its groups, whether or not a program sends between them. */
export function checkReach(
  { hierarchy, transports }: Pick<Shape, "hierarchy" | "transports">,
  machines: readonly number[],
): void {
  for (const [level, transport] of transports.entries()) {
    const group = hierarchy.slice(level).reduce((a, b) => a * b);
    const away = machines.findIndex((machine, rank) => machine !== machines[rank - (rank % group)]);
    if (away < 0 || hierarchy[level] === 1 || infoOf(transport)?.reach !== "machine") continue;
    const others = carrying(infoOf(transport)!.memory[0]!).filter(
      (name) => infoOf(name)!.reach === "job" && !infoOf(name)!.stagesThrough,
    );
    throw usageError(
      `The ${transport} transport works only within one machine, but level ${level} of the hierarchy ${hierarchy.join("×")} ` +
        `joins ranks ${away - (away % group)} and ${away}, which are on different machines. Use ${others.join(" or ")} for that level.`,
    );
  }
}

export type Edge = readonly [parent: number, child: number];

export class Factoring {
  readonly shape: Shape;
  /** For each level, the ranks in one of its subgroups. The last is 1. */
  readonly #sizes: readonly number[];
  readonly #size: number;

  constructor(shape: Shape) {
    this.shape = shape;
    this.#sizes = shape.hierarchy.map((_, level) => shape.hierarchy.slice(level + 1).reduce((a, b) => a * b, 1));
    this.#size = shape.hierarchy[0]! * this.#sizes[0]!;
  }

  /** The outermost level at which two ranks are in different subgroups. */
  levelBetween(a: number, b: number): number {
    let level = 0;
    while (Math.floor(a / this.#sizes[level]!) === Math.floor(b / this.#sizes[level]!)) level++;
    return level;
  }

  /** Into how many slices the data between a root and these ranks is cut. */
  stripesFor(root: number, ranks: readonly number[]): number {
    const { stripes } = this.shape;
    return stripes > 1 && ranks.some((rank) => Math.floor(rank / stripes) !== Math.floor(root / stripes)) ? stripes : 1;
  }

  /** The edges that take one slice from a root to these ranks, each after the edge that feeds it. */
  tree(root: number, ranks: readonly number[], slice: number): Edge[] {
    const { ring } = this.shape;
    const stripes = this.stripesFor(root, ranks);
    const edges: Edge[] = [];
    const reached = new Uint8Array(this.#size);
    reached[root] = 1;
    const link = (parent: number, child: number): number => {
      if (!reached[child]) edges.push([parent, child]);
      reached[child] = 1;
      return child;
    };
    // Within another group, the rank in the sender's own position takes over, so that slices keep to their own NICs.
    const enter = (sender: number, group: readonly number[], size: number): number => {
      const counterpart = group[0]! - (group[0]! % size) + (sender % size);
      return link(sender, counterpart !== sender && group.length === 1 && stripes === 1 ? group[0]! : counterpart);
    };
    const spread = (sender: number, targets: readonly number[], level: number): void => {
      const size = this.#sizes[level]!;
      if (size === 1) for (const target of targets) link(sender, target);
      else
        for (const group of groupsOf(targets, size, sender, this.#size))
          spread(enter(sender, group, size), group, level + 1);
    };

    let sender = stripes === 1 ? root : link(root, root - (root % stripes) + slice);
    const block = this.#size / ring;
    for (const group of groupsOf(
      ranks.filter((rank) => !reached[rank]),
      block,
      sender,
      this.#size,
    )) {
      sender = enter(sender, group, block);
      spread(sender, group, 0);
    }
    return pruned(edges, ranks, this.#size);
  }
}

/** Ranks by the run of `size` that they are in, from the sender's own run on round. */
function groupsOf(ranks: readonly number[], size: number, sender: number, all: number): number[][] {
  const first = sender - (sender % size);
  const groups = Map.groupBy(ranks, (rank) => Math.floor(((rank - first + all) % all) / size));
  return [...groups].sort(([a], [b]) => a - b).map(([, group]) => group);
}

/** Stripes or ring blocks that straddle the hierarchy's groups can leave a relay with nobody to serve. */
function pruned(edges: readonly Edge[], ranks: readonly number[], size: number): Edge[] {
  const isNeeded = new Uint8Array(size);
  for (const rank of ranks) isNeeded[rank] = 1;
  for (let i = edges.length - 1; i >= 0; i--) isNeeded[edges[i]![0]]! |= isNeeded[edges[i]![1]]!;
  return edges.filter(([, child]) => isNeeded[child]);
}
