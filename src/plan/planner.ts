import { usageError } from "../core/error";
import { GiB } from "../core/size";
import { loadTopology } from "../topology/load";
import { isFast, type Link, showGpus, type Topology } from "../topology/topology";
import { isPerMember, type PlanTree, scheduleTrees } from "./lower";
import { Network } from "./network";
import type { PlanRequest } from "./request";
import type { Collective, Schedule } from "./schedule/format";
import { type Pacer, pacerFor } from "./time/pace";
import { type CostModel, Traffic } from "./time/traffic";
import { packDuplexTrees, packTrees } from "./trees/pack";
import { loadSolver, type Solver } from "./trees/program";
import { packRings } from "./trees/rings";
import type { Packing } from "./trees/tree";

/** GPUs go by their numbers in the topology. */
export interface PlanOptions {
  /** In rank order. The default is every GPU that is not named as a helper. */
  readonly members?: readonly number[];
  /** GPUs that may relay and reduce, but hold no data of their own. The default is none. */
  readonly helpers?: readonly number[] | "rest" | "none";
  /** For a broadcast or a reduce. The default is the first member. */
  readonly root?: number;
  /** All the data: an all-gather's output, or a reduce-scatter's input. The default is 1 GiB. */
  readonly bytes?: number;
  /** "fast", the default, uses NVLink or xGMI alone when they connect the members. */
  readonly links?: "fast" | "all";
}

/** A collective's trees and their schedule. Rates are GB/s of all the data, with unlimited pipelining. */
export interface Plan extends PlanRequest {
  /** The links that it may use, which are all of them if the fast ones do not connect the members. */
  readonly links: "fast" | "all";
  readonly rate: number;
  /** No broadcast, reduce, all-gather or reduce-scatter is faster, and no all-reduce over trees. */
  readonly bound: number;
  readonly trees: readonly PlanTree[];
  /** The most hops from a root to a member. */
  readonly depth: number;
  /** The bytes in one block of the schedule, and how many chunks to cut each range into. */
  readonly blockBytes: number;
  readonly chunks: number;
  /** Microseconds in strict rounds. It is quicker to work out than a simulation, and errs on the slow side. */
  readonly estimate: number;
  readonly schedule: Schedule;
}

/** The yardstick for a plan: what rings over the members alone reach, in GB/s. It is 0 if no ring joins them. */
export interface RingRate {
  readonly rate: number;
  /** If false, rings can reach this rate at most. */
  readonly exact: boolean;
  readonly links: "fast" | "all";
}

/**
 * Rates are proved, but the cost of a message is a guess. So fewer trees at a lower rate must be predicted to win by
 * a margin, and a large message gives up next to no rate. An all-reduce among many may: its best rate can take
 * hundreds of trees, whose messages cost several times what they gain.
 */
function marginFor({ collective, members, bytes, rate }: Plan, top: number): number {
  if (rate === top) return 1;
  if (bytes < GiB) return 1.05;
  return rate >= 0.995 * top || (collective === "all_reduce" && members.length > 2) ? 2 : Number.POSITIVE_INFINITY;
}

const checks = (): typeof import("./request") => require("./request");

const MAX_PLANNED_LINKS = 8192;
const MAX_CACHED = 16;

interface Candidate extends Pick<Plan, "rate" | "trees" | "depth" | "schedule"> {
  readonly pacer: Pacer;
}

interface Search extends Pick<Plan, "bound" | "links"> {
  readonly candidates: readonly Candidate[];
}

/**
 * Plans collectives on one topology. It is deterministic, so ranks that ask the same get the same schedule, and it
 * remembers its latest searches, so asking again at another size is quick.
 *
 * @example
 * const planner = await Planner.open("dgx1-v100");
 * const { rate, schedule, chunks } = planner.plan("broadcast", { members: [0, 1], helpers: [2, 3] });
 */
export class Planner {
  /** As loaded and checked. `simulate` and `drawPlan` take it. */
  readonly topology: Topology;
  readonly #model: Partial<CostModel>;
  readonly #solver: Solver;
  readonly #searches = new Map<string, Search>();

  /** Loads the topology and the solver. Everything after that is synchronous. */
  static async open(source: string | Topology, model: Partial<CostModel> = {}): Promise<Planner> {
    const [topology, solver] = await Promise.all([loadTopology(source), loadSolver()]);
    return new Planner(topology, checks().parseModel(model), solver);
  }

  private constructor(topology: Topology, model: Partial<CostModel>, solver: Solver) {
    this.topology = topology;
    this.#model = model;
    this.#solver = solver;
  }

  /** The plan for messages of this size. */
  plan(collective: Collective, options: PlanOptions = {}): Plan {
    const plans = this.candidates(collective, options);
    const top = Math.max(...plans.map(({ rate }) => rate));
    const cost = (plan: Plan): number => plan.estimate * marginFor(plan, top);
    return plans.reduce((best, next) => (cost(next) < cost(best) ? next : best));
  }

  /** Every plan that `plan` chooses from, with the fewest trees first, for a caller that would rather measure. */
  candidates(collective: Collective, options: PlanOptions = {}): Plan[] {
    const request = checks().parseRequest(this.topology, collective, options);
    const key = JSON.stringify({ ...request, bytes: 0 });
    const { candidates, ...search } = this.#searches.getOrInsertComputed(key, () => this.#search(request));
    if (this.#searches.size > MAX_CACHED) this.#searches.delete(this.#searches.keys().next().value!);
    const blockBytes = Math.ceil(request.bytes / (isPerMember(collective) ? request.members.length : 1));
    return candidates.map(({ pacer, ...candidate }) => {
      const { chunks, time } = pacer(blockBytes);
      return { ...request, ...search, ...candidate, blockBytes, chunks, estimate: time };
    });
  }

  /** The best that rings over the members alone can do. They fall back on all links if the fast ones close no ring. */
  rings(collective: Collective, options: PlanOptions = {}): RingRate {
    const { members, links } = checks().parseRequest(this.topology, collective, options);
    const { rate, exact } = packRings(this.#solver, this.#network(members, [], links));
    if (rate === 0 && links === "fast") return this.rings(collective, { ...options, links: "all" });
    // Each link of a ring carries all but one member's part, and twice for an all-reduce.
    const part = (members.length - 1) / members.length;
    return {
      rate: tidy(rate / (collective === "all_reduce" ? 2 * part : isPerMember(collective) ? part : 1)),
      exact,
      links,
    };
  }

  #search(request: PlanRequest): Search {
    const { collective, members, helpers, root } = request;
    const network = this.#network(members, helpers, request.links);
    const lost = network.unreachable().map((rank) => members[rank]!);
    if (lost.length > 0 && request.links === "fast") return this.#search({ ...request, links: "all" });
    if (lost.length > 0) {
      throw usageError(
        `${showGpus(lost)} cannot be reached from GPU ${members[0]}: no path joins them through members, helpers and ` +
          "switches. Add helpers that connect them, or add the missing links to the topology.",
      );
    }
    const roots = root === undefined ? [...members.keys()] : [members.indexOf(root)];
    const oneWay = packTrees(this.#solver, network, roots);
    const { packings, bound } = collective === "all_reduce" ? packDuplexTrees(this.#solver, network, oneWay) : oneWay;
    const senders = isPerMember(collective) ? members.length : 1;
    const candidates = worthKeeping(packings).map((packing): Candidate => {
      const trees = planTrees(network, packing, senders);
      const schedule = scheduleTrees(collective, request, trees);
      const pacer = pacerFor(new Traffic(schedule, this.topology, this.#model));
      return { rate: tidy(packing.rate * senders), trees, depth: packing.depth, schedule, pacer };
    });
    return { candidates, bound: tidy(bound * senders), links: request.links };
  }

  #network(members: readonly number[], helpers: readonly number[], links: "fast" | "all"): Network {
    const network = new Network(this.topology, members, helpers, (link: Link) => links === "all" || isFast(link));
    if (network.links.length <= MAX_PLANNED_LINKS) return network;
    throw usageError(
      `Trees are planned over ${MAX_PLANNED_LINKS} links at most, but this has ${network.links.length}. ` +
        "Describe a switch as one node, and leave out machines that the job does not use.",
    );
  }
}

/** Drops the solver's rounding, so that equal rates compare equal. */
const tidy = (rate: number): number => Number(rate.toPrecision(9));

/** Leaves out any packing that another matches in rate, number of trees and depth. */
function worthKeeping(packings: readonly Packing[]): Packing[] {
  const sorted = packings.toSorted((a, b) => a.trees.length - b.trees.length || a.depth - b.depth || b.rate - a.rate);
  return sorted.filter(
    (packing, i) =>
      !sorted.slice(0, i).some(({ rate, depth }) => tidy(rate) >= tidy(packing.rate) && depth <= packing.depth),
  );
}

function planTrees(network: Network, packing: Packing, senders: number): PlanTree[] {
  const { ids, head } = network;
  const edges = Array.from(head, (to, arc) => [ids[network.tail(arc)]!, ids[to]!] as const);
  return packing.trees
    .toSorted((a, b) => a.tree.root - b.tree.root || a.tree.hops.length - b.tree.hops.length || b.weight - a.weight)
    .map(({ tree, weight }) => ({
      share: weight / senders,
      root: ids[tree.root]!,
      edges: tree.hops.flatMap(({ arcs }) => arcs.map((arc) => edges[arc]!)),
    }));
}
