import type { Buffers } from "../../core/bind";
import { type Call, REDUCES } from "../../core/call";
import { usageError } from "../../core/error";
import { OPERATORS } from "../../core/operator";
import { type Device, DeviceArray } from "../../cuda/internal";
import type { Schedule } from "../../plan/schedule/format";
import { GPU_PACE, HOST_PACE, RING_BYTES, TaskGraph, WIDENINGS, wideningOf } from "../../plan/schedule/tasks";
import { allocateOnHost, NOWHERE, RankSchedule, type Region } from "./rank-schedule";

/** One rank's schedules for planned collectives, in one kind of memory, and the rings that they take turns in. */
export class RankSchedules implements Disposable {
  readonly #rank: number;
  readonly #device: Device | undefined;
  readonly #schedules = new Map(WIDENINGS.map((widening) => [widening, new Map<Schedule, RankSchedule>()]));
  #rings: Region | undefined;

  /** Without a device, the memory is the host's. */
  constructor(rank: number, device?: Device) {
    this.#rank = rank;
    this.#device = device;
  }

  /** A helper has no buffers. */
  bind(schedule: Schedule, { type, op, count, bytes, traits }: Call, buffers: Buffers | undefined): RankSchedule {
    const pace = this.#device ? GPU_PACE : HOST_PACE;
    const widening = traits & REDUCES ? wideningOf(type, OPERATORS[op]) : 1;
    const rankSchedule = this.#schedules
      .get(widening)!
      .getOrInsertComputed(
        schedule,
        () => new RankSchedule(new TaskGraph(schedule, { widening, spare: pace.spare, rank: this.#rank }), this.#rank),
      );
    rankSchedule.cut(type, op, count, rankSchedule.graph.chunksFor(bytes, pace));
    if (rankSchedule.scratchBytes > RING_BYTES)
      throw usageError("This plan has too many trees to run. Name fewer members or helpers.");
    rankSchedule.scratch = rankSchedule.scratchBytes > 0 ? this.rings() : NOWHERE;
    rankSchedule.buffers = !buffers
      ? []
      : [
          { address: buffers.inputAddress, array: buffers.input },
          { address: buffers.outputAddress, array: buffers.output },
        ];
    return rankSchedule;
  }

  [Symbol.dispose](): void {
    if (this.#device) (this.#rings?.array as DeviceArray | undefined)?.close();
    this.#rings = undefined;
  }

  /** They are allocated on first use. */
  rings(): Region {
    if (this.#device && !this.#rings) {
      const array = DeviceArray.scratch(this.#device, RING_BYTES);
      this.#rings = { address: array.address, array };
    }
    this.#rings ??= allocateOnHost(RING_BYTES);
    return this.#rings;
  }
}
