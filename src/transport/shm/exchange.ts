import { FROM_ROOT, REDUCES, SCATTERS, TO_ROOT } from "../../core/call";
import { clip, KiB, roundDown, roundUp } from "../../core/size";
import { struct } from "../../host/struct";
import { LINE, PAYLOAD_BYTES, type ShmContext, SMALL_BYTES } from "./common";
import type { RankCall } from "./rank-call";
import { Swap } from "./swap";

const [SEND, RECEIVE, CHOOSE, SWAP, FINISH, DONE] = [0, 1, 2, 3, 4, 5];

/** From here on, a `Swap` repays its extra steps. */
const SWAP_BYTES = 32 * KiB;

/**
 * Any collective, as blocks between pairs of ranks. In each step a rank posts the next piece of every block that it
 * sends, and then copies or combines the pieces that are meant for it. A rank that only sends does not wait.
 *
 * If three or more ranks all send and receive, from `comm.alloc` arrays, they read each other's in place.
 * Otherwise long blocks that are only copied, and have one reader each, are left to `Swap`.
 */
export class Exchange extends struct({
  piece: "int",
  /** The distance between the pieces for different ranks, or 0 if all read the same one. */
  stride: "int",
  payloadBytes: "int",
  offset: "number",
  phase: "int",
  offering: "boolean",
  swaps: "boolean",
}) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;
  private readonly swap: Swap;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
    this.swap = new Swap(shm, call);
  }

  start(): void {
    const { call } = this;
    const { bytes } = call;
    const { size } = this.shm.ring;
    const slots = call.has(SCATTERS) ? size - 1 : 1;
    const room = roundDown(Math.floor(PAYLOAD_BYTES / slots), LINE);
    this.piece = bytes * slots <= SMALL_BYTES ? bytes : Math.min(bytes, room);
    this.stride = slots === 1 ? 0 : roundUp(this.piece, this.piece > LINE ? LINE : call.elementBytes);
    this.payloadBytes = slots === 1 ? this.piece : slots * this.stride;
    this.offset = 0;
    this.phase = SEND;
    this.offering = bytes > SMALL_BYTES && !call.has(FROM_ROOT | TO_ROOT);
    this.swaps = this.offering && bytes >= SWAP_BYTES && !call.has(REDUCES) && (call.has(SCATTERS) || size === 2);
  }

  advance(): boolean {
    const { call } = this;
    const { ring, windows } = this.shm;
    const hearsOthers = !call.has(ring.rank === call.root ? FROM_ROOT : TO_ROOT);
    while (this.phase !== SWAP) {
      if (this.phase === SEND) {
        if (!ring.hasRoom()) return false;
        this.#send((this.offering && windows.offer(call.input, call.input, false)) || this.swaps);
        this.phase = this.offering ? CHOOSE : RECEIVE;
      } else if (this.phase === FINISH) {
        // A last step tells the peers that their inputs are theirs again.
        windows.finish();
        this.phase = DONE;
      }
      if (hearsOthers && !(call.has(FROM_ROOT) ? ring.arrivedFrom(call.root) : ring.arrived())) return false;
      if (this.phase === DONE) return true;

      this.offering = false;
      if (this.phase === CHOOSE && (this.swaps || windows.offeredByAny())) {
        this.phase = windows.sharedByAll() ? FINISH : this.swaps ? SWAP : SEND;
        if (this.phase === SWAP) this.swap.start();
        if (this.phase === FINISH) this.#readDirectly();
        continue;
      }
      if (hearsOthers) this.#receive(this.offset, this.piece);
      this.offset += this.piece;
      if (this.offset >= call.bytes) return true;
      this.phase = SEND;
    }
    return this.swap.advance();
  }

  /** A step that only makes an offer carries no data. The table gets where each rank's piece for this one will be. */
  #send(isOffer: boolean): void {
    const { call, offset, piece, stride, payloadBytes } = this;
    const { ring, table } = this.shm;
    const { rank, size } = ring;
    for (let from = 0; from < size; from++)
      table[from] = ring.payload(from, payloadBytes) + (rank < from ? rank : rank - 1) * stride;
    const payload = ring.payload(rank, payloadBytes);
    if (!isOffer && call.has(SCATTERS)) {
      for (let to = 0; to < size; to++) {
        const bytes = to === rank ? 0 : clip(offset, piece, call.bytesTo(to));
        this.#copy(payload + (to < rank ? to : to - 1) * stride, call.inputFor(to) + offset, bytes);
      }
    } else if (!isOffer && !(call.has(TO_ROOT) && rank === call.root)) {
      this.#copy(payload, call.input + offset, clip(offset, piece, call.bytesTo(call.root)));
    }
    ring.post(payloadBytes);
    // This fills the time that the step takes to arrive.
    if (!isOffer) this.#keepOwn(offset, piece);
  }

  #keepOwn(offset: number, piece: number): void {
    const { call } = this;
    const { rank } = this.shm.ring;
    const from = call.inputFor(rank) + offset;
    const to = call.outputFor(rank) + offset;
    if (call.has(REDUCES)) this.shm.table[rank] = from;
    else if (to !== from) this.#deliver(to, from, clip(offset, piece, call.bytesTo(rank)));
  }

  #receive(offset: number, piece: number): void {
    const { call } = this;
    const { ring, table } = this.shm;
    const { rank, size } = ring;
    if (call.has(REDUCES)) {
      table[size] = call.output + offset;
      call.reduce(table, size, 1, clip(offset, piece, call.bytesTo(rank)));
      return;
    }
    // Each rank starts with a different sender, so that they do not all ask one core at once.
    for (let i = 1; i < size; i++) {
      const from = rank + i < size ? rank + i : rank + i - size;
      this.#deliver(call.outputFor(from) + offset, table[from]!, clip(offset, piece, call.bytesFrom(from)));
    }
  }

  #readDirectly(): void {
    const { call } = this;
    const { ring, table, windows } = this.shm;
    for (let from = 0; from < ring.size; from++)
      if (from !== ring.rank) table[from] = windows.inputOf(from) + call.offsetAt(from);
    this.#keepOwn(0, call.bytes);
    this.#receive(0, call.bytes);
  }

  #copy(to: number, from: number, bytes: number): void {
    const { shm } = this;
    if (bytes > SMALL_BYTES && this.call.has(FROM_ROOT | TO_ROOT)) shm.writer.write(to, from, bytes);
    else if (bytes > 2 * SMALL_BYTES) shm.copy(to, from, bytes);
    else if (bytes > 0) shm.memcpy(to, from, bytes);
  }

  #deliver(to: number, from: number, bytes: number): void {
    if (bytes > 0) this.shm.deliver(to, from, bytes, this.call.bytes * this.shm.ring.size);
  }
}
