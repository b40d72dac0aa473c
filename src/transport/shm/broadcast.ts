import { clip } from "../../core/size";
import { struct } from "../../host/struct";
import { PAYLOAD_BYTES, type ShmContext, SMALL_BYTES, shareOf } from "./common";
import type { RankCall } from "./rank-call";

/** A short message still goes in a few pieces, so that the root's copy overlaps the others'. */
const PIECES = 4;

/**
 * The root posts its data a piece to a step, and the others copy each piece out. The root waits only when it runs
 * out of slots, so it may return before the others have called.
 *
 * `comm.alloc` arrays go this way too, since writing to each other's takes every line from its owner's cache.
 */
export class PipelinedBroadcast extends struct({
  piece: "int",
  offset: "number",
  payload: "number",
  isPosted: "boolean",
}) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
  }

  start(): void {
    this.piece = Math.min(PAYLOAD_BYTES, Math.max(SMALL_BYTES, shareOf(this.call.bytes, PIECES)));
    this.offset = 0;
    this.isPosted = false;
  }

  advance(): boolean {
    const { shm, call } = this;
    const { ring } = shm;
    const isRoot = ring.rank === call.root;
    while (this.offset < call.bytes) {
      const { offset } = this;
      const bytes = clip(offset, this.piece, call.bytes);
      if (!this.isPosted) {
        if (!ring.hasRoom()) return false;
        this.payload = ring.payload(call.root, PAYLOAD_BYTES);
        if (isRoot) shm.writer.write(this.payload, call.input + offset, bytes);
        ring.post(PAYLOAD_BYTES);
        this.isPosted = true;
      }
      if (!isRoot && !ring.arrivedFrom(call.root)) return false;
      const from = isRoot ? call.input + offset : this.payload;
      if (from !== call.output + offset) shm.deliver(call.output + offset, from, bytes, call.bytes);
      this.offset += bytes;
      this.isPosted = false;
    }
    return true;
  }
}
