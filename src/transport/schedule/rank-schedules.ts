import type { Buffers } from "../../core/bind";
import { type Call, REDUCES } from "../../core/call";
import { usageError } from "../../core/error";
import { OPERATORS } from "../../core/operator";
import { DeviceArray } from "../../cuda/array";
import type { Device } from "../../cuda/device";
import type { Schedule } from "../../plan/schedule/format";
import { GPU_PACE, HOST_PACE, needsWidening, RING_BYTES, TaskGraph } from "../../plan/schedule/tasks";
import { allocateOnHost, NOWHERE, Part, type Region } from "./rank-schedule";

/** One rank's parts in planned collectives, in one kind of memory, and the rings that they take turns in. */
export class PlannedParts implements Disposable {
  readonly #rank: number;
  readonly #device: Device | undefined;
  readonly #parts = [new Map<Schedule, Part>(), new Map<Schedule, Part>()] as const;
  #rings: Region | undefined;

  /** Without a device, the memory is the host's. */
  constructor(rank: number, device?: Device) {
    this.#rank = rank;
    this.#device = device;
  }

  /** A helper has no buffers. */
  bind(schedule: Schedule, { type, op, count, bytes, traits }: Call, buffers: Buffers | undefined): Part {
    const pace = this.#device ? GPU_PACE : HOST_PACE;
    const widens = (traits & REDUCES) !== 0 && needsWidening(type, OPERATORS[op]);
    const part = this.#parts[widens ? 1 : 0].getOrInsertComputed(
      schedule,
      () => new Part(new TaskGraph(schedule, { widens, spare: pace.spare, rank: this.#rank }), this.#rank),
    );
    part.cut(type, op, count, part.graph.chunksFor(bytes, pace));
    if (part.scratchBytes > RING_BYTES)
      throw usageError("This plan has too many trees to run. Name fewer members or helpers.");
    part.scratch = part.scratchBytes > 0 ? this.rings() : NOWHERE;
    part.buffers = !buffers
      ? []
      : [
          { address: buffers.inputAddress, array: buffers.input },
          { address: buffers.outputAddress, array: buffers.output },
        ];
    return part;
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
