import type { Call } from "../../core/call";
import type { DeviceArray, Stream } from "../../cuda/internal";
import { GpuLocalOps } from "../../cuda/kernels/schedule";
import type { Schedule } from "../../plan/schedule/format";
import { openTested } from "../group-links";
import type { DeviceSet, GroupRunner } from "../schedule/device-set";
import { RankSchedules } from "../schedule/rank-schedules";
import type { RankBuffers } from "../transport";
import { enqueueRounds, type NcclRank } from "./rounds";

type Rank = Omit<NcclRank, "rankSchedule" | "stream"> & { readonly schedules: RankSchedules };

/** Runs schedules on the GPUs of one process through NCCL's sends and receives. */
export class NcclRunner implements GroupRunner {
  readonly name = "nccl";
  readonly #deviceSet: DeviceSet;
  readonly #timeout: number;
  readonly #owned = new DisposableStack();
  /** By the number of ranks: a schedule is for the members alone, or for the helpers too. */
  readonly #ranks = new Map<number, readonly Rank[]>();
  readonly #schedules: RankSchedules[] = [];
  readonly #sent: readonly Float64Array[];
  #prepared: NcclRank[] = [];

  constructor(deviceSet: DeviceSet, timeout: number) {
    this.#deviceSet = deviceSet;
    this.#timeout = timeout;
    this.#sent = deviceSet.ordinals.map(() => new Float64Array(deviceSet.ordinals.length));
  }

  /** NCCL's communicators throw for themselves. */
  check(): void {}

  prepare(schedule: Schedule, call: Call, all: readonly RankBuffers[]): readonly Stream[] {
    const ranks = this.#ranks.getOrInsertComputed(schedule.gpus.length, (size) => this.#open(size));
    this.#prepared = ranks.map(({ schedules, ...rest }, rank) => ({
      ...rest,
      rankSchedule: schedules.bind(schedule, call, all[rank]),
      stream: all[rank]?.stream ?? rest.handle.device.stream,
    }));
    return this.#prepared.map(({ stream }) => stream);
  }

  enqueue(): void {
    for (const { rankSchedule, stream } of this.#prepared)
      (rankSchedule.scratch.array as DeviceArray | undefined)?.order.useOn(stream);
    enqueueRounds(this.#prepared);
  }

  traffic(): Float64Array[] {
    return this.#sent.map((row) => row.slice());
  }

  close(): void {
    this.#owned.dispose();
  }

  #open(size: number): Rank[] {
    const devices = Array.from({ length: size }, (_, rank) => this.#deviceSet.deviceOf(rank));
    return openTested(devices, this.#timeout).map((handle, rank) => {
      this.#schedules[rank] ??= this.#owned.use(new RankSchedules(rank, handle.device));
      return {
        handle: this.#owned.use(handle),
        localOps: new GpuLocalOps(handle.device),
        schedules: this.#schedules[rank],
        sent: this.#sent[rank]!,
      };
    });
  }
}
