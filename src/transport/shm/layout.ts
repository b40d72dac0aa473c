import { KiB, MiB, roundUp } from "../../core/size";
import { SPARE_BYTES, SPARE_RINGS } from "../../job/control/spare-rings";
import { StepRing } from "../../job/control/step-ring";
import { flagBytes } from "../ipc/flag-layout";
import { BACK_SHAPE, type ChannelShape, channelBytes, forwardShape } from "./channel";
import { PAYLOAD_BYTES } from "./common";
import { Slices } from "./slices";

/** The largest page that Linux uses for ordinary memory. */
const PAGE_BYTES = 64 * KiB;

/** Between machines, a rank's staging is an inbox and a work area. */
export const [INBOX_BYTES, WORK_BYTES] = [MiB, 2.5 * MiB];

/** What lies where in each rank's part of a communicator's shared memory. Its size does not depend on the messages. */
export class ShmLayout {
  /** It follows the shared state and the step ring. */
  readonly staging = StepRing.partBytes(PAYLOAD_BYTES);
  readonly forwardShape: ChannelShape;
  /** The words that GPUs wait on, in whole pages. */
  readonly flags: number;
  readonly partBytes: number;
  readonly #channels: number;
  readonly #spares: number;

  /** `size` counts the ranks on the machine. */
  constructor(size: number, spansMachines = false) {
    this.forwardShape = forwardShape(size);
    this.#channels = roundUp(this.staging + (spansMachines ? INBOX_BYTES + WORK_BYTES : Slices.partBytes(size)), KiB);
    this.#spares = roundUp(this.forwardFrom(size), KiB);
    this.flags = roundUp(this.spareRing(SPARE_RINGS), PAGE_BYTES);
    this.partBytes = this.flags + roundUp(flagBytes(size), PAGE_BYTES);
  }

  spareRing(index: number): number {
    return this.#spares + index * SPARE_BYTES;
  }

  /** The channel from a sender to the part's owner. */
  forwardFrom(sender: number): number {
    return this.#channels + sender * (channelBytes(this.forwardShape) + channelBytes(BACK_SHAPE));
  }

  /** The channel for the owner's answers to that sender. */
  backTo(sender: number): number {
    return this.forwardFrom(sender) + channelBytes(this.forwardShape);
  }
}
