import type { DeviceArray } from "../../cuda/internal";
import { GpuLocalOps } from "../../cuda/kernels/schedule";
import { openTested } from "../group-links";
import type { DeviceSet, GroupRunner } from "../schedule/device-set";
import { RankSchedules } from "../schedule/rank-schedules";
import { enqueueRounds, type NcclRank } from "./rounds";

type Rank = Omit<NcclRank, "rankSchedule" | "stream">;

/** Runs schedules on the GPUs of one process through NCCL's sends and receives. */
export function ncclRunner(deviceSet: DeviceSet, timeout: number): GroupRunner {
  const owned = new DisposableStack();
  /** By the number of ranks: a schedule is for the members alone, or for the helpers too. */
  const opened = new Map<number, readonly Rank[]>();
  const schedules: RankSchedules[] = [];
  const sent = deviceSet.ordinals.map(() => new Float64Array(deviceSet.ordinals.length));
  let prepared: NcclRank[] = [];

  function open(size: number): Rank[] {
    const devices = Array.from({ length: size }, (_, rank) => deviceSet.deviceOf(rank));
    return openTested(devices, timeout).map((handle, rank) => {
      schedules[rank] ??= owned.use(new RankSchedules(rank, handle.device));
      return { handle: owned.use(handle), localOps: new GpuLocalOps(handle.device), sent: sent[rank]! };
    });
  }

  return {
    name: "nccl",
    /** NCCL's communicators throw for themselves. */
    check() {},
    prepare(schedule, call, all) {
      prepared = opened.getOrInsertComputed(schedule.gpus.length, open).map((own, rank) => ({
        ...own,
        rankSchedule: schedules[rank]!.bind(schedule, call, all[rank]),
        stream: all[rank]?.stream ?? own.handle.device.stream,
      }));
      return prepared.map(({ stream }) => stream);
    },
    enqueue() {
      for (const { rankSchedule, stream } of prepared)
        (rankSchedule.scratch.array as DeviceArray | undefined)?.order.useOn(stream);
      enqueueRounds(prepared);
    },
    traffic: () => sent.map((row) => row.slice()),
    close: () => owned.dispose(),
  };
}
