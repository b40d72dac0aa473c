import type { Buffers } from "../../core/bind";
import { type Call, COLLECTIVE, FROM_ROOT, TO_ROOT } from "../../core/call";
import type { TypedArray } from "../../core/element";
import { FINISHED, type Operation, type Steps } from "../../core/operation";
import { KiB, newArray } from "../../core/size";
import type { Control } from "../../job/control/control-plane";
import { shareSegment } from "../../job/control/share";
import type { Board } from "../../job/control/step-ring";
import type { Transport } from "../transport";
import { PipelinedBroadcast } from "./broadcast";
import { PAYLOAD_BYTES, ShmContext, SMALL_BYTES } from "./common";
import { Exchange } from "./exchange";
import type { Layout } from "./layout";
import { WholeAllReduce, WholeBroadcast, WholeExchange } from "./one-shot";
import { Slices } from "./slices";
import { Swap } from "./swap";
import { SlicedAllReduce } from "./two-shot";

/** Reading every peer's whole input saves a step, which pays until it adds up to this much. */
const WHOLE_READ_BYTES = 8 * KiB;

/** Host arrays between the processes of one machine. Its steps carry the call, so it needs no other agreement. */
export class ShmTransport implements Transport<Buffers> {
  readonly name = "shm";
  readonly context: ShmContext;
  readonly #board: Board;
  /** The longest all-reduce that goes in one step. */
  readonly #wholeBytes: number;
  readonly #whole: WholeAllReduce;
  readonly #sliced: SlicedAllReduce;
  readonly #wholeBroadcast: WholeBroadcast;
  readonly #pipelined: PipelinedBroadcast;
  readonly #exchange: Exchange;
  readonly #wholeExchange: WholeExchange;

  constructor(board: Board, layout: Layout) {
    const staging = Float64Array.from({ length: board.size }, (_, rank) =>
      board.commons.addressIn(rank, layout.slices),
    );
    const slices = new Slices(staging);
    this.#board = board;
    this.#wholeBytes = board.size === 1 ? -1 : Math.floor(WHOLE_READ_BYTES / (board.size - 1));
    this.context = new ShmContext(board);
    this.#whole = new WholeAllReduce(this.context);
    this.#sliced = new SlicedAllReduce(this.context, slices);
    this.#wholeBroadcast = new WholeBroadcast(this.context);
    this.#pipelined = new PipelinedBroadcast(this.context);
    this.#exchange = new Exchange(this.context, new Swap(this.context, slices));
    this.#wholeExchange = new WholeExchange(this.context);
  }

  start(call: Call, buffers: Buffers): Operation {
    const isShort = call.bytes <= this.#wholeBytes;
    if (isShort && call.collective === COLLECTIVE.allReduce) return this.#whole.start(call, buffers);
    if (isShort && call.collective === COLLECTIVE.broadcast) return this.#wholeBroadcast.start(call, buffers);
    return this.#startOther(call, buffers);
  }

  #startOther(call: Call, buffers: Buffers): Operation {
    const { size } = this.#board;
    const { bytes, collective } = call;
    if (size === 1) {
      if (buffers.outputAddress !== buffers.inputAddress)
        this.context.memcpy(buffers.outputAddress, buffers.inputAddress, bytes);
      return FINISHED;
    }
    const isSmall = bytes <= SMALL_BYTES;
    if (collective === COLLECTIVE.allReduce) return this.#sliced.start(call, buffers);
    if (collective === COLLECTIVE.broadcast)
      return (isSmall ? this.#wholeBroadcast : this.#pipelined).start(call, buffers);
    // With more than a few senders, a root that combined everything by itself would hold them all up.
    if (collective === COLLECTIVE.reduce && size > 3 && !isSmall) return this.#sliced.start(call, buffers);
    const isPlain = call.marks === 0 && !call.has(FROM_ROOT | TO_ROOT) && isSmall && bytes * size <= PAYLOAD_BYTES;
    return isPlain ? this.#wholeExchange.start(call, buffers) : this.#exchange.start(call, buffers);
  }

  /** Makes an array on every rank, which the others on its machine can reach. */
  *alloc(control: Control, { type, count, bytes }: Call): Steps<TypedArray> {
    const segment = (yield* shareSegment(control, control.members.locals, bytes, "comm.alloc"))!;
    if (bytes > 0) return this.context.windows.adopt(segment, type, count);
    segment.unmap();
    return newArray(type.name, 0);
  }

  close(): void {}
}
