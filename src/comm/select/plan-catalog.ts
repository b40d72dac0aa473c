import { BuncclError, orError } from "../../core/error";
import { MAX_INPUTS } from "../../core/size";
import { vendor } from "../../cuda/internal";
import { type Group, hopsOf, isRooted, type PlanTree, scheduleTrees } from "../../plan/lower";
import { Network } from "../../plan/network";
import { type PickedPaths, treesAlong } from "../../plan/paths";
import type { Plan, Planner } from "../../plan/planner";
import { type Collective, type Schedule, sourcesOf } from "../../plan/schedule/format";
import { gpuNumber } from "../../topology/topology";

/** A way to run a collective over trees. GPUs go by their numbers in the topology. */
export interface RunnablePlan {
  /** Its position among the candidates for its collective and root, which is the same on every rank. */
  readonly index: number;
  readonly trees: readonly PlanTree[];
  /** The most hops from a root. */
  readonly depth: number;
  /** GB/s, as the topology's links allow. Hand-picked paths have none. */
  readonly rate: number | undefined;
  /** The helpers that it uses. */
  readonly helpers: readonly number[];
  readonly schedule: Schedule;
}

interface CatalogOptions {
  readonly members: readonly number[];
  readonly helpers: readonly number[];
  /** The paths win, if there are both. */
  readonly planner?: Planner | undefined;
  readonly picked?: PickedPaths | undefined;
  /** Whether one GPU can send straight to another. */
  readonly reaches?: (from: number, to: number) => boolean;
}

interface PlanSet {
  /** With the fewest trees first. */
  readonly candidates: readonly RunnablePlan[];
  /** Whether there are helpers, but no plan with them has a better rate. No candidate uses them then. */
  readonly wastesHelpers: boolean;
  /** Why there are no candidates, if there are none. */
  readonly lack?: BuncclError;
}

/** The plans that some members and helpers can run. Ranks that build it from the same options get the same plans. */
export class PlanCatalog {
  readonly options: CatalogOptions;
  readonly #sets = new Map<string, PlanSet>();
  #isEven: boolean | undefined;

  constructor(options: CatalogOptions) {
    this.options = options;
  }

  /** Whether all members are equally well connected, so that trees among them alone gain nothing. */
  get isEven(): boolean {
    const { planner, members } = this.options;
    this.#isEven ??= !planner || new Network(planner.topology, members, [], () => true).isEven;
    return this.#isEven;
  }

  /** `root` is a position among the members. */
  plansFor(collective: Collective, root: number): PlanSet {
    return this.#sets.getOrInsertComputed(`${collective} ${root}`, () => {
      const built = orError(() => this.#build(collective, root));
      return built instanceof BuncclError ? { candidates: [], wastesHelpers: false, lack: built } : built;
    });
  }

  /** The candidate that the planner expects to finish first. `bytes` is all the data. */
  predicted(collective: Collective, root: number, bytes: number): RunnablePlan | undefined {
    const { candidates, wastesHelpers } = this.plansFor(collective, root);
    if (candidates.length < 2) return candidates[0];
    const request = { ...this.#group(collective, root, !wastesHelpers), bytes };
    const { schedule } = this.options.planner!.plan(collective, request);
    const plans = this.options.planner!.candidates(collective, request);
    const planOf = ({ index }: RunnablePlan): Plan => plans[index]!;
    return (
      candidates.find((candidate) => planOf(candidate).schedule === schedule) ??
      candidates.reduce((best, next) => (planOf(next).estimate < planOf(best).estimate ? next : best))
    );
  }

  #group(collective: Collective, root: number, isHelped: boolean): Group & { readonly root?: number } {
    const { members, helpers } = this.options;
    return { members, helpers: isHelped ? helpers : [], ...(isRooted(collective) && { root: members[root]! }) };
  }

  #build(collective: Collective, root: number): PlanSet {
    const { planner, picked, helpers } = this.options;
    const group = this.#group(collective, root, true);
    if (picked) {
      const trees = treesAlong(collective, group, picked);
      const depth = Math.max(...picked.paths.map(({ length }) => length - 1));
      return this.#runnable([{ trees, depth, schedule: scheduleTrees(collective, group, trees) }], false);
    }
    const helped = planner!.candidates(collective, group);
    if (helpers.length === 0) return this.#runnable(helped, false);
    const alone = this.#unhelped(collective, root);
    const best = (plans: readonly Plan[]): number => Math.max(...plans.map(({ rate }) => rate));
    return best(alone) >= best(helped) ? this.#runnable(alone, true) : this.#runnable(helped, false);
  }

  /** Members may be out of each other's reach without their helpers. */
  #unhelped(collective: Collective, root: number): Plan[] {
    const { planner, members } = this.options;
    if (new Network(planner!.topology, members, [], () => true).unreachable().length > 0) return [];
    return planner!.candidates(collective, this.#group(collective, root, false));
  }

  #runnable(
    plans: readonly (Pick<Plan, "trees" | "depth" | "schedule"> & Partial<Plan>)[],
    wastesHelpers: boolean,
  ): PlanSet {
    const { helpers, reaches = () => true } = this.options;
    let why = "";
    const candidates = plans.flatMap(({ trees, depth, rate, schedule }, index): RunnablePlan[] => {
      const hops = trees.flatMap(hopsOf).map(({ from, to }) => [gpuNumber(from), gpuNumber(to)] as const);
      const cut = hops.find(([from, to]) => !reaches(from, to));
      const isTooWide = schedule.phases[0]!.steps.some((step) => sourcesOf(step).length > MAX_INPUTS);
      if (cut) why = `GPU ${cut[0]} has no peer access to GPU ${cut[1]}. ${vendor.advice.peerAccess}`;
      else if (isTooWide) why = `a rank would combine more than ${MAX_INPUTS} inputs at once`;
      const visited = new Set(hops.flat());
      const used = helpers.filter((helper) => visited.has(helper));
      return cut || isTooWide ? [] : [{ index, trees, depth, rate, helpers: used, schedule }];
    });
    if (candidates.length > 0) return { candidates, wastesHelpers };
    return { candidates, wastesHelpers, lack: new BuncclError("unavailable", `No plan can run: ${why}.`) };
  }
}
