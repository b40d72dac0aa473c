// Whether a call goes direct or over a plan, and why. It depends on the collective, the root and the power of two alone.
import { collectiveNamed } from "../../core/call";
import { formatBytes, KiB } from "../../core/size";
import type { ALGORITHMS } from "../../core/transports";
import { COLLECTIVES, type Collective } from "../../plan/schedule/format";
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

/** What a selection rests on: the caller's wish, the planner's model, a measurement, or a reason not to plan. */
export type Policy = "planned" | "predicted" | Tuning | { readonly direct: string };

export interface Selection {
  /** The direct path has none. */
  readonly plan?: RunnablePlan | undefined;
  readonly reason: string;
  /** Set if the caller named helpers that cannot help with this collective. */
  readonly warning?: string | undefined;
}

export const SMALL: Selection = { reason: `Messages under ${formatBytes(LARGE_BYTES)} go direct.` };
export const UNPLANNED: Selection = {
  reason: "Only broadcasts, reductions and all-gathers with even blocks are planned.",
};
export const NO_TOPOLOGY = "No topology was given, so all links count as equal.";

/** What a selection depends on. `root` is 0 for a collective that has none. */
interface SizedCall {
  readonly collective: Collective;
  readonly root: number;
  readonly bytes: number;
}

/** There is no catalog only if the policy is `direct`. */
export function select(catalog: PlanCatalog | undefined, policy: Policy, call: SizedCall): Selection {
  if (typeof policy === "object" && "direct" in policy) return { reason: policy.direct };
  const { collective, root } = call;
  const { lack, wastesHelpers } = catalog!.plansFor(collective, root);
  if (lack) return { reason: lack.message };
  const { plan, reason } =
    typeof policy === "object" ? measured(catalog!, policy, call) : predicted(catalog!, policy === "planned", call);
  if (!wastesHelpers) return { plan, reason };
  const warning = `The helpers cannot speed up ${collective} on this topology, so they are left idle.`;
  return { plan, reason: `${warning} ${reason}`, warning };
}

function predicted(catalog: PlanCatalog, insists: boolean, { collective, root, bytes }: SizedCall): Selection {
  const plan = catalog.predicted(collective, root, bytes)!;
  if (catalog.options.picked) return { plan, reason: "The paths were picked by hand." };
  const rate = `${Number(plan.rate!.toPrecision(4))} GB/s on the topology's links`;
  if (insists || plan.helpers.length > 0 || !catalog.isEven)
    return { plan, reason: `The planner chooses ${describeTrees(plan)} at this size, for ${rate}.` };
  return { reason: "The members' links are even, and at this size no plan with helpers is predicted to be faster." };
}

const describeTrees = ({ trees }: RunnablePlan): string => `${trees.length} ${trees.length === 1 ? "tree" : "trees"}`;

/**
 * Plans were timed from the first member. Another root gets its smallest plan that is as fast on paper, or else its
 * fastest, if that would still have won.
 */
function measured(catalog: PlanCatalog, tuning: Tuning, { collective, root, bytes }: SizedCall): Selection {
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
