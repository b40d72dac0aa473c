// The linear program over all trees, by column generation: solve it over the trees found so far, read each link's
// price from the dual, and add the cheapest tree at those prices until none would help.
import type { Highs, Model } from "highs";
import type { TollBound } from "./cuts";
import {
  addLoad,
  costOf,
  depthOf,
  EPSILON,
  groupOf,
  keyOf,
  type Problem,
  resourceOf,
  type Tree,
  type Weighted,
} from "./tree";

export type Solver = Highs;

let loading: Promise<Solver> | undefined;

export function loadSolver(): Promise<Solver> {
  loading ??= import("./solver").then(({ openSolver }) => openSolver());
  return loading;
}

export type Price = (arc: number) => number;

/** Keeps free links from making paths long for nothing. */
const HOP_PRICE = 1e-10;

export class TreeProgram implements Disposable {
  /** GB/s for each root, as last solved. */
  rate = 0;
  readonly #problem: Problem;
  readonly #model: Model;
  /** The solver's tolerances are absolute, so capacities go in as multiples of this. */
  readonly #unit: number;
  readonly #trees: Tree[] = [];
  readonly #keys = new Set<string>();
  #weights: Float64Array = new Float64Array();
  #duals: Float64Array = new Float64Array();

  /** There is a row for each arc, then one for each root. Column 0 is the rate, and the rest are trees. */
  constructor(solver: Solver, problem: Problem) {
    const { network, roots } = problem;
    this.#problem = problem;
    this.#unit = network.capacity.toSorted()[network.capacity.length >> 1]!;
    this.#model = solver.createModel();
    // New columns leave the last solution feasible, which suits the primal simplex method.
    this.#model.options.set({
      output_flag: false,
      presolve: "off",
      simplex_strategy: 4,
      primal_feasibility_tolerance: 1e-10,
      dual_feasibility_tolerance: 1e-10,
    });
    const none = { indices: [], values: [] };
    for (const capacity of network.capacity) this.#model.addRow(Number.NEGATIVE_INFINITY, capacity / this.#unit, none);
    for (const _ of roots) this.#model.addRow(Number.NEGATIVE_INFINITY, 0, none);
    const indices = roots.map((_, group) => network.capacity.length + group);
    this.#model.addCol(-1, 0, Number.POSITIVE_INFINITY, { indices, values: roots.map(() => 1) });
  }

  /** False if it has the tree already. */
  add(tree: Tree): boolean {
    const key = keyOf(this.#problem, tree);
    if (this.#keys.has(key)) return false;
    this.#keys.add(key);
    this.#trees.push(tree);
    const loads = new Float64Array(this.#problem.network.head.length);
    addLoad(this.#problem, loads, tree, 1);
    const used = [...loads.keys()].filter((arc) => loads[arc]! > 0);
    const entries = {
      indices: [...used, loads.length + groupOf(this.#problem, tree)],
      values: [...used.map((arc) => loads[arc]!), -1],
    };
    this.#model.addCol(0, 0, Number.POSITIVE_INFINITY, entries);
    return true;
  }

  solve(): void {
    this.#model.run();
    const { colValue, rowDual } = this.#model.getSolution();
    this.rate = colValue[0]! * this.#unit;
    this.#weights = colValue.subarray(1);
    this.#duals = rowDual.map((dual) => Math.max(0, -dual));
  }

  /** Adds the trees that `propose` offers, for as long as they help and the rate is below `goal`. */
  improve(goal: number, rounds: number, propose: (price: Price) => readonly Tree[]): void {
    const arcs = this.#problem.network.head.length;
    this.solve();
    for (let round = 0; round < rounds && this.rate < goal; round++) {
      const helps = (tree: Tree): boolean =>
        costOf(tree, this.#dual) < this.#duals[arcs + groupOf(this.#problem, tree)]! - EPSILON;
      const added = propose(this.price).filter((tree) => helps(tree) && this.add(tree));
      if (added.length === 0) return;
      this.solve();
    }
  }

  readonly #dual: Price = (arc) => this.#duals[resourceOf(this.#problem, arc)]!;
  readonly price: Price = (arc) => this.#dual(arc) + HOP_PRICE;

  /** The bound that the present prices give, if no trees are cheaper than these. */
  barrier(cheapest: readonly Tree[]): TollBound {
    const links = Array.from(this.#problem.network.capacity, (capacity, arc) => ({
      capacity,
      price: this.#duals[arc]!,
    }));
    return {
      links: links.filter(({ price }) => price > EPSILON),
      toll: cheapest.reduce((sum, tree) => sum + costOf(tree, this.#dual), 0),
    };
  }

  get solution(): Weighted[] {
    const least = (this.rate / this.#unit) * EPSILON;
    return this.#trees
      .map((tree, i) => ({ tree, weight: this.#weights[i] ?? 0 }))
      .filter(({ weight }) => weight > least);
  }

  forbidDeeperThan(depth: number): void {
    for (const [i, tree] of this.#trees.entries()) if (depthOf(tree) > depth) this.#model.changeColBounds(i + 1, 0, 0);
  }

  [Symbol.dispose](): void {
    this.#model.dispose();
  }
}
