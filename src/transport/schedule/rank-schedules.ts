import type { Buffers } from "../../core/bind";
import type { Call } from "../../core/call";
import { usageError } from "../../core/error";
import type { Device, DeviceArray } from "../../cuda/internal";
import type { Schedule } from "../../plan/schedule/format";
import { GPU_PACE, HOST_PACE, perWidening, RING_BYTES, TaskGraph } from "../../plan/schedule/tasks";
import { allocateRegion, NOWHERE, RankSchedule, type Region } from "./rank-schedule";

/** One rank's schedules for planned collectives, in one kind of memory, and the rings that they take turns in. */
export class RankSchedules implements Disposable {
  readonly #device: Device | undefined;
  readonly #rankScheduleOf: (schedule: Schedule, call: Call) => RankSchedule;
  #rings: Region | undefined;

  /** Without a device, the memory is the host's. */
  constructor(rank: number, device?: Device) {
    const { spare } = device ? GPU_PACE : HOST_PACE;
    this.#device = device;
    this.#rankScheduleOf = perWidening(
      (of, widening) => new RankSchedule(new TaskGraph(of, { widening, spare, rank }), rank),
    );
  }

  /** A helper has no buffers. */
  bind(schedule: Schedule, call: Call, buffers: Buffers | undefined): RankSchedule {
    const rankSchedule = this.#rankScheduleOf(schedule, call);
    const chunks = rankSchedule.graph.chunksFor(call.bytes, this.#device ? GPU_PACE : HOST_PACE);
    rankSchedule.cut(call.type, call.op, call.count, chunks);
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
    this.#rings ??= allocateRegion(this.#device, RING_BYTES);
    return this.#rings;
  }
}
