import { stableAddressOf } from "../../../ffi/struct";
import type { Call } from "../../core/call";
import { bytesOf } from "../../core/element";
import { identityOf } from "../../core/operator";
import { clip, KiB } from "../../core/size";
import { struct } from "../../host/struct";
import { INLINE_BYTES } from "../../job/control/step-ring";
import { PAYLOAD_BYTES, type ShmContext, SMALL_BYTES, shareOf } from "./common";
import type { RankCall } from "./rank-call";

/** A short message still goes in a few pieces, so that the senders' copies overlap the others' arithmetic. */
const PIECES = 4;
const IDENTITY_BYTES = 4 * KiB;
/** Beyond so many ranks, the last would read more than a scan by slices moves in all. */
const MOST_READERS = 8;

/** Whether a scan is left to `foldByMoves`. */
export const isScannedBySlices = (size: number, bytes: number): boolean => size > MOST_READERS && bytes > SMALL_BYTES;

/** Each rank posts its input a piece to a step, and combines the pieces of the ranks before it. It waits for no others. */
export class Scan extends struct({ terms: "int", piece: "int", offset: "number", isPosted: "boolean" }) {
  private readonly shm: ShmContext;
  private readonly call: RankCall;
  /** The operator's identity, over and over. */
  private readonly identities = new Uint8Array(new ArrayBuffer(IDENTITY_BYTES));
  private readonly identitiesAt = stableAddressOf(this.identities);
  #identity: unknown;

  constructor(shm: ShmContext, call: RankCall) {
    super();
    this.shm = shm;
    this.call = call;
  }

  prepare(call: Call): void {
    this.terms = call.termsFor(this.shm.ring.rank);
    if (this.terms > 0 || this.#identity === identityOf(call.type, call.op)) return;
    this.#identity = identityOf(call.type, call.op);
    bytesOf(this.identities).fill(bytesOf(identityOf(call.type, call.op)));
  }

  start(): void {
    const { bytes } = this.call;
    this.piece = bytes <= SMALL_BYTES ? bytes : Math.min(PAYLOAD_BYTES, Math.max(SMALL_BYTES, shareOf(bytes, PIECES)));
    this.offset = 0;
    this.isPosted = false;
  }

  advance(): boolean {
    const { ring } = this.shm;
    while (true) {
      const bytes = clip(this.offset, this.piece, this.call.bytes);
      if (!this.isPosted) {
        if (!ring.hasRoom()) return false;
        this.#post(bytes);
      }
      for (let from = 0; from < ring.rank; from++) if (!ring.arrivedFrom(from)) return false;
      this.#combine(bytes);
      this.isPosted = false;
      this.offset += bytes;
      if (this.offset === this.call.bytes) return true;
    }
  }

  #post(bytes: number): void {
    const { shm, call, piece } = this;
    const { ring, table } = shm;
    const { rank } = ring;
    const isRead = rank < ring.size - 1;
    if (isRead) shm.writer.write(ring.payload(rank, piece), call.input + this.offset, bytes);
    // These are known only until the step is posted.
    for (let from = 0; from < rank; from++) table[from] = ring.payload(from, piece);
    ring.post(piece);
    this.isPosted = true;
    // While the others read, it takes back the lines that its next call will write.
    if (isRead && piece > INLINE_BYTES && piece === call.bytes) shm.claim(ring.payload(rank, piece), piece);
  }

  #combine(bytes: number): void {
    const { shm, call, terms } = this;
    const { table } = shm;
    const output = call.output + this.offset;
    table[shm.ring.rank] = call.input + this.offset;
    if (terms > 1) {
      table[terms] = output;
      call.reduce(table, terms, 1, bytes);
    } else if (terms === 1) {
      if (table[0]! !== output) shm.deliver(output, table[0]!, bytes, call.bytes);
    } else {
      for (let done = 0; done < bytes; done += IDENTITY_BYTES)
        shm.memcpy(output + done, this.identitiesAt, clip(done, IDENTITY_BYTES, bytes));
    }
  }
}
