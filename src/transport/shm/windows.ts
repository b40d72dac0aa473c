import type { Sized } from "../../core/bind";
import type { ElementType, TypedArray } from "../../core/element";
import { MiB, roundDown } from "../../core/size";
import { collectedViewOf, makePrivate, wholePages } from "../../host/memory";
import type { Segment } from "../../host/segment";
import { struct } from "../../host/struct";
import type { StepRing } from "../../job/control/step-ring";

interface Window {
  /** The same on every rank, from 1 up. */
  readonly id: number;
  readonly segment: Segment;
}

/** An ordinary array up to this size can move when its `buffer` is first read, so that is left unread. */
const MOVABLE_BYTES = 8000;

/** A direct copy or reduction cannot be interrupted, so an asynchronous call takes that path only up to here. */
const UNINTERRUPTED_BYTES = 64 * MiB;

const [INPUT_ID, INPUT_OFFSET, OUTPUT_ID, OUTPUT_OFFSET] = [0, 1, 2, 3];

/**
 * The arrays from `comm.alloc`, which peers read and write in place.
 *
 * An array's collection unmaps the peers' arrays with it. So a call goes direct only if all ranks pass views of
 * the same allocations: then each holds the very mapping that it needs.
 *
 * A rank whose call fails cannot know that its peers have stopped, as one may only be slow. So it publishes the failure
 * and then `withdraw`s its output, and a peer checks for a failure before it vouches for what it has read.
 */
export class Windows extends struct({
  /** Those of the current call's buffers, or 0 for an ordinary array. */
  inputId: "int",
  outputId: "int",
  inputParts: "reference",
  outputParts: "reference",
}) {
  declare inputParts: Float64Array;
  declare outputParts: Float64Array;
  private readonly ring: StepRing;
  /** Keyed by buffer, never by address: an ordinary array can come to live where a collected one did. */
  readonly #byBuffer = new WeakMap<ArrayBufferLike, Window>();
  #made = 0;
  #output: Window | undefined;

  constructor(ring: StepRing) {
    super();
    this.ring = ring;
    this.inputParts = this.outputParts = new Float64Array(ring.size);
  }

  /** Gives the segment to the collector, and returns this rank's part. */
  adopt(segment: Segment, type: ElementType, length: number): TypedArray {
    const buffer = collectedViewOf(segment.address, length * type.bytes, segment.bytes);
    this.#byBuffer.set(buffer, { id: ++this.#made, segment });
    return new type.Array(buffer);
  }

  /** Finds out, before a call starts, whether its buffers are windows worth using. */
  locate(input: Sized | undefined, output: Sized | undefined, isPaced: boolean): void {
    if (this.#made === 0) return;
    const from = this.#windowOf(input, isPaced);
    const to = from && (output === input ? from : this.#windowOf(output, isPaced));
    this.inputId = from?.id ?? 0;
    this.outputId = to?.id ?? 0;
    if (from) this.inputParts = from.segment.parts;
    if (to) this.outputParts = to.segment.parts;
    this.#output = to;
  }

  locateNone(): void {
    this.inputId = 0;
    this.outputId = 0;
  }

  /** Says, inline with the next step, where this rank's buffers are, and returns whether they are windows. */
  offer(input: number, output: number, peersWrite: boolean): boolean {
    const { ring, inputParts, outputParts } = this;
    // Unless peers write to outputs, only the input counts.
    if (!peersWrite) this.outputId = this.inputId;
    ring.setInline(INPUT_ID, this.outputId === 0 ? 0 : this.inputId);
    if (this.outputId === 0) return false;
    ring.setInline(INPUT_OFFSET, input - inputParts[ring.rank]!);
    ring.setInline(OUTPUT_ID, this.outputId);
    ring.setInline(OUTPUT_OFFSET, output - outputParts[ring.rank]!);
    return true;
  }

  /** Cuts the output of the last offer off from the peers, for a call that will never finish. */
  withdraw(output: Sized | undefined, outputAddress: number, bytes: number): void {
    const segment = this.#output?.segment;
    this.#output = undefined;
    // A detached array's memory lives on in another buffer, unless the collector has taken that too.
    if (!segment || (output!.byteLength === 0 && !segment.isMapped)) return;
    const start = roundDown(outputAddress, wholePages(1));
    makePrivate(start, wholePages(outputAddress + bytes - start));
  }

  /** Posts the step that follows this rank's use of its peers' arrays. One that has failed may have reused its own. */
  finish(): void {
    const { shared } = this.ring;
    if (shared.hasFailedBefore()) throw shared.firstFailure();
    this.ring.post();
  }

  // The rest read the step that carried the offers, so every rank reaches the same answers.

  offeredByAny(): boolean {
    const { ring } = this;
    for (let rank = 0; rank < ring.size; rank++)
      if (rank !== ring.rank && ring.inline(rank, INPUT_ID) !== 0) return true;
    return this.outputId !== 0;
  }

  sharedByAll(): boolean {
    const { ring } = this;
    if (this.outputId === 0) return false;
    for (let rank = 0; rank < ring.size; rank++) {
      if (rank === ring.rank) continue;
      if (ring.inline(rank, INPUT_ID) !== this.inputId || ring.inline(rank, OUTPUT_ID) !== this.outputId) return false;
    }
    return true;
  }

  /** A peer's input, if `sharedByAll`. */
  inputOf(peer: number): number {
    return this.inputParts[peer]! + this.ring.inline(peer, INPUT_OFFSET);
  }

  outputOf(peer: number): number {
    return this.outputParts[peer]! + this.ring.inline(peer, OUTPUT_OFFSET);
  }

  #windowOf(array: Sized | undefined, isPaced: boolean): Window | undefined {
    if (array === undefined || array.byteLength <= MOVABLE_BYTES) return undefined;
    if (isPaced && array.byteLength > UNINTERRUPTED_BYTES) return undefined;
    return this.#byBuffer.get((array as TypedArray).buffer);
  }
}
