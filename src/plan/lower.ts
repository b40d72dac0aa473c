// Turns trees into a schedule. Each tree gets its own range of a block, and data climbs it, descends it, or both.
import { show, usageError } from "../core/error";
import { gpuId } from "../topology/topology";
import {
  blocksOf,
  type Collective,
  isSlot,
  type Place,
  SCHEDULE_VERSION,
  type Schedule,
  type Slot,
  type Step,
} from "./schedule/format";

/** One tree of a plan. Its nodes go by their ids in the topology, such as "gpu0". */
export interface PlanTree {
  /** Its part of all the data. */
  readonly share: number;
  readonly root: string;
  /** Links, pointing away from the root. A path through switches is listed in order, and in full each time. */
  readonly edges: readonly (readonly [from: string, to: string])[];
}

/** GPU numbers of the topology. */
export interface Group {
  readonly members: readonly number[];
  readonly helpers?: readonly number[];
  readonly root?: number | undefined;
}

/** One chunk arrives while the one before is reduced. A slot that is sent on holds each chunk a round longer. */
const RING_DEPTH = 2;
/** Shares that are not simple fractions are rounded to this many units. */
const FINEST_UNITS = 2 ** 20;

export const isRooted = (collective: Collective): boolean => collective === "broadcast" || collective === "reduce";
export const isPerMember = (collective: Collective): boolean =>
  collective === "all_gather" || collective === "reduce_scatter";

interface Branch {
  readonly parent: number;
  readonly child: number;
  /** The child's distance from the root. */
  readonly depth: number;
  readonly via: readonly string[];
}

/** Where a rank has the data, and the steps that put it there. */
interface Held {
  readonly place: Place;
  readonly after: readonly number[];
}

/**
 * The schedule that runs a collective over trees, whether planned or picked by hand. Ranks are the members and then
 * the helpers, in the order given. An all-gather or a reduce-scatter needs trees from every member.
 */
export function scheduleTrees(
  collective: Collective,
  { members, helpers = [], root }: Group,
  trees: readonly PlanTree[],
): Schedule {
  const gpus = [...members, ...helpers];
  const ranks = new Map(gpus.map((gpu, rank) => [gpuId(gpu), rank]));
  const rootRank = root === undefined ? 0 : members.indexOf(root);
  const owners = isPerMember(collective) ? [...members.keys()] : [rootRank];
  const byOwner = Map.groupBy(trees, (tree) => (collective === "all_reduce" ? rootRank : ranks.get(tree.root)));
  if (byOwner.size !== owners.length || !owners.every((rank) => byOwner.has(rank))) {
    throw usageError(
      `${collective} needs trees from ${isPerMember(collective) ? "every member" : "its root"}, and from nowhere else.`,
    );
  }
  if (!trees.every(({ share }) => share > 0 && Number.isFinite(share)))
    throw usageError("Every tree's share must be above 0.");
  const blocks = owners.map((rank) => byOwner.get(rank)!);
  const ends = blocks.map(runningShares);
  const units = unitsFor(ends.flat());

  const builder = new Builder(members.length);
  for (const [b, block] of blocks.entries()) {
    for (const [t, tree] of block.entries()) {
      const offset = Math.round((ends[b]![t - 1] ?? 0) * units);
      const length = Math.round(ends[b]![t]! * units) - offset;
      const branches = branchesOf(tree, ranks, members.length);
      const input = offset + (collective === "reduce_scatter" ? b * units : 0);
      const output = offset + (collective === "all_gather" ? b * units : 0);
      if (length > 0) builder.add(collective, ranks.get(tree.root)!, branches, { input, output, length });
    }
  }
  return {
    version: SCHEDULE_VERSION,
    goal: isRooted(collective) ? { collective, root: rootRank } : { collective },
    members: members.length,
    gpus,
    units,
    buffers: Object.entries(blocksOf(collective, members.length)).map(([name, count]) => ({
      name,
      length: count * units,
    })),
    inPlace: true,
    phases: [{ slots: builder.slots, steps: builder.steps }],
  };
}

function runningShares(trees: readonly PlanTree[]): number[] {
  const sums: number[] = [];
  for (const { share } of trees) sums.push((sums.at(-1) ?? 0) + share);
  return sums.map((sum) => sum / sums.at(-1)!);
}

function unitsFor(fractions: readonly number[]): number {
  for (let units = 1; units <= 1024; units++) {
    if (fractions.every((fraction) => Math.abs(fraction * units - Math.round(fraction * units)) < 1e-7)) return units;
  }
  return FINEST_UNITS;
}

/** A tree's hops from GPU to GPU. */
export function hopsOf({ edges }: PlanTree): { from: string; to: string; via: string[] }[] {
  const hops: { from: string; to: string; via: string[] }[] = [];
  let path: string[] = [];
  for (const [from, to] of edges) {
    path.push(from);
    if (!/^gpu\d+$/.test(to)) continue;
    hops.push({ from: path[0]!, to, via: path.slice(1) });
    path = [];
  }
  return hops;
}

function branchesOf(tree: PlanTree, ranks: ReadonlyMap<string, number>, members: number): Branch[] {
  const rankOf = (id: string): number => {
    if (ranks.has(id)) return ranks.get(id)!;
    throw usageError(`A tree passes through ${show(id)}, which is neither a member nor a helper.`);
  };
  const depths = new Map([[rankOf(tree.root), 0]]);
  const branches = hopsOf(tree).map(({ from, to, via }): Branch => {
    const [parent, child] = [rankOf(from), rankOf(to)];
    if (!depths.has(parent) || depths.has(child)) {
      throw usageError(
        `The edge from ${from} to ${to} does not extend its tree. List edges from the root outwards, and reach each GPU once.`,
      );
    }
    depths.set(child, depths.get(parent)! + 1);
    return { parent, child, depth: depths.get(child)!, via };
  });
  const parents = new Set(branches.map(({ parent }) => parent));
  for (const [id, rank] of ranks) {
    if (rank < members && !depths.has(rank))
      throw usageError(`A tree from ${tree.root} does not reach the member ${id}.`);
    if (rank >= members && depths.has(rank) && !parents.has(rank))
      throw usageError(`A tree ends at the helper ${id}. Remove that edge.`);
  }
  return branches;
}

/** A tree's range, in units of the input and of the output. */
interface Range {
  readonly input: number;
  readonly output: number;
  readonly length: number;
}

class Builder {
  readonly slots: Slot[] = [];
  readonly steps: Step[] = [];
  readonly #members: number;

  constructor(members: number) {
    this.#members = members;
  }

  add(collective: Collective, root: number, branches: readonly Branch[], range: Range): void {
    const { length } = range;
    const climbs = collective !== "broadcast" && collective !== "all_gather" && branches.length > 0;
    const height = climbs ? branches.reduce((most, { depth }) => Math.max(most, depth), 0) : 0;
    const sent = new Map<number, number>();
    const top = climbs ? this.#climb(root, branches, height, range, sent) : { place: inputOf(root, range), after: [] };
    if (!climbs)
      this.steps.push({ kind: "copy", from: top.place, to: outputOf(root, range), length, stage: 0, after: [] });
    if (collective === "reduce" || collective === "reduce_scatter") return;

    const held = new Map<number, Held>([[root, top]]);
    for (const { parent, child, depth, via } of branches) {
      const isMember = child < this.#members;
      const to = isMember ? outputOf(child, range) : this.#slot(child, range);
      const { place, after } = held.get(parent)!;
      // In place, the result lands on the input, which must have left by then.
      const waits = isMember && climbs ? [...after, sent.get(child)!] : after;
      held.set(child, { place: to, after: [this.#send({ place, after: waits }, to, length, height + depth - 1, via)] });
    }
  }

  /** Every rank sends as late as it can, so that its parent holds no chunk for long. */
  #climb(root: number, branches: readonly Branch[], height: number, range: Range, sent: Map<number, number>): Held {
    const inbox = new Map<number, (Held & { count: number })[]>();
    const gather = (rank: number, depth: number): Held & { count: number } => {
      const arrived = inbox.get(rank) ?? [];
      const parts = rank < this.#members ? [{ place: inputOf(rank, range), after: [], count: 1 }, ...arrived] : arrived;
      if (parts.length === 1) return parts[0]!;
      const count = parts.reduce((sum, part) => sum + part.count, 0);
      const to = rank === root && rank < this.#members ? outputOf(rank, range) : arrived[0]!.place;
      this.steps.push({
        kind: "reduce",
        from: parts.map(({ place }) => place),
        to,
        length: range.length,
        stage: height - depth - 1,
        after: parts.flatMap(({ after }) => after),
        ...(count === this.#members && { completes: count }),
      });
      return { place: to, after: [this.steps.length - 1], count };
    };
    for (const { parent, child, depth, via } of branches.toReversed()) {
      const partial = gather(child, depth);
      const place = this.#slot(parent, range);
      sent.set(child, this.#send(partial, place, range.length, height - depth, via.toReversed()));
      inbox.getOrInsert(parent, []).unshift({ place, after: [sent.get(child)!], count: partial.count });
    }
    return gather(root, 0);
  }

  #slot(rank: number, { input, length }: Range): Place {
    return { slot: this.slots.push({ rank, offset: input, length, depth: RING_DEPTH }) - 1 };
  }

  #send({ place, after }: Held, to: Place, length: number, stage: number, via: readonly string[]): number {
    if (isSlot(place)) this.slots[place.slot] = { ...this.slots[place.slot]!, depth: RING_DEPTH + 1 };
    return this.steps.push({ kind: "copy", from: place, to, length, stage, after, ...(via.length > 0 && { via }) }) - 1;
  }
}

const inputOf = (rank: number, { input }: Range): Place => ({ rank, buffer: "input", offset: input });
const outputOf = (rank: number, { output }: Range): Place => ({ rank, buffer: "output", offset: output });
