import { checkOptionNames, checkRank, checkWhole } from "../../core/arguments";
import {
  CAPTURED,
  type Call,
  collectiveNamed,
  DATA_CALL_NAMES,
  DATA_CALLS,
  type DataCallName,
  UNEVEN,
} from "../../core/call";
import { show, usageError } from "../../core/error";
import { formatBytes, GiB, KiB } from "../../core/size";
import type { ALGORITHMS } from "../../core/transports";
import { isRooted, type PlanTree } from "../../plan/lower";
import { COLLECTIVES, type Collective, type Schedule } from "../../plan/schedule/format";
import type { Tuning } from "./autotune";
import type { PlanCatalog, RunnablePlan } from "./plan-catalog";

/** Whether large calls go direct, over planned trees, or whichever way is faster. */
export type Algorithm = (typeof ALGORITHMS)[number];

/** Below this, `auto` never plans. */
export const LARGE_BYTES = 256 * KiB;

/** The calls that can be planned, by their numbers. */
const NAMES: (Collective | undefined)[] = [];
for (const name of COLLECTIVES) NAMES[collectiveNamed(name)] = name;

export const plannedName = (collective: number): Collective | undefined => NAMES[collective];

/** What a choice rests on: the caller's wish, the planner's model, a measurement, or a reason not to plan. */
export type Basis = "planned" | "predicted" | Tuning | { readonly direct: string };

interface Verdict {
  /** The direct path has none. */
  readonly plan?: RunnablePlan | undefined;
  readonly reason: string;
  /** Set if the caller named helpers that cannot help with this collective. */
  readonly warning?: string | undefined;
}

/** A collective that `explain()` knows: a method's name, or nccl-tests' name for it. */
export type ExplainedCall = DataCallName | (typeof DATA_CALLS)[DataCallName];

/** The call that `explain()` is asked about. */
export interface ExplainOptions {
  /** All the data: an all-gather's output, or a reduce-scatter's input. The default is 1 GiB. */
  readonly bytes?: number;
  /** The root's rank, for a call that has one. The default is 0. */
  readonly root?: number;
}

/** What a call would run on, and why. */
export interface Explanation {
  /** `"direct"` is the transport's own collective, and `"planned"` runs `trees`. */
  readonly algorithm: "direct" | "planned";
  /** For a communicator's GPU buffers, it is known after the first GPU call. */
  readonly transport: string | undefined;
  /** Why this was chosen, in a sentence or two for people to read. */
  readonly reason: string;
  /** The helpers that would relay, by their GPU numbers in the topology. */
  readonly helpers: readonly number[];
  /** None on the direct path. */
  readonly trees: readonly PlanTree[];
  /** The trees as messages between ranks. There is none on the direct path. */
  readonly schedule: Schedule | undefined;
}

const SMALL: Verdict = { reason: `Messages under ${formatBytes(LARGE_BYTES)} go direct.` };
const UNPLANNED: Verdict = { reason: "Only broadcasts, reductions and all-gathers with even blocks are planned." };
export const NO_TOPOLOGY = "No topology was given, so all links count as equal.";

/** Picks the direct path or a plan for each call. The choice depends on the collective, root and power of two alone. */
export class Chooser {
  readonly #catalog: PlanCatalog | undefined;
  readonly #basis: Basis;
  readonly #verdicts = new Map<number, Verdict>();

  /** There is no catalog only if the basis is `direct`. */
  constructor(catalog: PlanCatalog | undefined, basis: Basis) {
    this.#catalog = catalog;
    this.#basis = basis;
  }

  /** Whether `auto` could plan this call, on any basis. */
  static mayPlan(call: Call): boolean {
    return NAMES[call.collective] !== undefined && plannedBytes(call) >= LARGE_BYTES;
  }

  choose(call: Call): Verdict {
    const bytes = plannedBytes(call);
    return bytes === 0 ? UNPLANNED : this.#verdictOn(call.collective, call.root, bytes);
  }

  explain(name: string, options: ExplainOptions | undefined, size: number): Omit<Explanation, "transport"> {
    const { collective, bytes } = callToExplain(name, options);
    const { root = 0 } = options ?? {};
    const { plan, reason } = this.#verdictOn(collective, checkRank("root", root, size), bytes);
    return {
      algorithm: plan ? "planned" : "direct",
      reason,
      helpers: plan?.helpers ?? [],
      trees: plan?.trees ?? [],
      schedule: plan?.schedule,
    };
  }

  #verdictOn(collective: number, root: number, bytes: number): Verdict {
    const name = NAMES[collective];
    if (name === undefined) return UNPLANNED;
    if (bytes < LARGE_BYTES && this.#basis !== "planned" && this.#catalog !== undefined) return SMALL;
    const power = Math.floor(Math.log2(bytes));
    const key = (root * 64 + power) * 32 + collective;
    return (
      this.#verdicts.get(key) ??
      this.#verdicts.getOrInsert(key, this.#decide(name, isRooted(name) ? root : 0, 2 ** power))
    );
  }

  #decide(collective: Collective, root: number, bytes: number): Verdict {
    const [catalog, basis] = [this.#catalog!, this.#basis];
    if (typeof basis === "object" && "direct" in basis) return { reason: basis.direct };
    const { lack, wastesHelpers } = catalog.plansFor(collective, root);
    if (lack) return { reason: lack.message };
    const warning = wastesHelpers
      ? `The helpers cannot speed up ${collective} on this topology, so they are left idle.`
      : undefined;
    const { plan, reason } = this.#pick(collective, root, bytes);
    return { plan, reason: warning ? `${warning} ${reason}` : reason, warning };
  }

  #pick(collective: Collective, root: number, bytes: number): Verdict {
    const [catalog, basis] = [this.#catalog!, this.#basis as Exclude<Basis, { direct: string }>];
    if (typeof basis === "object") return measuredVerdict(catalog, basis, collective, root, bytes);
    const plan = catalog.predicted(collective, root, bytes)!;
    if (catalog.options.picked) return { plan, reason: "The paths were picked by hand." };
    const predicted = `${describeTrees(plan)} at this size, for ${Number(plan.rate!.toPrecision(4))} GB/s on the topology's links`;
    if (basis === "planned" || plan.helpers.length > 0 || !catalog.isEven)
      return { plan, reason: `The planner chooses ${predicted}.` };
    return { reason: "The members' links are even, and at this size no plan with helpers is predicted to be faster." };
  }
}

/** All the data of a call, or 0 if its blocks are uneven or it is part of a graph. */
function plannedBytes(call: Call): number {
  return call.flags & (UNEVEN | CAPTURED) ? 0 : call.wholeBytes;
}

export function callToExplain(
  name: string,
  options: ExplainOptions | undefined,
): { collective: number; bytes: number } {
  const { bytes = GiB } = options ?? {};
  const known = DATA_CALL_NAMES.find((each) => each === name || DATA_CALLS[each] === name);
  if (!known)
    throw usageError(`Unknown collective ${show(name)}. Use one of: ${Object.values(DATA_CALLS).join(", ")}.`);
  checkWhole("bytes", bytes, 1);
  return { collective: collectiveNamed(known), bytes };
}

/** Adds the direct path's transport, and why it is that one, unless the call is planned. */
export function withTransport(
  found: Explanation,
  direct: { transport: string | undefined; reason: string },
): Explanation {
  return found.schedule ? found : { ...found, transport: direct.transport, reason: `${found.reason} ${direct.reason}` };
}

export function checkExplainOptions(options: object | undefined, ...more: string[]): void {
  checkOptionNames(options, ["bytes", "root", ...more]);
}

const describeTrees = ({ trees }: RunnablePlan): string => `${trees.length} ${trees.length === 1 ? "tree" : "trees"}`;

/**
 * Plans were timed from the first member. Another root gets its smallest plan that is as fast on paper, or else its
 * fastest, if that would still have won.
 */
function measuredVerdict(
  catalog: PlanCatalog,
  tuning: Tuning,
  collective: Collective,
  root: number,
  bytes: number,
): Verdict {
  const range = tuning[collective]?.findLast((measured) => measured.bytes <= bytes);
  if (!range) return { reason: "No plan has been measured to beat the direct path on this machine." };
  const { direct, planned } = range;
  const when = `Timed on this machine at ${formatBytes(range.bytes)}${root > 0 ? " from the first member" : ""}`;
  const winner = catalog
    .plansFor(collective, 0)
    .candidates.find(({ trees, depth }) => trees.length === planned?.trees && depth === planned.depth);
  if (!winner) return { reason: `${when}, the direct path took ${direct} µs, and no plan paid.` };
  const reason = `${when}, ${describeTrees(winner)} took ${planned!.microseconds} µs, and the direct path ${direct} µs.`;
  if (root === 0) return { plan: winner, reason };
  const { candidates } = catalog.plansFor(collective, root);
  const plan =
    candidates.find(({ rate }) => rate! >= winner.rate!) ?? candidates.reduce((a, b) => (b.rate! > a.rate! ? b : a));
  return (planned!.microseconds * winner.rate!) / plan.rate! < direct
    ? { plan, reason: `${reason} This root has ${describeTrees(plan)}.` }
    : { reason: `${reason} From this root, no plan would have won.` };
}
