// What `explain()` takes and gives.
import { checkOptionNames, checkRank, checkWhole } from "../../core/arguments";
import { collectiveNamed, DATA_CALL_NAMES, DATA_CALLS, type DataCallName } from "../../core/call";
import { show, usageError } from "../../core/error";
import { GiB } from "../../core/size";
import type { PlanTree } from "../../plan/lower";
import type { Schedule } from "../../plan/schedule/format";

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

/** `otherOptions` are those that the caller has read itself. */
export function callToExplain(
  name: string,
  options: ExplainOptions | undefined,
  size: number,
  otherOptions: readonly string[],
): { collective: number; bytes: number; root: number } {
  checkOptionNames(options, ["bytes", "root", ...otherOptions]);
  const { bytes = GiB, root = 0 } = options ?? {};
  const known = DATA_CALL_NAMES.find((each) => each === name || DATA_CALLS[each] === name);
  if (!known)
    throw usageError(`Unknown collective ${show(name)}. Use one of: ${Object.values(DATA_CALLS).join(", ")}.`);
  checkWhole("bytes", bytes, 1);
  return { collective: collectiveNamed(known), bytes, root: checkRank("root", root, size) };
}
