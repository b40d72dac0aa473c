import { type Call, COLLECTIVE } from "../../core/call";
import type { TypedArray } from "../../core/element";
import type { Operation } from "../../core/operation";
import { KiB, newArray } from "../../core/size";
import type { Segment } from "../../host/segment";
import { Board } from "../../job/board";
import { shareSegment } from "../../job/share";
import { FINISHED, type Transport } from "../transport";
import { SlicedAllReduce, sliceStagingBytes, WholeAllReduce } from "./all-reduce";
import { PipelinedBroadcast, WholeBroadcast } from "./broadcast";
import { PAYLOAD_BYTES, ShmContext, SMALL_BYTES } from "./common";
import type { HostBuffers } from "./windows";

const BOARD_BYTES = Board.partBytes(PAYLOAD_BYTES);
/** Reading every peer's whole input saves a step, which pays until it adds up to this much. */
const WHOLE_READ_BYTES = 8 * KiB;

/** Host arrays between the processes of one machine. */
export class ShmTransport implements Transport<HostBuffers> {
  readonly name = "shm";
  readonly board: Board;
  readonly #segment: Segment;
  readonly #shm: ShmContext;
  readonly #whole: WholeAllReduce;
  readonly #sliced: SlicedAllReduce;
  readonly #wholeBroadcast: WholeBroadcast;
  readonly #pipelined: PipelinedBroadcast;

  /** The shared memory that each rank needs, whatever the size of its messages. */
  static partBytes(size: number): number {
    return BOARD_BYTES + sliceStagingBytes(size);
  }

  /** Takes over the segment. Steps are numbered on from `lastStep`. */
  constructor(segment: Segment, rank: number, lastStep = 0) {
    this.#segment = segment;
    this.board = new Board(segment, rank, PAYLOAD_BYTES, lastStep);
    this.#shm = new ShmContext(this.board);
    this.#whole = new WholeAllReduce(this.#shm);
    this.#sliced = new SlicedAllReduce(
      this.#shm,
      segment.parts.map((part) => part + BOARD_BYTES),
    );
    this.#wholeBroadcast = new WholeBroadcast(this.#shm);
    this.#pipelined = new PipelinedBroadcast(this.#shm);
  }

  start(call: Call, buffers: HostBuffers): Operation {
    if (this.board.size === 1) {
      const { inputAddress, outputAddress } = buffers;
      if (outputAddress !== inputAddress) this.#shm.memcpy(outputAddress, inputAddress, call.bytes);
      return FINISHED;
    }
    if (call.collective === COLLECTIVE.broadcast) {
      return call.bytes <= SMALL_BYTES
        ? this.#wholeBroadcast.start(call, buffers)
        : this.#pipelined.start(call, buffers);
    }
    const isSmall = call.bytes <= SMALL_BYTES && call.bytes * (this.board.size - 1) <= WHOLE_READ_BYTES;
    return isSmall ? this.#whole.start(call, buffers) : this.#sliced.start(call, buffers);
  }

  /** Makes an array on every rank that the others can reach. */
  *alloc({ type, count, bytes }: Call): Generator<void, TypedArray> {
    const segment = yield* shareSegment(this.board, bytes, "comm.alloc");
    if (bytes > 0) return this.#shm.windows.adopt(segment, type, count);
    segment.unmap();
    return newArray(type.name, 0);
  }

  close(): void {
    this.#segment.unmap();
  }
}
