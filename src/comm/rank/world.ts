// The ranks that `init` joins once the job has lost some: those that are left.
import type { Job } from "../../job/job";
import { closeAtExit } from "./at-exit";
import type { CommContext, Settings } from "./context";
import { type Shrinkable, shrink } from "./shrink";

let whole: Shrinkable | undefined;
let left: { readonly context: CommContext; readonly close: () => void } | undefined;

/** Blocks until every rank that lives has called it. The result is for `init` to split. */
export function ranksLeft(job: Job, settings: Settings): CommContext {
  const { control } = job;
  whole ??= { job, control, shrinks: 0, hasUcx: false, spareRing: (index, ranks) => job.spareRing(index, ranks) };
  const old = left?.context ?? whole;
  old.control.watchdog.timeout = settings.timeout;
  const context = shrink(old, { ...settings, transport: "auto", planner: undefined, shared: "" });
  left?.close();
  const close = (): void => {
    cancel();
    using _ = { [Symbol.dispose]: () => context.close() };
    context.leave();
  };
  const cancel = closeAtExit({ close }, context);
  left = { context, close };
  return context;
}
