import type { Call } from "../../core/call";
import type { DeviceArray } from "../../cuda/array";
import type { Stream } from "../../cuda/stream";
import type { Schedule } from "../../plan/schedule/format";
import { openTested } from "../group-links";
import type { RankBuffers } from "../transport";
import type { Crew, GroupRunner } from "./device-set";
import { GpuJobs } from "./local-op";
import { PlannedParts } from "./rank-schedules";
import { enqueueRounds, type NcclRank } from "./rounds";

type Rank = Omit<NcclRank, "part" | "stream"> & { readonly parts: PlannedParts };

/** Runs schedules on the GPUs of one process through NCCL's sends and receives. */
export class NcclRunner implements GroupRunner {
  readonly name = "nccl";
  readonly #crew: Crew;
  readonly #timeout: number;
  readonly #owned = new DisposableStack();
  /** By the number of ranks: a schedule is for the members alone, or for the whole crew. */
  readonly #ranks = new Map<number, readonly Rank[]>();
  readonly #parts: PlannedParts[] = [];
  readonly #sent: readonly Float64Array[];
  #prepared: NcclRank[] = [];

  constructor(crew: Crew, timeout: number) {
    this.#crew = crew;
    this.#timeout = timeout;
    this.#sent = crew.ordinals.map(() => new Float64Array(crew.ordinals.length));
  }

  /** NCCL's communicators throw for themselves. */
  check(): void {}

  prepare(schedule: Schedule, call: Call, all: readonly RankBuffers[]): readonly Stream[] {
    const ranks = this.#ranks.getOrInsertComputed(schedule.gpus.length, (size) => this.#open(size));
    this.#prepared = ranks.map(({ parts, ...rest }, rank) => ({
      ...rest,
      part: parts.bind(schedule, call, all[rank]),
      stream: all[rank]?.stream ?? rest.handle.device.stream,
    }));
    return this.#prepared.map(({ stream }) => stream);
  }

  enqueue(): void {
    for (const { part, stream } of this.#prepared) (part.scratch.array as DeviceArray | undefined)?.order.useOn(stream);
    enqueueRounds(this.#prepared);
  }

  traffic(): Float64Array[] {
    return this.#sent.map((row) => row.slice());
  }

  close(): void {
    this.#owned.dispose();
  }

  #open(size: number): Rank[] {
    const devices = Array.from({ length: size }, (_, rank) => this.#crew.deviceOf(rank));
    return openTested(devices, this.#timeout).map((handle, rank) => {
      this.#parts[rank] ??= this.#owned.use(new PlannedParts(rank, handle.device));
      return {
        handle: this.#owned.use(handle),
        jobs: new GpuJobs(handle.device),
        parts: this.#parts[rank],
        sent: this.#sent[rank]!,
      };
    });
  }
}
