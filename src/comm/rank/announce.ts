// How members tell their helpers what to relay. It is one step among them all, so an absent helper is named.
import { Call } from "../../core/call";
import { ELEMENT_TYPES } from "../../core/element";
import type { Steps } from "../../core/operation";
import type { Schedule } from "../../plan/schedule/format";
import type { PlanCatalog, RunnablePlan } from "../select/plan-catalog";
import { plannedName } from "../select/policy";
import type { ScheduleComm } from "./schedule-comm";

const NOTHING = new Uint8Array();

/** Every member runs it, once they have agreed on the call. */
export function* announceCall({ control }: ScheduleComm, call: Call, { index }: RunnablePlan): Steps {
  const numbers = Float64Array.of(call.collective, call.type.id, call.count, call.op, call.root, call.flags, index);
  yield* control.gather(control.members.rank === 0 ? new Uint8Array(numbers.buffer) : NOTHING);
}

/** A helper runs it. Nothing is announced once all the members have closed. */
export function* awaitCall(
  { control, watchdog }: ScheduleComm,
  catalog: PlanCatalog,
): Steps<{ call: Call; schedule: Schedule } | undefined> {
  const { members } = catalog.options;
  const step = control.gather(NOTHING);
  for (; !members.every((_, rank) => watchdog.hasClosed(rank)); yield) {
    const next = step.next();
    if (!next.done) continue;
    const [collective, type, count, op, root, flags, index] = new Float64Array(Uint8Array.from(next.value[0]!).buffer);
    const call = new Call(members.length).set(collective!, ELEMENT_TYPES[type!], count, op, root);
    call.flags = flags!;
    const { candidates } = catalog.plansFor(plannedName(call.collective)!, call.root);
    return { call, schedule: candidates.find((candidate) => candidate.index === index)!.schedule };
  }
  // They may have closed because of a failure.
  watchdog.check();
  return undefined;
}
