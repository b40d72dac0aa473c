import { clip } from "../../core/size";
import { struct } from "../../host/struct";
import { PAYLOAD_BYTES, type ShmContext, SMALL_BYTES, shareOf } from "./common";
import type { RankCall } from "./rank-call";

const [SEND, RECEIVE, CHOOSE, FINISH, DONE] = [0, 1, 2, 3, 4];
/** A short message still goes in a few pieces, so that the root's copy overlaps the others'. */
const PIECES = 4;

/**
 * The root posts its data a piece to a step, and the others copy each piece out. The root waits only when it runs
 * out of slots, so it may return before the others have called.
 *
 * If three or more ranks all pass `comm.alloc` arrays, they share the copying, straight from the root's array.
 */
export class PipelinedBroadcast extends struct({
  piece: "int",
  offset: "number",
  payload: "number",
  phase: "int",
  /** True while the first step, which carries the offers of windows, is under way. */
  offering: "boolean",
}) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
  }

  /** Whether peers may write to this rank's output. */
  get mayBeWritten(): boolean {
    return this.phase >= CHOOSE;
  }

  start(): void {
    this.piece = Math.min(PAYLOAD_BYTES, Math.max(SMALL_BYTES, shareOf(this.call.bytes, PIECES)));
    this.offset = 0;
    this.phase = SEND;
    this.offering = true;
  }

  advance(): boolean {
    const { call } = this;
    const { ring, windows } = this.shm;
    while (true) {
      if (this.phase === SEND) {
        if (!ring.hasRoom()) return false;
        this.payload = ring.payload(call.root, PAYLOAD_BYTES);
        const offered = this.offering && windows.offer(call.input, call.output, true);
        if (ring.rank === call.root && !offered) {
          this.offering = false;
          if (this.#send()) return true;
          continue;
        }
        ring.post(PAYLOAD_BYTES);
        this.phase = this.offering ? CHOOSE : RECEIVE;
      } else if (this.phase === FINISH) {
        windows.finish();
        this.phase = DONE;
      }
      if (!(this.phase === RECEIVE || !windows.offeredBy(ring.rank) ? ring.arrivedFrom(call.root) : ring.arrived()))
        return false;
      if (this.phase === DONE) return true;

      const carriesData = this.phase === RECEIVE || !windows.offeredBy(call.root);
      this.offering = false;
      this.phase = SEND;
      if (carriesData) {
        if (this.#receive()) return true;
      } else if (windows.sharedByAll()) {
        this.phase = FINISH;
        this.#copyDirectly();
      }
    }
  }

  /** Posts the next piece, and returns whether it was the last. */
  #send(): boolean {
    const { shm, call, offset } = this;
    const bytes = clip(offset, this.piece, call.bytes);
    shm.writer.write(this.payload, call.input + offset, bytes);
    shm.ring.post(PAYLOAD_BYTES);
    if (call.output !== call.input) shm.deliver(call.output + offset, call.input + offset, bytes, call.bytes);
    this.offset += bytes;
    return this.offset === call.bytes;
  }

  #receive(): boolean {
    const { call, offset } = this;
    const bytes = clip(offset, this.piece, call.bytes);
    this.shm.deliver(call.output + offset, this.payload, bytes, call.bytes);
    this.offset += bytes;
    return this.offset === call.bytes;
  }

  /** Each rank copies its share of the root's input to every output. */
  #copyDirectly(): void {
    const { shm, call } = this;
    const { ring, windows } = shm;
    const source = ring.rank === call.root ? call.input : windows.inputOf(call.root);
    const share = shareOf(call.bytes, ring.size);
    const end = Math.min(call.bytes, (ring.rank + 1) * share);
    // A piece stays in cache while it goes to one output after another.
    for (let offset = ring.rank * share; offset < end; offset += PAYLOAD_BYTES) {
      for (let r = 0; r < ring.size; r++) {
        const output = r === ring.rank ? call.output : windows.outputOf(r);
        if (output !== source)
          shm.deliver(output + offset, source + offset, clip(offset, PAYLOAD_BYTES, end), call.bytes);
      }
    }
  }
}
