import type { Buffers } from "../../core/bind";
import { type BlockCollective, type Call, COLLECTIVE, FROM_ROOT, TO_ROOT } from "../../core/call";
import type { TypedArray } from "../../core/element";
import { FINISHED, type Operation, type Steps } from "../../core/operation";
import { KiB, newArray } from "../../core/size";
import type { ControlPlane } from "../../job/control/control-plane";
import { shareSegment } from "../../job/control/share";
import type { StepRing } from "../../job/control/step-ring";
import type { Transport } from "../transport";
import { PipelinedBroadcast } from "./broadcast";
import { PAYLOAD_BYTES, ShmContext, SMALL_BYTES } from "./common";
import { Exchange } from "./exchange";
import type { ShmLayout } from "./layout";
import { OneShotAllReduce, OneShotBroadcast, OneShotExchange } from "./one-shot";
import { Slices } from "./slices";
import { Swap } from "./swap";
import { TwoShotAllReduce } from "./two-shot";

/** Reading every peer's whole input saves a step, which pays until it adds up to this much. */
const ONE_SHOT_READ_BYTES = 8 * KiB;

/** Host arrays between the processes of one machine. Its steps carry the call, so it needs no other agreement. */
export class ShmTransport implements Transport<Buffers> {
  readonly name = "shm";
  readonly context: ShmContext;
  readonly #ring: StepRing;
  /** The longest all-reduce that goes in one step. */
  readonly #oneShotBytes: number;
  readonly #oneShot: OneShotAllReduce;
  readonly #twoShot: TwoShotAllReduce;
  readonly #oneShotBroadcast: OneShotBroadcast;
  readonly #pipelined: PipelinedBroadcast;
  readonly #exchange: Exchange;
  readonly #oneShotExchange: OneShotExchange;

  constructor(ring: StepRing, layout: ShmLayout) {
    const staging = Float64Array.from({ length: ring.size }, (_, rank) => ring.shared.addressIn(rank, layout.slices));
    const slices = new Slices(staging);
    this.#ring = ring;
    this.#oneShotBytes = ring.size === 1 ? -1 : Math.floor(ONE_SHOT_READ_BYTES / (ring.size - 1));
    this.context = new ShmContext(ring);
    this.#oneShot = new OneShotAllReduce(this.context);
    this.#twoShot = new TwoShotAllReduce(this.context, slices);
    this.#oneShotBroadcast = new OneShotBroadcast(this.context);
    this.#pipelined = new PipelinedBroadcast(this.context);
    this.#exchange = new Exchange(this.context, new Swap(this.context, slices));
    this.#oneShotExchange = new OneShotExchange(this.context);
  }

  start(call: Call, buffers: Buffers): Operation {
    const isShort = call.bytes <= this.#oneShotBytes;
    if (isShort && call.collective === COLLECTIVE.allReduce) return this.#oneShot.start(call, buffers);
    if (isShort && call.collective === COLLECTIVE.broadcast) return this.#oneShotBroadcast.start(call, buffers);
    return this.#startOther(call, buffers);
  }

  #startOther(call: Call, buffers: Buffers): Operation {
    const { size } = this.#ring;
    const { bytes, name } = call;
    if (size === 1) {
      if (buffers.outputAddress !== buffers.inputAddress)
        this.context.memcpy(buffers.outputAddress, buffers.inputAddress, bytes);
      return FINISHED;
    }
    const isSmall = bytes <= SMALL_BYTES;
    if (name === "allReduce") return this.#twoShot.start(call, buffers);
    if (name === "broadcast") return (isSmall ? this.#oneShotBroadcast : this.#pipelined).start(call, buffers);
    // With more than a few senders, a root that combined everything by itself would hold them all up.
    if (name === "reduce" && size > 3 && !isSmall) return this.#twoShot.start(call, buffers);
    name satisfies "reduce" | BlockCollective;
    const isPlain = call.flags === 0 && !call.has(FROM_ROOT | TO_ROOT) && isSmall && bytes * size <= PAYLOAD_BYTES;
    return isPlain ? this.#oneShotExchange.start(call, buffers) : this.#exchange.start(call, buffers);
  }

  /** Makes an array on every rank, which the others on its machine can reach. */
  *alloc(control: ControlPlane, { type, count, bytes }: Call): Steps<TypedArray> {
    const segment = (yield* shareSegment(control, control.members.locals, bytes, "comm.alloc"))!;
    if (bytes > 0) return this.context.windows.adopt(segment, type, count);
    segment.unmap();
    return newArray(type.name, 0);
  }

  close(): void {}
}
