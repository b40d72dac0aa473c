// A schedule laid on a topology: which links each message crosses, and what a link charges.
import { show, usageError } from "../../core/error";
import { gpuId, gpusOf, type Topology } from "../../topology/topology";
import { Network } from "../network";
import { type Copy, isMessage, receiverOf, type Schedule, senderOf } from "../schedule/format";

/** Times are in microseconds. */
export interface CostModel {
  /** Paid once for a call. */
  readonly startup: number;
  /** How long each message keeps its first link busy, beyond its bytes. */
  readonly message: number;
  /** Of each link that does not state its own. */
  readonly latency: number;
  /** The part of a link's bandwidth that payload gets. */
  readonly efficiency: number;
}

/** Links at their stated speed, and round figures for a GPU's overheads. */
export const DEFAULT_MODEL: CostModel = { startup: 15, message: 1, latency: 2, efficiency: 1 };

export class Traffic {
  readonly schedule: Schedule;
  readonly network: Network;
  readonly model: CostModel;
  /** For each phase and step, its arcs. A local step has none, and equal routes are one array. */
  readonly routes: readonly (readonly (readonly number[])[])[];
  /** Microseconds for each arc. */
  readonly perByte: Float64Array;
  readonly latency: Float64Array;
  readonly #nodes: ReadonlyMap<string, number>;

  constructor(schedule: Schedule, topology: Topology, model: Partial<CostModel> = {}) {
    const known = new Set(gpusOf(topology));
    const stranger = schedule.gpus.find((gpu) => !known.has(gpu));
    if (stranger !== undefined)
      throw usageError(`The schedule uses GPU ${stranger}, which this topology does not have.`);
    this.schedule = schedule;
    this.model = { ...DEFAULT_MODEL, ...model };
    this.network = new Network(topology, [...new Set(schedule.gpus)], [], () => true);
    const { capacity, links, ids } = this.network;
    this.perByte = capacity.map((bandwidth) => 1 / (1000 * bandwidth * this.model.efficiency));
    this.latency = capacity.map((_, arc) => links[arc >> 1]!.latency ?? this.model.latency);
    this.#nodes = new Map(ids.map((id, node) => [id, node]));

    const nodes = schedule.gpus.map((gpu) => this.#nodes.get(gpuId(gpu))!);
    const routes = new Map<string | number, readonly number[]>();
    this.routes = schedule.phases.map((phase) =>
      phase.steps.map((step) => {
        if (!isMessage(phase, step)) return LOCAL;
        const [from, to, { via }] = [nodes[senderOf(phase, step)]!, nodes[receiverOf(phase, step)]!, step as Copy];
        return routes.getOrInsertComputed(via ? `${from} ${to} ${via}` : from * ids.length + to, () =>
          via ? this.#follow(from, via, to) : this.#route(from, to),
        );
      }),
    );
  }

  #follow(from: number, via: readonly string[], to: number): number[] {
    const { ids, out, head } = this.network;
    const path = [ids[from]!, ...via, ids[to]!];
    return path.slice(1).map((id, i) => {
      const next = this.#nodes.get(id);
      const arc = out[this.#nodes.get(path[i]!)!]!.find((arc) => head[arc] === next);
      if (arc !== undefined) return arc;
      throw usageError(
        `The schedule uses a link from ${show(path[i])} to ${show(id)}, which this topology does not have.`,
      );
    });
  }

  #route(from: number, to: number): number[] {
    const { ids } = this.network;
    const route = this.network.directRoute(from, to);
    if (route) return route;
    throw usageError(`The schedule sends from ${ids[from]} to ${ids[to]}, but no link or switch joins them.`);
  }
}

const LOCAL: readonly number[] = [];
