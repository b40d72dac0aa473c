// Brings a communicator's traces to its rank 0. It uses the control plane, which needs neither MPI nor NCCL.
import type { Communicator } from "../../comm/rank/communicator";
import { outcomeOf, resultsOf } from "../../core/operation";
import { attributed, decodeFailure, encodeFailure } from "../../job/health/failure";
import { type Alignment, align, clockName, type Interval, now, ROUNDS, SAME_CLOCK } from "./clock";
import type { ProcessTrace } from "./log";
import { type SavedTrace, Timeline } from "./timeline";

/** Every rank calls it, and all get the same result or error. */
export function saveTogether(comm: Communicator, file: string, own: ProcessTrace, startedAt: number): SavedTrace {
  const ranks = comm.allGatherValues({ clock: clockName(), startedAt });
  const alignments = alignClocks(
    comm,
    ranks.map(({ clock }) => clock),
  );
  const origin = ranks.reduce((first, rank, r) => Math.min(first, rank.startedAt + alignments[r]!.shift), startedAt);

  const onFirst = <T>(action: () => T): T => {
    const outcome = comm.rank === 0 ? outcomeOf(action, (error) => encodeFailure(attributed(error, 0))) : undefined;
    return resultsOf([comm.broadcastValue(outcome)], decodeFailure)[0]!;
  };

  using owned = new DisposableStack();
  let timeline!: Timeline;
  onFirst(() => {
    timeline = owned.use(new Timeline(file, origin));
  });
  for (let root = 0; root < comm.size; root++) {
    const part = root === 0 ? own : comm.broadcastValue(own, { root });
    onFirst(() => timeline.add(part, alignments[root]!));
  }
  return onFirst(() => timeline.finish());
}

/** There is a moment at which all ranks are inside a barrier. Ranks that share a clock get the same shift. */
function alignClocks(comm: Communicator, clocks: readonly string[]): Alignment[] {
  if (new Set(clocks).size === 1) return clocks.map(() => SAME_CLOCK);
  const own = Array.from({ length: ROUNDS }, (): Interval => {
    const start = now();
    comm.barrier();
    return [start, now()];
  });
  const all = comm.allGatherValues(own);
  const byClock = new Map([[clocks[0]!, SAME_CLOCK]]);
  return clocks.map((clock, rank) => byClock.getOrInsertComputed(clock, () => align(all[0]!, all[rank]!)));
}
