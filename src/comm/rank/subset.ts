import { checkRank } from "../../core/arguments";
import { note, usageError } from "../../core/error";
import type { Steps } from "../../core/operation";
import { survivable } from "../../job/health/failure";
import { PlanCatalog } from "../select/plan-catalog";
import { NO_TOPOLOGY } from "../select/policy";
import { assignRoles, type PathOptions } from "../select/roles";
import type { TimeoutOption } from "../types";
import { type CommContext, checkSame, type SplitKey } from "./context";
import { gpusOfRanks, type Help } from "./planned";

/** Its numbers are ranks of the communicator that `subset` is called on. */
export interface SubsetOptions extends PathOptions, TimeoutOption {
  /** The ranks that relay for the members. `"rest"` is all the others. */
  readonly helpers?: readonly number[] | "rest";
}

/** A member has its own context. If there are helpers, it shares another with them. */
interface SubsetRole extends Help {
  readonly own: CommContext | null;
}

/** Checks the arguments, and returns the steps that every rank of `parent` takes to open the subset. */
export function openSubset(parent: CommContext, ranks: unknown, given: unknown): Steps<SubsetRole> {
  const { parseSubset } = require("../options") as typeof import("../options");
  const { members, ...options } = parseSubset(ranks, given);
  const { control, settings } = parent;
  const { rank, size, jobRanks } = control.members;
  const rest = [...jobRanks.keys()].filter((other) => !members.includes(other));
  const { helpers, picked } = assignRoles(
    members,
    options.helpers === "rest" ? rest : options.helpers,
    options,
    "rank",
  );
  for (const member of members) checkRank("The member", member, size);
  for (const helper of helpers) checkRank("The helper", helper, size);
  const algorithm = options.algorithm ?? (picked && settings.algorithm === "direct" ? "auto" : settings.algorithm);
  if (algorithm === "planned" && !picked && !settings.planner)
    throw usageError("To plan, a subset needs paths, or a communicator from init({ topology }).");

  const gpus = (some: readonly number[]): number[] =>
    gpusOfRanks(
      parent,
      some.map((each) => jobRanks[each]!),
    );
  const catalog = new PlanCatalog({
    members: gpus(members),
    helpers: gpus(helpers),
    planner: settings.planner,
    picked: picked && { ...picked, paths: picked.paths.map(gpus) },
  });
  const splitKey = (list: readonly number[]): SplitKey => ({
    color: list.includes(rank) ? 0 : null,
    key: list.indexOf(rank),
  });
  const mayPlan = members.length > 1 && algorithm !== "direct";

  return (function* (): Steps<SubsetRole> {
    const call = `subset(${JSON.stringify(members)}, ${JSON.stringify({ helpers, ...picked, algorithm })})`;
    checkSame(control, yield* control.allGatherResults(() => call));
    if (mayPlan && settings.planner && (helpers.length > 0 || algorithm === "planned")) {
      const { lack } = catalog.plansFor("broadcast", 0);
      if (lack) throw survivable(lack);
    } else if (mayPlan && helpers.length > 0 && !picked && rank === members[0]) {
      note(`${NO_TOPOLOGY} The helpers are left idle: pass init() a topology, or subset() some paths.`);
    }
    using unlessOpened = new DisposableStack();
    const own = yield* parent.split(splitKey(members), { ...settings, algorithm });
    unlessOpened.defer(() => own?.close());
    const context = (helpers.length > 0 && (yield* parent.split(splitKey([...members, ...helpers])))) || undefined;
    for (const each of [own, context]) if (each) each.control.watchdog.names = [...members, ...helpers];
    if (context) context.control.watchdog.helpers = helpers.length;
    unlessOpened.move();
    return { own, context, catalog };
  })();
}
