import type { Steps } from "../../core/operation";
import { clip } from "../../core/size";
import { viewOf } from "../../host/memory";
import type { StepRing } from "./step-ring";

/** Gives every rank on a step ring every rank's bytes, of any length. It is for values and set-up, not bulk data. */
export function* gatherOnRing(ring: StepRing, own: Uint8Array): Steps<Uint8Array[]> {
  const piece = ring.payloadBytes;
  let all: Uint8Array[] = [];
  for (let offset = 0; offset === 0 || all.some(({ length }) => length > offset); offset += piece) {
    while (!ring.hasRoom()) yield;
    const payloads = Array.from({ length: ring.size }, (_, rank) => ring.payload(rank, piece));
    const payloadOf = (rank: number, bytes: number): Uint8Array => new Uint8Array(viewOf(payloads[rank]!, bytes));
    if (offset < own.length) payloadOf(ring.rank, piece).set(own.subarray(offset, offset + piece));
    ring.setInline(0, own.length);
    ring.post(piece);
    while (!ring.arrived()) yield;

    if (offset === 0) all = payloads.map((_, rank) => new Uint8Array(ring.inline(rank, 0)));
    for (const [rank, bytes] of all.entries()) {
      if (offset < bytes.length) bytes.set(payloadOf(rank, clip(offset, piece, bytes.length)), offset);
    }
  }
  return all;
}

/** Joins byte strings so that `unpack` can part them again. */
export function pack(pieces: readonly Uint8Array[]): Uint8Array {
  const lengths = Float64Array.of(pieces.length, ...pieces.map(({ length }) => length));
  return Buffer.concat([new Uint8Array(lengths.buffer), ...pieces]);
}

export function unpack(packed: Uint8Array): Uint8Array[] {
  const view = new DataView(packed.buffer, packed.byteOffset, packed.length);
  const count = view.getFloat64(0, true);
  let end = 8 * (count + 1);
  return Array.from({ length: count }, (_, i) => {
    const start = end;
    end += view.getFloat64(8 * (i + 1), true);
    return packed.subarray(start, end);
  });
}
