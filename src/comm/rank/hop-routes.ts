import { hasCode } from "../../core/error";
import { isMessage, receiverOf, type Schedule, senderOf } from "../../plan/schedule/format";
import type { GpuFacts, Route } from "../../transport/select";
import type { CommContext } from "./context";

/** The way that a plan's hop between two GPUs takes. It throws `unavailable` if there is none. */
export function routeOfHop(
  context: CommContext,
  pair: readonly GpuFacts[],
  transport = context.settings.transport,
): Route {
  return context.routeAmong(
    pair,
    { wanted: transport === "shm" ? "staged" : transport, prefersIpc: true },
    context.anyMpi,
  ).route;
}

/**
 * The transports of a schedule's hops, such as "ipc" or "ipc+nccl". `facts` are by rank. Until a plan with helpers has run
 * they are the members' alone, and a hop to a helper is taken to go as those between members do.
 */
export function nameRoutes(context: CommContext, facts: readonly GpuFacts[], schedule: Schedule): string | undefined {
  const hops = new Map<string, GpuFacts[]>();
  for (const phase of schedule.phases) {
    for (const step of phase.steps.filter((each) => isMessage(phase, each))) {
      const [from, to] = [senderOf(phase, step), receiverOf(phase, step)];
      if (facts[from] && facts[to]) hops.set(`${from} ${to}`, [facts[from], facts[to]]);
    }
  }
  try {
    const routes = (hops.size > 0 ? [...hops.values()] : [facts]).map((pair) => routeOfHop(context, pair));
    return [...new Set(routes)].sort().join("+");
  } catch (error) {
    if (hasCode(error, "unavailable")) return undefined;
    throw error;
  }
}
