// How members tell their helpers what to relay. It is one step of their team, so a helper that is absent is named.
import { Call } from "../../core/call";
import { ELEMENT_TYPES } from "../../core/element";
import type { Steps } from "../../core/operation";
import type { Schedule } from "../../plan/schedule/format";
import { plannedName } from "../select/chooser";
import type { Candidate, Menu } from "../select/plan-catalog";
import type { Team } from "./schedule-comm";

const NOTHING = new Uint8Array();

/** Every member runs it, once they have agreed on the call. */
export function* giveOrder({ control }: Team, call: Call, { index }: Candidate): Steps {
  const order = Float64Array.of(call.collective, call.type.id, call.count, call.op, call.root, call.marks, index);
  yield* control.gather(control.members.rank === 0 ? new Uint8Array(order.buffer) : NOTHING);
}

/** A helper runs it. There is no order once all the members have closed. */
export function* takeOrder(
  { control, watch }: Team,
  menu: Menu,
): Steps<{ call: Call; schedule: Schedule } | undefined> {
  const { members } = menu.options;
  const step = control.gather(NOTHING);
  for (; !members.every((_, rank) => watch.hasClosed(rank)); yield) {
    const next = step.next();
    if (!next.done) continue;
    const [collective, type, count, op, root, marks, index] = new Float64Array(Uint8Array.from(next.value[0]!).buffer);
    const call = new Call(members.length).set(collective!, ELEMENT_TYPES[type!], count, op, root);
    call.marks = marks!;
    const { candidates } = menu.offer(plannedName(call.collective)!, call.root);
    return { call, schedule: candidates.find((candidate) => candidate.index === index)!.schedule };
  }
  // They may have closed because of a failure.
  watch.check();
  return undefined;
}
