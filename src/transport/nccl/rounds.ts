import { grouped } from "../../nccl/group";
import type { NcclHandle } from "../../nccl/handle";
import { NCCL_BYTES } from "../../nccl/status";
import type { Task } from "../../plan/schedule/tasks";
import type { EnqueuedRank } from "../schedule/rank-schedule";

export type NcclRank = EnqueuedRank & { readonly handle: NcclHandle };

/**
 * Enqueues a schedule as strict rounds, which NCCL needs: its sends wait for their receives, and only those of one
 * group move together. A rank waits for its own messages of a round, and for no other rank's.
 */
export function enqueueRounds(ranks: readonly NcclRank[]): void {
  for (const { rankSchedule, localOps } of ranks)
    for (const op of rankSchedule.operators) localOps.load(rankSchedule.type, op);
  const { chunks, phases } = ranks[0]!.rankSchedule;
  for (const phase of phases.keys()) {
    const rounds = Math.max(...ranks.map(({ rankSchedule }) => rankSchedule.phases[phase]!.stages)) + chunks - 1;
    for (let round = 0; round < rounds; round++) {
      const forEach = (isMessage: boolean): void => {
        for (const rank of ranks) {
          for (const task of rank.rankSchedule.phases[phase]!.tasks) {
            const chunk = round - task.stage;
            if ((task.sender !== task.receiver) !== isMessage || chunk < 0 || chunk >= chunks) continue;
            if (rank.rankSchedule.bytesOf(task, chunk) > 0) roundChunks.enqueue(rank, phase, task, chunk);
          }
        }
      };
      grouped(() => forEach(true));
      forEach(false);
    }
  }
}

/** An object, so that a trace can wrap it. */
export const roundChunks = {
  enqueue(rank: NcclRank, phase: number, task: Task, chunk: number): void {
    if (task.sender !== task.receiver) enqueueMessage(rank, phase, task, chunk);
    else rank.localOps.enqueue(rank.rankSchedule.localOpOf(phase, task, chunk), rank.stream);
  },
};

function enqueueMessage(rank: NcclRank, phase: number, task: Task, chunk: number): void {
  const { rankSchedule, handle, stream, sent } = rank;
  const sends = task.sender === rankSchedule.rank;
  const [name, peer] = sends ? (["ncclSend", task.receiver] as const) : (["ncclRecv", task.sender] as const);
  const address = rankSchedule.addressOf(phase, task, sends ? task.from[0]! : task.to, chunk);
  const bytes = rankSchedule.bytesOf(task, chunk);
  handle.call(name, address, bytes, NCCL_BYTES, peer, handle.comm, handle.on(stream));
  if (sends) sent[peer]! += bytes;
}
