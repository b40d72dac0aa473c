import { FROM_ROOT, GATHERS, REDUCES, SCATTERS, TO_ROOT } from "../../core/call";
import type { Operation } from "../../core/operation";
import { KiB } from "../../core/size";
import { struct } from "../../host/struct";
import { INLINE_BYTES, INLINE_LEAD, LEAD, type StepRing } from "../../job/control/step-ring";
import { PAYLOAD_BYTES, type ShmContext, SMALL_BYTES } from "./common";
import type { RankCall } from "./rank-call";

/** In an all-reduce, reading every peer's whole input saves a step, which pays until it adds up to this much. */
const READ_BYTES = 8 * KiB;

/**
 * Any collective of short, even blocks, in one step. A rank posts all that the others need from it, and then copies or
 * combines what is meant for it. One that only sends does not wait.
 */
export class OneShot extends struct({ isPosted: "boolean" }) implements Operation {
  private readonly ring: StepRing;
  private readonly shm: ShmContext;
  private readonly call: RankCall;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.ring = shm.ring;
    this.shm = shm;
    this.call = call;
  }

  /** The longest block with which the call goes this way. */
  get limit(): number {
    const [{ size }, { traits }] = [this.ring, this.call];
    if (traits & SCATTERS) return Math.min(SMALL_BYTES, Math.floor(PAYLOAD_BYTES / size));
    return traits & REDUCES && !(traits & TO_ROOT) ? Math.floor(READ_BYTES / (size - 1)) : SMALL_BYTES;
  }

  start(): this {
    this.isPosted = false;
    return this;
  }

  advance(): boolean {
    const { ring } = this;
    const isRoot = ring.rank === this.call.root;
    if (!this.isPosted) {
      const payloadBytes = this.call.traits & SCATTERS ? (ring.size - 1) * this.call.bytes : this.call.bytes;
      if (!ring.hasRoom(payloadBytes > INLINE_BYTES ? LEAD : INLINE_LEAD)) return false;
      this.#post(isRoot, payloadBytes);
    }
    if (this.call.traits & (isRoot ? FROM_ROOT : TO_ROOT)) return true;
    if (!(this.call.traits & FROM_ROOT ? ring.arrivedFrom(this.call.root) : ring.arrived())) return false;
    if (this.call.bytes > 0) this.#receive();
    return true;
  }

  /** A rank leaves its own block out of what it posts, so that more fits the slot. */
  #post(isRoot: boolean, payloadBytes: number): void {
    const { ring, shm, call } = this;
    const { table } = shm;
    const { traits, input, bytes } = call;
    const { rank, size } = ring;
    const stride = traits & SCATTERS ? bytes : 0;
    const before = rank * stride;
    const isRead = (traits & (isRoot ? TO_ROOT : FROM_ROOT)) === 0;
    if (isRead) {
      const payload = ring.payload(rank, payloadBytes);
      if (before > 0) shm.memcpy(payload, input, before);
      if (before < payloadBytes) shm.memcpy(payload + before, input + before + stride, payloadBytes - before);
    }
    // These are known only until the step is posted.
    const first = traits & FROM_ROOT ? call.root : 0;
    const end = traits & (isRoot ? FROM_ROOT : TO_ROOT) ? 0 : traits & FROM_ROOT ? first + 1 : size;
    for (let from = first; from < end; from++)
      if (from !== rank) table[from] = ring.payload(from, payloadBytes) + (rank < from ? before : before - stride);
    ring.post(payloadBytes);
    this.isPosted = true;

    // The rest fills the time that the step takes to arrive.
    if (!(traits & REDUCES) && (isRoot || !(traits & (FROM_ROOT | TO_ROOT)))) {
      const own = call.output + (traits & GATHERS ? rank * bytes : 0);
      if (own !== input + before) shm.memcpy(own, input + before, bytes);
    }
    // While the others read, it takes back the lines that its next call will write.
    if (isRead && payloadBytes > INLINE_BYTES) shm.claim(ring.payload(rank, payloadBytes), payloadBytes);
  }

  #receive(): void {
    const { shm, call } = this;
    const { table } = shm;
    const { traits, output, bytes } = call;
    const { rank, size } = this.ring;
    if (traits & REDUCES) {
      // The posted copy has gone to the peers' caches, and the input is still in this one.
      table[rank] = call.input + (traits & SCATTERS ? rank * bytes : 0);
      table[size] = output;
      call.reduce(table, size, 1, bytes);
    } else if (traits & FROM_ROOT) {
      shm.memcpy(output, table[call.root]!, bytes);
    } else {
      for (let from = 0; from < size; from++) if (from !== rank) shm.memcpy(output + from * bytes, table[from]!, bytes);
    }
  }
}
