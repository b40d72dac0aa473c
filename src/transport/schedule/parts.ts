import type { Buffers } from "../../core/bind";
import { type Call, REDUCES } from "../../core/call";
import { OPERATORS } from "../../core/operator";
import { KiB } from "../../core/size";
import { DeviceArray } from "../../cuda/array";
import type { Device } from "../../cuda/device";
import type { Schedule } from "../../plan/schedule/format";
import { needsWidening, RING_BYTES, TaskGraph } from "../../plan/schedule/tasks";
import { allocateOnHost, NOWHERE, Part, type Region } from "./part";

/** How finely a call is pipelined. */
interface Pace {
  /** What a link could carry in the time that one message costs. */
  readonly messageBytes: number;
  readonly largestChunk: number;
  readonly spare: number;
}

/** Chunks stay in cache, and short enough for MPI to send without a handshake. Deep rings ride out a late answer. */
const HOST_PACE: Pace = { messageBytes: 4 * KiB, largestChunk: 48 * KiB, spare: 12 };
/** Each chunk costs a few launches. */
const GPU_PACE: Pace = { messageBytes: 512 * KiB, largestChunk: Number.POSITIVE_INFINITY, spare: 0 };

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
    const { messageBytes, largestChunk, spare } = this.#device ? GPU_PACE : HOST_PACE;
    const widens = (traits & REDUCES) !== 0 && needsWidening(type, OPERATORS[op]);
    const part = this.#parts[widens ? 1 : 0].getOrInsertComputed(
      schedule,
      () => new Part(new TaskGraph(schedule, { widens, spare, rank: this.#rank }), this.#rank),
    );
    const fewest = Math.ceil((bytes * part.graph.longestShare) / largestChunk);
    part.cut(type, op, count, Math.max(fewest, part.graph.chunksFor(bytes, messageBytes)));
    part.scratch = part.scratchBytes > 0 ? this.#allocated() : NOWHERE;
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

  #allocated(): Region {
    if (this.#device && !this.#rings) {
      const array = DeviceArray.scratch(this.#device, RING_BYTES);
      this.#rings = { address: array.address, array };
    }
    this.#rings ??= allocateOnHost(RING_BYTES);
    return this.#rings;
  }
}
