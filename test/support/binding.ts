// For tests in which one thread plays all ranks, and so cannot go through a Communicator.
import { scanOf } from "../../src/core/bind";
import { COLLECTIVE } from "../../src/core/call";
import { planOf, prepare } from "./sweep";

/** Fills in a request for one rank's side of a case of the sweep. Returns the check of its result. */
export function bindCase(binder, request, testCase, rank, allocate) {
  const [{ name, dtype }, { call }] = [testCase, request];
  const plan = planOf(testCase, call.size);
  const { x, out, check } = prepare(testCase, plan, rank, allocate, name);
  const options = { ...plan.optionsOf(rank), dtype };
  if (plan.isWhole) binder.whole(request, name === "scan" ? scanOf(options) : COLLECTIVE[name], x, { ...options, out });
  else if (name === "allToAll") binder.allToAll(request, x, out, options);
  else binder.blocks(request, COLLECTIVE[name], x, out, options);
  if (options.sendCounts)
    call.setCounts(Float64Array.from(Array.from({ length: call.size }, (_, r) => plan.optionsOf(r).sendCounts).flat()));
  return check;
}
