import type { Steps } from "../../core/operation";
import { clip } from "../../core/size";
import { viewOf } from "../../host/memory";
import type { Board } from "./step-ring";

/** Gives every rank on a board every rank's bytes, of any length. It is for values and set-up, not for bulk data. */
export function* gatherOnBoard(board: Board, own: Uint8Array): Steps<Uint8Array[]> {
  const piece = board.payloadBytes;
  let all: Uint8Array[] = [];
  for (let offset = 0; offset === 0 || all.some(({ length }) => length > offset); offset += piece) {
    while (!board.hasRoom()) yield;
    const boxes = Array.from({ length: board.size }, (_, rank) => board.box(rank, piece));
    const boxOf = (rank: number, bytes: number): Uint8Array => new Uint8Array(viewOf(boxes[rank]!, bytes));
    if (offset < own.length) boxOf(board.rank, piece).set(own.subarray(offset, offset + piece));
    board.setNote(0, own.length);
    board.post(piece);
    while (!board.arrived()) yield;

    if (offset === 0) all = boxes.map((_, rank) => new Uint8Array(board.note(rank, 0)));
    for (const [rank, bytes] of all.entries()) {
      if (offset < bytes.length) bytes.set(boxOf(rank, clip(offset, piece, bytes.length)), offset);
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
